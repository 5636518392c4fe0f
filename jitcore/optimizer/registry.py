"""The passes that every pipeline runs: built in, registered, and installed as plugins."""

import functools
import warnings
from importlib.metadata import entry_points
from typing import TypeVar

from jitcore.config import choose
from jitcore.optimizer.base import BuiltinPass, Pass, checked
from jitcore.passes.cleaning import DEAD_CODE, FOLDING, FUSION, LAYOUT
from jitcore.passes.compression import COMPRESSION

ENTRY_POINT_GROUP = "jitcore.passes"

_GRAPH_PASSES = (
    BuiltinPass(FOLDING, "low", "Computes ahead of time what does not depend on the input"),
    BuiltinPass(
        DEAD_CODE, "medium", "Removes what is unused, does nothing, or is computed or stored twice"
    ),
    BuiltinPass(
        FUSION, "high", "Merges neighbouring operators, and writes fused ones such as Attention"
    ),
    BuiltinPass(LAYOUT, "high", "Moves Transposes until they cancel, or folds them into layers"),
)
_COMPRESSION = BuiltinPass(
    COMPRESSION, "critical", "Stores weights in 2 to 16 bits, as integers or small floats"
)

_PassT = TypeVar("_PassT", bound=type[Pass] | Pass)
_user_passes: dict[str, Pass] = {}


def register_pass(pass_class: _PassT) -> _PassT:
    """Class decorator: make a Pass part of every pipeline that is created from now on.

    It runs after the graph passes and before compression, unless `skip` names it. Registering a
    name again replaces the earlier pass.
    """
    instance = checked(pass_class)
    _user_passes[instance.name] = instance
    return pass_class


def get_pass(name: str) -> Pass:
    """Return the built-in or registered pass of this name."""
    passes = {item.name: item for item in registered_passes()}
    return passes[name if name in passes else choose("pass", name, passes)]


def registered_passes() -> list[Pass]:
    """Every known pass, in running order."""
    _load_plugins()
    return [*_GRAPH_PASSES, *_user_passes.values(), _COMPRESSION]


@functools.cache
def _load_plugins() -> None:
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            register_pass(entry.load())
        except Exception as error:  # one broken package must not take the optimizer down
            warnings.warn(f"The jitcore plugin {entry.value} was left out: {error}", stacklevel=1)
