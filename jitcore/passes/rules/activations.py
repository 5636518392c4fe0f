"""Activation functions that exporters spell out."""

import math

import numpy as np
import onnx_ir as ir

from jitcore.graph.editor import Editor
from jitcore.graph.engine import Replacement, RuleSet
from jitcore.graph.nodes import attribute, exclusively_from, operand, produced_by
from jitcore.passes.rules.match import FUSED_FLOATS, bounds_of, other_operand, scaled, with_number

FUSION = RuleSet()

_MAX_FACTORS = 6


def _product(node: ir.Node | None, g: Editor) -> tuple[list[ir.Value], float]:
    """The variable factors and the constant one of a product, however it is bracketed."""
    factors: list[ir.Value] = []
    number, pending = 1.0, [node]
    for _ in range(_MAX_FACTORS):
        if not pending:
            return factors, number
        current = pending.pop()
        if found := scaled(current, g):
            operands, number = [found[0]], number * found[1]
        elif current is not None and current.op_type == "Mul":
            operands = [operand(current, 0), operand(current, 1)]
        else:
            break
        for value in operands:
            inner = exclusively_from(value, "Mul", "Div")
            if inner is not None and (inner.op_type == "Mul" or scaled(inner, g)):
                pending.append(inner)
            else:
                factors.append(value)
    return [], 1.0


def _factors_of(value: ir.Value, g: Editor) -> tuple[list[ir.Value], float]:
    """`_product` of the node that makes the value."""
    return _product(exclusively_from(value, "Mul", "Div"), g)


def _equals(number: float, wanted: float, x: ir.Value, g: Editor) -> bool:
    """Equal but for the rounding of the constants that `number` was put together from."""
    dtype = g.fact(x).dtype
    if dtype is None or dtype not in FUSED_FLOATS:
        return False
    return math.isclose(number, wanted, rel_tol=float(np.finfo(dtype.numpy()).eps))


def _gelu(node: ir.Node, g: Editor) -> tuple[ir.Value, str] | None:
    """x / 2 * (1 + erf(x / √2)), or with tanh(√(2 / π) * (x + 0.044715 x³)) for the erf."""
    factors, number = _product(node, g)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 and number == 0.5 else ():
        shifted = with_number(exclusively_from(gate, "Add"), "Add", 1, g)
        if (curve := exclusively_from(shifted, "Erf", "Tanh")) is None:
            continue
        inner, slope = _factors_of(operand(curve, 0), g)
        if curve.op_type == "Erf" and inner == [x] and _equals(slope, math.sqrt(0.5), x, g):
            return x, "none"
        if curve.op_type == "Tanh" and _equals(slope, math.sqrt(2 / math.pi), x, g):
            return (x, "tanh") if _is_cubic(inner, x, g) else None
    return None


def _is_cubic(factors: list[ir.Value], x: ir.Value, g: Editor) -> bool:
    """x + 0.044715 x³, or x * (1 + 0.044715 x²)."""
    others = [factor for factor in factors if factor is not x]
    total = exclusively_from(others[0], "Add") if len(others) == 1 and len(factors) <= 2 else None
    if total is None:
        return False
    if len(factors) == 2:
        term, degree = with_number(total, "Add", 1, g), 2
    else:
        term, degree = other_operand(total, x), 3
    powers, number = _factors_of(term, g) if term else ([], 1.0)
    is_power = len(powers) == 1 and with_number(powers[0].producer(), "Pow", degree, g) is x
    return (is_power or powers == [x] * degree) and _equals(number, 0.044715, x, g)


def _hard_swish(node: ir.Node, g: Editor) -> ir.Value | None:
    """x * HardSigmoid(x) with a slope of 1/6, or x * Clip(x + 3, 0, 6) / 6."""
    factors, number = _product(node, g)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        if (sigmoid := exclusively_from(gate, "HardSigmoid")) and sigmoid.inputs[0] is x:
            slope, offset = attribute(sigmoid, "alpha", 0.2), attribute(sigmoid, "beta", 0.5)
            if (number, offset) == (1, 0.5) and _equals(slope, 1 / 6, x, g):
                return x
        elif (clip := exclusively_from(gate, "Clip")) and _equals(number, 1 / 6, x, g):
            shifted = with_number(produced_by(clip.inputs[0], "Add"), "Add", 3, g)
            if bounds_of(clip) == (0, 6) and shifted is x:
                return x
    return None


def ends_activation(node: ir.Node, g: Editor) -> bool:
    """Whether the node is the last of a Gelu or a HardSwish that is spelled out.

    Other rules must leave its constant factor in place, or the activation could no longer be fused.
    """
    return _gelu(node, g) is not None or _hard_swish(node, g) is not None


@FUSION.on("Mul", "Div")
def gelu(node: ir.Node, g: Editor) -> Replacement:
    found = _gelu(node, g)
    if found is None or not g.offers("Gelu", 20):
        return None
    return g.op("Gelu", found[0], approximate=None if found[1] == "none" else found[1])


@FUSION.on("Mul", "Div")
def hard_swish(node: ir.Node, g: Editor) -> Replacement:
    x = _hard_swish(node, g)
    return g.op("HardSwish", x) if x is not None and g.offers("HardSwish", 14) else None
