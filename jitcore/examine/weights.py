"""Comparing two checkpoints tensor by tensor, a pair in memory at a time."""

from collections.abc import Callable

from jitcore.examine.differences import DifferenceSum, Observations
from jitcore.findings.examine import ComparedOn, NotCompared, ToCompare
from jitcore.io.safetensors_file import Array, SafetensorsFile
from jitcore.io.tensors import readers
from jitcore.quant import QuantizedTensor, dequantize
from jitcore.support.progress import Progress
from jitcore.support.text import counted
from jitcore.verify import Output

_Reader = Callable[[], QuantizedTensor | Array]
_PACKED_SUFFIXES = ("_packed", "_scale")  # what a layout for transformers adds to a weight's name


def compare_weights(
    a: list[SafetensorsFile], b: list[SafetensorsFile], progress: Progress
) -> Observations:
    ours, theirs = ({n: r for shard in side for n, r in readers(shard).items()} for side in (a, b))
    found = Observations(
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
        # Only the uncompressed tensors share a name, and their error of zero would mislead.
        found.reason, found.remedy = NotCompared.PACKED(), ToCompare.SEE_REPORT()
        return found
    if not shared:
        found.reason = NotCompared.NO_COMMON_TENSOR()
        return found
    for done, name in enumerate(shared):
        progress("comparing tensors", done, len(shared))
        total = DifferenceSum(name, name)
        total.add(Output.of(_values(ours[name])), Output.of(_values(theirs[name])))
        found.differences.append(total.result())
    found.description = ComparedOn.TENSORS(tensors=counted(len(shared), "tensor"))
    return found


def _values(read: _Reader) -> Array:
    tensor = read()
    values: Array = dequantize(tensor) if isinstance(tensor, QuantizedTensor) else tensor
    return values
