"""What becomes of each tensor, as far as its name, type and shape decide that."""

from typing import NamedTuple

from jitcore.checkpoints.layouts import Layout, nbytes
from jitcore.compress.scheme import KEPT_FLOAT, Scheme, TensorReport, unfit_by_config
from jitcore.compress.weights import NotAWeight
from jitcore.config import Config
from jitcore.formats import FLOAT_TYPES
from jitcore.io.checkpoints import Shard
from jitcore.io.safetensors_file import Spec
from jitcore.io.tensors import Parts


class Plan(NamedTuple):
    """One tensor, with a scheme or else the reason that it is copied."""

    name: str
    key: str
    spec: Spec
    parts: Parts
    scheme: Scheme | None = None
    reason: str = ""

    def left_alone(self, reason: str) -> "Plan":
        return Plan(self.name, self.key, self.spec, Parts({"array": self.spec}), None, reason)

    def report(self, error: float) -> TensorReport:
        before = self.spec.nbytes
        if self.scheme is None:
            return TensorReport.left_alone(self.name, self.spec.dtype.name, before, self.reason)
        return self.scheme.report(self.name, before, nbytes(self.parts), error)


def plan_shard(shard: Shard, layout: Layout, config: Config) -> list[Plan]:
    return [_plan(name, key, spec, layout, config) for name, (key, spec) in shard.tensors.items()]


def _plan(name: str, key: str, spec: Spec, layout: Layout, config: Config) -> Plan:
    copied = Plan(name, key, spec, Parts({"array": spec}))
    if (scheme := Scheme.for_tensor(name, config)) is None:
        return copied.left_alone(KEPT_FLOAT)
    if spec.dtype not in FLOAT_TYPES:
        return copied.left_alone("not a float tensor")
    # A layer's name stands for its weight, as a node's does in a graph.
    if unfit := unfit_by_config([name, name.removesuffix(".weight")], spec.shape, config):
        return copied.left_alone(unfit)
    try:
        scheme, parts = layout.plan(name, spec, scheme, config)
    except NotAWeight as error:
        return copied.left_alone(str(error))
    return Plan(name, key, spec, parts, scheme)
