"""Measuring the loss from rounding one weight, or one layer's input, and nothing else.

One session serves all the layers: a rounded weight, or the number of a layer, is fed to it.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from jitcore.compress.activations import Grid
from jitcore.compress.planning import WeightPlan
from jitcore.compress.recording import loaded
from jitcore.compress.rounder import Rounder
from jitcore.graph.editor import Editor
from jitcore.graph.nodes import operand
from jitcore.graph.opsets import raise_opset
from jitcore.samples import Feed
from jitcore.search.reference import Reference
from jitcore.support.progress import Progress
from jitcore.verify import Metric, error_between

_SAMPLES = 4


class Sensitivity:
    """Layers in subgraphs cannot be fed, so they are missing from what this returns."""

    def __init__(self, editor: Editor, reference: Reference, progress: Progress) -> None:
        self._editor, self._reference, self._progress = editor, reference, progress

    @functools.cached_property
    def _metric(self) -> Metric:
        return self._reference.smooth_metric()

    @property
    def exponent(self) -> int:
        return 2 if self._metric == "rel_l2" else 1

    def of_weights(self, plans: Mapping[str, WeightPlan], rounder: Rounder) -> dict[str, float]:
        probe = self._editor.copy()
        graph = probe.model.graph
        probe.model.ir_version = max(probe.model.ir_version, 4)  # an initializer may then be fed
        names = [n for n, plan in plans.items() if n in graph.initializers and not plan.in_subgraph]
        for name in names:
            value, tensor = graph.initializers[name], plans[name].tensor
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            graph.inputs.append(value)
        return self._losses(
            "measuring weights", probe, names, {}, lambda n: {n: rounder.restored(plans[n])}
        )

    def of_inputs(
        self, plans: Mapping[str, WeightPlan], grids: Mapping[str, Grid]
    ) -> dict[str, float]:
        if not plans or not self._reference.measurable:
            return {}
        probe = self._editor.copy()
        copies = dict(zip(self._editor.model.graph, probe.model.graph, strict=True))
        layers = {
            name: copies[plan.product.node]
            for name, plan in plans.items()
            if plan.product and plan.product.node in copies
        }
        switch = _add_rounding_switch(probe, layers.values(), grids)
        feeds = {name: {switch: np.array(index)} for index, name in enumerate(layers)}
        unchanged = {switch: np.array(-1)}
        return self._losses("measuring layers", probe, feeds, unchanged, feeds.__getitem__)

    def _losses(
        self,
        stage: str,
        probe: Editor,
        names: Collection[str],
        unchanged: Feed,
        change: Callable[[str], Feed],
    ) -> dict[str, float]:
        """For each name, compare the outputs when `change(name)` is fed and when `unchanged` is."""
        feeds = self._reference.samples.head(self._editor.model, _SAMPLES).batches
        losses: dict[str, float] = {}
        with loaded(probe) as session:

            def outputs(extra: Feed) -> Iterator[Feed]:
                return (session.run(feed | extra) for feed in feeds)

            wanted = list(outputs(unchanged))
            for name in names:
                self._progress(stage, len(losses), len(names))
                error = error_between(self._metric, wanted, outputs(change(name)))
                losses[name] = min(error, 1e6) ** self.exponent
        return losses


def _add_rounding_switch(g: Editor, layers: Collection[ir.Node], grids: Mapping[str, Grid]) -> str:
    """Add an input that selects, by its index, the one layer whose input is rounded to 8 bits."""
    raise_opset(g, 11)
    name = g.names.fresh("rounded_layer")
    switch = ir.val(name, ir.DataType.INT64, [])
    g.model.graph.inputs.append(switch)
    for index, layer in enumerate(layers):
        g.move_to(layer)
        x = operand(layer, 0)
        if grid := grids.get(x.name or ""):
            step, zero = g.constant(grid.scale), g.constant(grid.zero_point)
            levels = g.op("QuantizeLinear", x, step, zero)
        else:
            levels, step, zero = g.node("DynamicQuantizeLinear", [x], {}, 3).outputs
        # No DequantizeLinear, or the runtime would take the layer for a quantized one.
        centred = g.op(
            "Sub", *(g.op("Cast", item, to=ir.DataType.FLOAT) for item in (levels, zero))
        )
        is_chosen = g.op("Equal", switch, np.int64(index))
        g.set_input(layer, 0, g.op("Where", is_chosen, g.op("Mul", centred, step), x))
    g.finish()
    return name
