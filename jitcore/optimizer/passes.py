"""`Pass`, and those that every pipeline runs: built in, registered, and installed as plugins."""

import dataclasses
import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar, cast

import onnx_ir as ir
from onnx import ModelProto

from jitcore.config import SWITCHES, Config, choose
from jitcore.errors import InvalidType, InvalidValue, UnsupportedOperation
from jitcore.io.reading import copy_model
from jitcore.optimizer.job import Job, checked_config
from jitcore.optimizer.run import run, why_idle
from jitcore.optimizer.sources import as_tensors, open_source
from jitcore.passes.cleaning import DEAD_CODE, FOLDING, FUSION, LAYOUT
from jitcore.passes.compression import COMPRESSION
from jitcore.passes.spec import Changes, Context, Model, PassSpec, Phase
from jitcore.report import Result

IMPACTS = ("low", "medium", "high", "critical")
ENTRY_POINT_GROUP = "jitcore.passes"


class Pass(ABC):
    """One step of the optimizer. Subclass it, set `name`, and write `run`.

    The pipeline measures what a pass did, and verifies the result. A pass that changes results by
    more than rounding must set `lossy`.
    """

    name: str
    description: str = ""
    impact: str = "low"
    """What to expect of it: low, medium, high or critical."""
    lossy: bool = False

    def why_not(self, model: Any, config: Config) -> str | None:
        """Return None if the pass applies, or else the reason that it does not.

        `model` is an `onnx_ir.Model` or a dict of arrays, and must not be changed here.
        """
        return None

    @abstractmethod
    def run(self, model: Any, config: Config) -> None:
        """Change `model`, the pipeline's own copy, in place."""

    def apply(self, model: Any, config: Config | None = None, **options: Any) -> Result:
        """Run this pass alone, and return a Result. `options` are those of `jitcore.optimize`.

        Raises UnsupportedOperation if the pass is switched on and does not apply to the model.
        """
        spec, config, source = spec_of(checked(self)), checked_config(config), open_source(model)
        if not spec.why_off(config) and (reason := why_idle(spec, source, config)):
            raise UnsupportedOperation(f"{spec.name} does not apply here: {reason}.")
        return run(source, Job.checked(config, passes=[spec], **options))

    def __repr__(self) -> str:
        return f"<pass {getattr(self, 'name', type(self).__name__)}>"


class BuiltinPass(Pass):
    """A PassSpec, presented as a Pass."""

    def __init__(self, spec: PassSpec, impact: str, description: str) -> None:
        self.spec, self.name, self.lossy = spec, spec.name, spec.lossy
        self.impact, self.description = impact, description

    def why_not(self, model: Any, config: Config) -> str | None:
        return self.spec.why_idle(model, dataclasses.replace(config, skip=()))

    def run(self, model: Any, config: Config) -> None:
        self.spec.run(model, Context(config))


def spec_of(given: Pass) -> PassSpec:
    """The form in which a run takes any pass."""
    if isinstance(given, BuiltinPass):
        return given.spec

    def why_not(model: Model, config: Config) -> str | None:
        reason = given.why_not(model, config)
        return str(reason) if reason else None

    transform = functools.partial(_run_users_pass, given)
    return PassSpec(given.name, Phase.ONCE, transform, why_not, lossy=given.lossy)


def _run_users_pass(given: Pass, model: Model, context: Context) -> Changes:
    exact = copy_model(model) if given.lossy and isinstance(model, ir.Model) else None
    try:
        returned = cast(Callable[..., object], given.run)(model, context.config)
        if returned is not model and isinstance(returned, ir.Model | ModelProto | Mapping):
            raise InvalidType("run() returned a new model. It must change its own in place.")
        if isinstance(model, ir.Model):
            model.graph.sort()
            copy_model(model)  # for its checks: a dangling input, say
        else:
            model.update(as_tensors(model, copy=False))
    except Exception as error:
        error.add_note(f"This happened in the pass {given.name!r}.")
        raise
    return Changes(exact=exact)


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
    if name in SWITCHES and not isinstance(given, BuiltinPass):
        raise InvalidValue(f"{name!r} is the name of a built-in pass. Choose another.")
    if given.impact not in IMPACTS:
        raise InvalidValue(
            f"{name} has impact {given.impact!r}. Choose from: {', '.join(IMPACTS)}."
        )
    return given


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
