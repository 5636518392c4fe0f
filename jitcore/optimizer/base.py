"""`Pass`, the public face of a pass."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, cast

import onnx_ir as ir
from onnx import ModelProto

from jitcore.config import SWITCHES, Config
from jitcore.errors import InvalidType, InvalidValue, UnsupportedOperation
from jitcore.graph.editor import Editor
from jitcore.io.models import copy_model
from jitcore.optimizer.job import Job, checked_config
from jitcore.optimizer.run import run, why_idle
from jitcore.optimizer.sources import as_tensors, open_source
from jitcore.passes.spec import Changes, Context, Model, PassSpec, Phase, Tensors
from jitcore.report import Result
from jitcore.runtime import Runtime

IMPACTS = ("low", "medium", "high", "critical")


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
        return run(source, Job([spec], config, **options))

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
        self.spec.run(model, Context(config, Runtime()))


def spec_of(given: Pass) -> PassSpec:
    """The form in which a run takes any pass."""
    if isinstance(given, BuiltinPass):
        return given.spec

    def why_not(model: Model, config: Config) -> str | None:
        reason = given.why_not(model, config)
        return str(reason) if reason else None

    transform = functools.partial(_run_users_pass, given)
    return PassSpec(given.name, Phase.ONCE, transform, why_not, lossy=given.lossy)


def _run_users_pass(given: Pass, subject: Editor | Tensors, context: Context) -> Changes:
    model = subject.model if isinstance(subject, Editor) else subject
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
    return Changes(exact=exact, bypassed_editor=True)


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
