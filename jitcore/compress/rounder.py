"""Turning one planned weight into codes and scales, with calibration where there is some."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from jitcore.compress import gptq
from jitcore.compress.calibration import Calibration
from jitcore.compress.encodings import Plan, Rounded
from jitcore.compress.scheme import (
    Scheme,
    recover,
    relative_error,
    unfit_by_range,
    value_range,
)
from jitcore.compress.weights import NotAWeight, not_learned
from jitcore.formats import Array


@dataclass
class Rounder:
    """Keeps what it rounded if `memory` is a dict, for a search that builds many models."""

    calibration: Calibration | None = None
    memory: dict[tuple[object, Scheme], Rounded] | None = None

    def round(self, plan: Plan) -> Rounded:
        """Raises NotAWeight."""
        key = None if self.memory is None else _identity(plan), plan.scheme
        if self.memory is not None and key in self.memory:
            return self.memory[key]
        values = checked_values(plan)
        calibration = None if plan.in_subgraph else self.calibration
        moments = calibration.moments(plan.value.name) if calibration else None
        scheme, matrix = plan.scheme, plan.layout.matrix(values)
        if moments or scheme.half_scales or scheme.activations:
            rounded = _searched(np.ascontiguousarray(matrix.T, np.float32), scheme, moments)
        else:
            rounded = _plain(matrix, scheme, plan.by_columns)
        if not math.isfinite(rounded.error):
            raise NotAWeight(f"would overflow {values.dtype.name}")
        if self.memory is not None:
            self.memory[key] = rounded
        return rounded

    def recovered(self, plan: Plan) -> Array:
        """What the rounded weight stands for, in its own shape and type."""
        rounded, layout = self.round(plan), plan.layout
        matrix = gptq.decoded(rounded.codes.astype(np.int8), rounded.scales, plan.scheme).T
        moved = matrix.reshape([layout.view[axis] for axis in layout.perm])
        values = moved.transpose(np.argsort(layout.perm)).reshape(plan.tensor.shape.numpy())
        return np.ascontiguousarray(values, plan.tensor.dtype.numpy())


def _identity(plan: Plan) -> object:
    """The same in every copy of the model. Each subgraph may have a tensor of the same name."""
    if plan.in_subgraph:
        return plan.value.name, plan.layout, hashlib.sha256(plan.tensor.tobytes()).digest()
    return plan.value.name


def checked_values(plan: Plan) -> Array:
    """Raises NotAWeight for values that rounding would break."""
    values = plan.tensor.numpy()
    low, high = value_range(values)
    looked_up = plan.product is None and not plan.others
    if reason := unfit_by_range(low, high) or not_learned(values, low, high, looked_up=looked_up):
        raise NotAWeight(reason)
    return values


def _plain(matrix: Array, scheme: Scheme, by_columns: bool) -> Rounded:
    """In the order in which the codes will be stored, which saves transposing them."""
    stored = np.ascontiguousarray(matrix.T if by_columns else matrix)
    quantized = scheme.round(stored, *((1, 0) if by_columns else (0, 1)))
    codes, scales = quantized.codes(), quantized.scale
    if scales.ndim < 2:
        scales = np.broadcast_to(scales, (1, len(matrix)))
    elif not by_columns:
        scales = scales.T
    return Rounded(codes if by_columns else codes.T, scales, recover(stored, quantized)[1], False)


def _searched(weights: Array, scheme: Scheme, moments: list[gptq.Moments] | None) -> Rounded:
    # A single scale must serve every group of a convolution.
    whole = gptq.find_scales(weights, scheme, None) if scheme.granularity == "tensor" else None
    codes, scales = [], []
    groups: list[gptq.Moments | None] = [*moments] if moments else [None]
    for part, group in zip(np.split(weights, len(groups), axis=1), groups, strict=True):
        part = np.ascontiguousarray(part)
        if whole is None:
            scales.append(gptq.find_scales(part, scheme, group.importance if group else None))
        else:
            scales.append(whole[:, : part.shape[1]])
        codes.append(gptq.round_weights(part, scales[-1], scheme, group))
    all_codes, all_scales = np.concatenate(codes, axis=1), np.concatenate(scales, axis=1)
    error = relative_error(weights, gptq.decoded(all_codes, all_scales, scheme))
    return Rounded(all_codes, all_scales, error, calibrated=moments is not None)
