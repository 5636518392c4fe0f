"""The passes that every pipeline runs: built in, registered, and installed as plugins."""

import functools
import warnings
from importlib.metadata import entry_points
from typing import TypeVar

from jitcore.config import SWITCHES, choose
from jitcore.errors import InvalidType, InvalidValue
from jitcore.passes.base import IMPACTS, Pass
from jitcore.passes.builtin import GRAPH_PASSES, WEIGHT_COMPRESSION

ENTRY_POINT_GROUP = "jitcore.passes"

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
    return [*GRAPH_PASSES, *_user_passes.values(), WEIGHT_COMPRESSION]


def checked(given: object) -> Pass:
    """An instance of a user's pass, given as a class or an instance."""
    if isinstance(given, type) and issubclass(given, Pass):
        try:
            given = given()
        except TypeError as error:
            raise InvalidType(f"Cannot create the pass: {error}.") from error
    if not isinstance(given, Pass):
        raise InvalidType(f"A pass must derive from jitcore.Pass, and {given!r} does not.")
    name = getattr(given, "name", None)
    if not isinstance(name, str) or not name:
        raise InvalidValue(f"{type(given).__name__} needs a name, such as name = 'my_pass'.")
    if name in SWITCHES and given not in (*GRAPH_PASSES, WEIGHT_COMPRESSION):
        raise InvalidValue(f"{name!r} is the name of a built-in pass. Choose another.")
    if given.impact not in IMPACTS:
        raise InvalidValue(
            f"{name} has impact {given.impact!r}. Choose from: {', '.join(IMPACTS)}."
        )
    return given


@functools.cache
def _load_plugins() -> None:
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            register_pass(entry.load())
        except Exception as error:  # one broken package must not take the optimizer down
            warnings.warn(f"The jitcore plugin {entry.value} was left out: {error}", stacklevel=1)
