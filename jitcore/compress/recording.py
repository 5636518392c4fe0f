"""Running a model on samples, and looking at its inner values."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.footprint import memory_shortage
from jitcore.graph.nodes import Array, attribute, defined_in
from jitcore.io.writing import stage_model
from jitcore.runtime import NotEnoughMemory, Session
from jitcore.samples import Feed


@contextmanager
def loaded(editor: Editor) -> Iterator[Session]:
    """A session of the editor's model, from the editor's runtime. Raises RunError."""
    if shortage := memory_shortage(editor.model):
        raise NotEnoughMemory(f"not enough memory: {shortage}")
    with (
        stage_model(editor.model, None, scratch=editor.scratch_folder) as staged,
        editor.runtime.session(staged.path) as session,
    ):
        yield session


def record(editor: Editor, names: Collection[str], feeds: Sequence[Feed]) -> Iterator[Feed]:
    """Yield these values of the main graph for each feed. Only what leads to them is run."""
    probe = editor.copy()
    graph = probe.model.graph
    wanted = [value for value in defined_in(graph) if value.name in names and value.producer()]
    if not wanted:
        yield from feeds
        return
    graph.outputs.clear()
    graph.outputs.extend(wanted)
    with loaded(probe) as session:
        for feed in feeds:
            yield feed | session.run(feed)


def input_rows(layer: ir.Node, kernel: Sequence[int], x: Array, most: int) -> Array:
    """[groups, rows, inputs]: at most `most` of the vectors that the layer's weight multiplies."""
    if layer.op_type != "Conv":
        vectors = x.T if attribute(layer, "transA") else x.reshape(-1, x.shape[-1])
        return vectors[_spread(len(vectors), most)][None].astype(np.float32)
    count = len(kernel)
    dilations, strides = (attribute(layer, name, [1] * count) for name in ("dilations", "strides"))
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    pads = attribute(layer, "pads", [0] * 2 * count)
    if attribute(layer, "auto_pad", "").startswith("SAME"):
        pads = [span // 2 for span in spans] * 2  # close enough for statistics
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:count], pads[count:], strict=True)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, x.ndim)))
    windows = np.moveaxis(windows, 1, count + 1)
    windows = windows[:, *(slice(None, None, step) for step in (*strides, 1, *dilations))]
    places = windows.shape[: count + 1]
    patches = windows[np.unravel_index(_spread(int(np.prod(places)), most), places)]
    groups = attribute(layer, "group", 1)
    rows = patches.reshape(len(patches), groups, int(np.prod(patches.shape[1:])) // groups)
    return np.ascontiguousarray(rows.transpose(1, 0, 2), np.float32)


def _spread(count: int, most: int) -> Array:
    """Random indices, since a fixed step could hit the same column in each row of an image."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))
