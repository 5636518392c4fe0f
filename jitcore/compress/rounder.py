"""Turning one planned weight into codes and scales, with calibration where there is some."""

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np

from jitcore.compress import gptq
from jitcore.compress.calibration import Calibration
from jitcore.compress.codes import Rounded
from jitcore.compress.encodings import Plan
from jitcore.compress.scheme import (
    Scheme,
    narrowed,
    relative_error,
    rounding_error,
    unfit_by_narrowing,
    unfit_by_range,
    value_range,
)
from jitcore.compress.weights import NotAWeight, not_learned
from jitcore.config.weights import SEARCHED_FORMATS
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
        scheme, matrix = plan.scheme, plan.layout.matrix(values)
        calibration = None if plan.in_subgraph or scheme.bits > 8 else self.calibration
        moments = calibration.moments(plan.value.name) if calibration else None
        # Only a negative scale lets int2 use all of its four codes.
        is_special = scheme.half_scales or scheme.activations or scheme.format == "int2"
        if scheme.format in SEARCHED_FORMATS and (moments or is_special):
            rounded = _searched(matrix, scheme, moments)
        else:
            rounded = _plain(matrix, scheme, plan.by_columns)
            rounded = _compensated(matrix, rounded, scheme, moments) if moments else rounded
        if scheme.granularity is None and (
            reason := unfit_by_narrowing(values, scheme.format, rounded.error)
        ):
            raise NotAWeight(reason)
        if not math.isfinite(rounded.error):
            raise NotAWeight(f"would overflow {values.dtype.name}")
        if self.memory is not None:
            self.memory[key] = rounded
        return rounded

    def recovered(self, plan: Plan) -> Array:
        """What the rounded weight stands for, in its own shape and type."""
        rounded, layout = self.round(plan), plan.layout
        matrix = rounded.decoded(plan.scheme.format, plan.scheme.block_size).T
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
    """In the order in which the floats lie, or else in that in which the codes will be stored."""
    if matrix.flags.c_contiguous != matrix.flags.f_contiguous:
        by_columns = matrix.flags.f_contiguous
    stored = np.ascontiguousarray(matrix.T if by_columns else matrix)
    if scheme.granularity is None:
        narrow, error = narrowed(stored, scheme.format)
        return Rounded(narrow if by_columns else narrow.T, None, error)
    quantized = scheme.round(stored, *((1, 0) if by_columns else (0, 1)))

    def by_blocks(parameters: Array) -> Array:
        if parameters.ndim < 2:
            return np.broadcast_to(parameters, (1, len(matrix)))
        return parameters if by_columns else parameters.T

    codes, zero_points = quantized.codes(), quantized.zero_point
    return Rounded(
        codes if by_columns else codes.T,
        by_blocks(quantized.scale),
        rounding_error(stored, quantized),
        zero_points=None if zero_points is None else by_blocks(zero_points),
        tensor_scale=quantized.tensor_scale,
    )


def _compensated(
    matrix: Array, plain: Rounded, scheme: Scheme, moments: list[gptq.Moments]
) -> Rounded:
    """Keep the scales of plain rounding, and choose the codes again."""
    assert plain.scales is not None
    codes, width = [], len(matrix) // len(moments)
    for index, group in enumerate(moments):
        own = slice(index * width, (index + 1) * width)
        zero_points = None if plain.zero_points is None else plain.zero_points[:, own]
        part = replace(
            plain, codes=plain.codes[:, own], scales=plain.scales[:, own], zero_points=zero_points
        )
        weights = np.ascontiguousarray(matrix[own].T, np.float32)
        codes.append(gptq.round_to_levels(weights, part, scheme, group))
    rounded = replace(plain, codes=np.concatenate(codes, axis=1), calibrated=True)
    return _measured(matrix, rounded, scheme)


def _measured(matrix: Array, rounded: Rounded, scheme: Scheme) -> Rounded:
    """With its error in the weight's own type, where a value may overflow."""
    with np.errstate(over="ignore"):
        values = rounded.decoded(scheme.format, scheme.block_size).astype(matrix.dtype, copy=False)
    return replace(rounded, error=relative_error(matrix.T, values))


def weighted_error(matrix: Array, scheme: Scheme, importance: Array | None) -> float:
    """The squared error of rounding to the nearest code, estimated from some of the channels."""
    sample = matrix[:: math.ceil(matrix.size / 2**18)].astype(np.float32)
    weights = np.ascontiguousarray(sample.T)
    if scheme.format in SEARCHED_FORMATS:
        scales = gptq.find_scales(weights, scheme, importance)
        values = gptq.decoded(gptq.round_weights(weights, scales, scheme, None), scales, scheme)
    else:
        values = _plain(sample, scheme, by_columns=True).decoded(scheme.format, scheme.block_size)
    by_input = np.square(values - weights, dtype=np.float64).sum(axis=1)
    return float(by_input.sum() if importance is None else by_input @ importance)


def _searched(matrix: Array, scheme: Scheme, moments: list[gptq.Moments] | None) -> Rounded:
    weights = np.ascontiguousarray(matrix.T, np.float32)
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
    return _measured(matrix, Rounded(all_codes, all_scales, 0, moments is not None), scheme)
