"""The statistics of each layer's inputs, gathered from samples in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from jitcore.compress.gptq import Moments, moments_from
from jitcore.compress.planning import WeightPlan
from jitcore.compress.recording import input_rows, record
from jitcore.graph.editor import Editor
from jitcore.graph.nodes import Array, attribute, is_op, operand, tensor_of
from jitcore.samples import Feed
from jitcore.support.progress import Progress

# A layer with more inputs than this has their sizes recorded, and not their correlations.
_MAX_INPUTS = 8192
_BYTES_AT_ONCE = 512 << 20
_ROWS_PER_LAYER = 16_384


@dataclass(frozen=True)
class _LayerInput:
    """The input of one or more layers. Those that multiply the same vectors share it."""

    name: str
    layer: ir.Node
    kernel: tuple[int, ...]
    groups: int
    inputs: int

    @property
    def nbytes(self) -> int:
        return 4 * self.groups * self.inputs * (self.inputs if self.inputs <= _MAX_INPUTS else 1)


def load_moments(path: Path, *, correlations: bool = True) -> list[Moments]:
    """One for each group of a weight's channels."""
    with np.load(path) as saved:
        importance, order = saved["importance"], saved["order"]
        has_feedback = correlations and "feedback" in saved
        feedback = saved["feedback"] if has_feedback else [None] * len(order)
    return list(map(Moments, importance, order, feedback))


def gather_moments(
    editor: Editor,
    plans: Sequence[WeightPlan],
    feeds: Sequence[Feed],
    folder: Path,
    progress: Progress,
    max_bytes: int = _BYTES_AT_ONCE,
) -> dict[str | None, Path]:
    """Run the feeds, and return the file in `folder` with each weight's moments. Raises RunError.

    The model is run once for each set of layers whose sums fit in `max_bytes` together.
    """
    weights: dict[_LayerInput, list[str | None]] = {}
    shared: dict[object, _LayerInput] = {}
    for plan in plans:
        if source := _source_of(plan, editor.model):
            # What a Conv or a Gemm multiplies depends on its attributes too.
            key = source.layer if is_op(source.layer, "Conv", "Gemm") else source.name
            weights.setdefault(shared.setdefault(key, source), []).append(plan.value.name)
    files: dict[str | None, Path] = {}
    rounds = _rounds(list(weights), max_bytes)
    sums = (item for sources in rounds for item in _products(editor, sources, feeds))
    for done, (source, products, count) in enumerate(sums):
        progress("calibration", done, len(weights))
        path = folder / f"{done}.npz"
        if _save(path, [moments_from(group, count) for group in products]):
            files.update(dict.fromkeys(weights[source], path))
    return files


def _source_of(plan: WeightPlan, model: ir.Model) -> _LayerInput | None:
    """Only for a weight with one layer, in the main graph, where its input can be recorded."""
    layers = [reader for reader in plan.readers if not is_op(reader.node, "Gather")]
    if len(layers) != 1 or layers[0].index != 1 or layers[0].node.graph is not model.graph:
        return None
    node, shape = layers[0].node, tuple(plan.tensor.shape.numpy())
    is_conv = is_op(node, "Conv") and node.inputs[1] is plan.value
    if not is_conv and not (is_op(node, "MatMul", "Gemm") and len(shape) == 2):
        return None
    x = operand(node, 0)
    if x.is_initializer() or tensor_of(x) is not None:
        return None
    return _LayerInput(
        x.name or "", node, shape[2:], attribute(node, "group", 1), plan.layout.columns
    )


def _rounds(sources: list[_LayerInput], max_bytes: int) -> Iterator[list[_LayerInput]]:
    taken: list[_LayerInput] = []
    for source in sources:
        if taken and sum(item.nbytes for item in taken) + source.nbytes > max_bytes:
            yield taken
            taken = []
        taken.append(source)
    if taken:
        yield taken


def _products(
    editor: Editor, sources: list[_LayerInput], feeds: Sequence[Feed]
) -> Iterator[tuple[_LayerInput, Array, int]]:
    """Yield X'X for each group of each source, or its diagonal, and the number of rows in X."""
    sums: dict[_LayerInput, Array] = {}
    counts = dict.fromkeys(sources, 0)
    most = max(_ROWS_PER_LAYER // len(feeds), 64)
    for values in record(editor, {source.name for source in sources}, feeds):
        for source in sources:
            rows = input_rows(source.layer, source.kernel, values[source.name], most)
            with np.errstate(all="ignore"):
                if source.inputs <= _MAX_INPUTS:
                    product = rows.transpose(0, 2, 1) @ rows
                else:
                    product = np.square(rows).sum(axis=1)
                sums[source] = product + sums[source] if source in sums else product
            counts[source] += rows.shape[1]
    for source in sources:
        yield source, sums.pop(source), counts[source]


def _save(path: Path, groups: list[Moments | None]) -> bool:
    """Save nothing if no group has moments. Otherwise those without get uniform ones."""
    known = next(filter(None, groups), None)
    if known is None:
        return False
    size = len(known.order)
    unrelated = None if known.feedback is None or all(groups) else np.eye(size, dtype=np.float32)
    filled = [
        group or Moments(np.ones(size, np.float32), known.order, unrelated) for group in groups
    ]
    fields = ["importance", "order", *(["feedback"] if known.feedback is not None else [])]
    arrays = {name: np.stack([getattr(group, name) for group in filled]) for name in fields}
    np.savez(path, allow_pickle=False, **arrays)
    return True
