"""Measuring how much the outputs suffer from rounding one weight, or one layer's input.

One session serves all the measurements: the weights, or switches for the inputs, are fed to it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from jitcore.compress.activations import Grid
from jitcore.compress.encodings import Plan
from jitcore.compress.recording import Feed, loaded
from jitcore.compress.rounder import Rounder
from jitcore.graph.editor import Editor
from jitcore.graph.nodes import operand
from jitcore.graph.opsets import raise_opset
from jitcore.io.models import copy_model
from jitcore.runtime import Session
from jitcore.verify import Metric, error_between

Progress = Callable[[int, int], None]


class _Probe:
    """Harm is the metric in the form that adds up over independent errors."""

    def __init__(self, session: Session, feeds: Sequence[Feed], metric: Metric, rest: Feed) -> None:
        self._session, self._feeds, self._metric = session, feeds, metric
        self._wanted = [session.run(feed | rest) for feed in feeds]

    def harm(self, changes: Mapping[str, Any]) -> float:
        got = (self._session.run({**feed, **changes}) for feed in self._feeds)
        error = min(error_between(self._metric, self._wanted, got), 1e6)
        return error**2 if self._metric == "rel_l2" else error


def weight_harms(
    model: ir.Model,
    plans: Sequence[Plan],
    rounder: Rounder,
    feeds: Sequence[Feed],
    metric: Metric,
    progress: Progress,
) -> dict[str, float]:
    """The harm of rounding each weight alone. Those of subgraphs cannot be fed, so have none."""
    probe = copy_model(model)
    probe.ir_version = max(probe.ir_version, 4)
    fed = {
        plan.value.name or "": plan
        for plan in plans
        if plan.value.name in probe.graph.initializers and not plan.in_subgraph
    }
    for name, plan in fed.items():
        value = probe.graph.initializers[name]
        value.type, value.shape = (
            ir.TensorType(plan.tensor.dtype),
            ir.Shape(plan.tensor.shape.numpy()),
        )
        probe.graph.inputs.append(value)
    harms: dict[str, float] = {}
    with loaded(probe) as session:
        measure = _Probe(session, feeds, metric, {})
        for name, plan in fed.items():
            progress(len(harms), len(fed))
            harms[name] = measure.harm({name: rounder.recovered(plan)})
    return harms


def input_harms(
    model: ir.Model,
    plans: Sequence[Plan],
    grids: Mapping[str, Grid],
    feeds: Sequence[Feed],
    metric: Metric,
    progress: Progress,
) -> dict[str, float]:
    """The harm of rounding the input of each weight's layer alone, for layers of the main graph."""
    probe = copy_model(model)
    nodes = dict(zip(model.graph, probe.graph, strict=True))
    layers = {
        plan.value.name or "": nodes[plan.product.node]
        for plan in plans
        if plan.product and plan.product.node in nodes
    }
    g = Editor(probe)
    raise_opset(g, 11)
    switch = ir.val(g.names.fresh("rounded_layer"), ir.DataType.INT64, [])
    probe.graph.inputs.append(switch)
    for index, layer in enumerate(layers.values()):
        g.move_to(layer)
        x = operand(layer, 0)
        if grid := grids.get(x.name or ""):
            step, zero = g.constant(grid.scale), g.constant(grid.zero_point)
            levels = g.op("QuantizeLinear", x, step, zero)
        else:
            levels, step, zero = g.node("DynamicQuantizeLinear", [x], {}, 3).outputs
        # Spelled out, so that the runtime does not take it for a quantized layer.
        centred = g.op(
            "Sub", *(g.op("Cast", item, to=ir.DataType.FLOAT) for item in (levels, zero))
        )
        is_chosen = g.op("Equal", switch, np.int64(index))
        g.set_input(layer, 0, g.op("Where", is_chosen, g.op("Mul", centred, step), x))
    g.finish()
    harms: dict[str, float] = {}
    with loaded(probe) as session:
        measure = _Probe(session, feeds, metric, {switch.name or "": np.array(-1)})
        for index, name in enumerate(layers):
            progress(index, len(layers))
            harms[name] = measure.harm({switch.name or "": np.array(index)})
    return harms
