"""Error, size and latency of any two models. What cannot be measured is reported, not raised."""

from pathlib import Path

from jitcore.errors import UnsupportedOperation
from jitcore.examine.contents import contents_of, open_model
from jitcore.examine.differences import Difference, DifferenceSum, ModelComparison
from jitcore.examine.graphs import GraphComparison
from jitcore.findings.examine import NotCompared, ToCompare
from jitcore.findings.verification import Inputs
from jitcore.io.safetensors_file import Array, SafetensorsFile
from jitcore.io.tensors import readers
from jitcore.optimizer.sources import GraphSource
from jitcore.quant import QuantizedTensor, dequantize
from jitcore.runtime import Runtime
from jitcore.support.progress import Progress, no_progress
from jitcore.support.text import counted
from jitcore.verify import Runnable
from jitcore.verify.outputs import Output

_PACKED_SUFFIXES = ("_packed", "_scale")  # what a layout for transformers adds to a weight's name


def compare(
    a: str, b: str, data: Path | None = None, progress: Progress | None = None
) -> ModelComparison:
    """Measure B against A: two graphs by their outputs, two checkpoints by their tensors."""
    first, second, progress = open_model(a), open_model(b), progress or no_progress
    found = ModelComparison(contents_of(first), contents_of(second))
    if isinstance(first, GraphSource) and isinstance(second, GraphSource):
        with (
            Runnable(first.model, first.path) as ours,
            Runnable(second.model, second.path) as theirs,
        ):
            GraphComparison(ours, theirs, data, progress, found).measure(Runtime())
    elif data is not None:
        raise UnsupportedOperation("A checkpoint has no graph to run, so leave --data out.")
    elif isinstance(first, list) and isinstance(second, list):
        _compare_tensors(first, second, progress, found)
    else:
        found.reason, found.remedy = NotCompared.ONE_CHECKPOINT(), ToCompare.EXPORT()
    found.differences.sort(key=_severity, reverse=True)
    return found


def _compare_tensors(
    a: list[SafetensorsFile], b: list[SafetensorsFile], progress: Progress, found: ModelComparison
) -> None:
    """One pair of tensors is in memory at a time."""
    ours, theirs = ({n: r for shard in side for n, r in readers(shard).items()} for side in (a, b))
    found.only_in_a = [name for name in ours if name not in theirs]
    found.only_in_b = [name for name in theirs if name not in ours]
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
    elif not shared:
        found.reason = NotCompared.NO_COMMON_TENSOR()
    else:
        for done, name in enumerate(shared):
            progress("comparing tensors", done, len(shared))
            total = DifferenceSum(name, name)
            total.add(_as_output(ours[name]()), _as_output(theirs[name]()))
            found.differences.append(total.result())
        found.description = Inputs.TENSORS(tensors=counted(len(shared), "tensor"))


def _as_output(tensor: QuantizedTensor | Array) -> Output:
    return Output.of(dequantize(tensor) if isinstance(tensor, QuantizedTensor) else tensor)


def _severity(item: Difference) -> tuple[bool, float]:
    return item.problem is not None, item.rel_l2 or item.mismatch or 0
