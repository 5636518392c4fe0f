"""Comparing two checkpoints tensor by tensor, a pair in memory at a time."""

from collections.abc import Callable

from jitcore.examine.differences import Gauge
from jitcore.examine.findings import Findings
from jitcore.io.safetensors_file import Array, SafetensorsFile
from jitcore.io.tensors import readers
from jitcore.passes.workspace import Progress
from jitcore.quant import QuantizedTensor, dequantize
from jitcore.support.text import counted
from jitcore.verify.outputs import flatten

_Reader = Callable[[], QuantizedTensor | Array]
_PACKED_SUFFIXES = ("_packed", "_scale")  # what a layout for transformers adds to a weight's name


def compare_weights(
    a: list[SafetensorsFile], b: list[SafetensorsFile], progress: Progress
) -> Findings:
    ours, theirs = ({n: r for shard in side for n, r in readers(shard).items()} for side in (a, b))
    found = Findings(
        only_in_a=[name for name in ours if name not in theirs],
        only_in_b=[name for name in theirs if name not in ours],
    )
    shared = [name for name in ours if name in theirs]
    packed = {
        name.removesuffix(suffix)
        for name in (*found.only_in_a, *found.only_in_b)
        for suffix in _PACKED_SUFFIXES
        if name.endswith(suffix)
    }
    if packed & {*ours, *theirs}:
        # The tensors that are left would show no error, and say nothing.
        found.reason = "one holds weights that are packed for transformers"
        found.remedy = "see the report of the run that packed them, or load both in transformers"
        return found
    if not shared:
        found.reason = "they have no tensor name in common"
        return found
    for done, name in enumerate(shared):
        progress("comparing tensors", done, len(shared))
        gauge = Gauge()
        gauge.add(flatten(_values(ours[name])), flatten(_values(theirs[name])))
        found.differences.append(gauge.difference(name, name))
    found.description = f"{counted(len(shared), 'tensor')}; a checkpoint has no graph to run"
    return found


def _values(read: _Reader) -> Array:
    tensor = read()
    values: Array = dequantize(tensor) if isinstance(tensor, QuantizedTensor) else tensor
    return values
