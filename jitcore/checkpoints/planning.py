"""What becomes of each tensor, as far as its name, type and shape decide that."""

from typing import NamedTuple

from jitcore.checkpoints.layouts import ShardLayout
from jitcore.compress.checks import scheme_for
from jitcore.compress.mappings import stored_bytes
from jitcore.compress.scheme import Scheme, TensorReport
from jitcore.config import Config
from jitcore.findings.weights import Unfit
from jitcore.io.checkpoints import Shard
from jitcore.io.safetensors_file import Spec
from jitcore.io.tensors import Parts


class TensorPlan(NamedTuple):
    """One tensor, with a scheme or else the reason that it is copied."""

    name: str
    key: str
    """Its key in the input."""
    spec: Spec
    parts: Parts
    scheme: Scheme | None = None
    reason: str = ""

    def left_alone(self, reason: str) -> "TensorPlan":
        return self._replace(parts=Parts({"array": self.spec}), scheme=None, reason=reason)

    def report(self, error: float) -> TensorReport:
        before = self.spec.nbytes
        if self.scheme is None:
            return TensorReport.left_alone(self.name, self.spec.dtype.name, before, self.reason)
        return self.scheme.report(self.name, before, stored_bytes(self.parts), error)


def plan_shard(shard: Shard, layout: ShardLayout, config: Config) -> list[TensorPlan]:
    return [_plan(name, key, spec, layout, config) for name, (key, spec) in shard.tensors.items()]


def _plan(name: str, key: str, spec: Spec, layout: ShardLayout, config: Config) -> TensorPlan:
    names = [name, name.removesuffix(".weight")]  # `exclude` takes a layer's name, as in a graph
    try:
        wanted = scheme_for(names, spec.dtype, spec.shape, config)
        scheme, parts = layout.plan(name, spec, wanted, config)
    except Unfit as unfit:
        return TensorPlan(name, key, spec, Parts({"array": spec}), None, unfit.reason)
    return TensorPlan(name, key, spec, parts, scheme)
