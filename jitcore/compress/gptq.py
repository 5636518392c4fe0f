"""Rounding with error compensation: the GPTQ method of Frantar et al. (2022).

A layer's squared error is E'HE, for the weights' error E and the inputs' second moments H. With
H = RR' and R upper triangular, each weight can be rounded to cancel what the weights before it
added to its own term of R'E. Matrices here are [inputs, channels].
"""

from dataclasses import dataclass

import numpy as np

from jitcore.compress.codes import Rounded, levels_of
from jitcore.compress.scheme import Scheme
from jitcore.cpu.rounding import round_rows, search_scales
from jitcore.formats import Array

_ROWS_AT_ONCE = 64
_RATIOS = {
    "int2": np.linspace(1.18, 0.46, 13, dtype=np.float32),
    "int4": np.linspace(1.16, 0.68, 13, dtype=np.float32),
    "int8": np.linspace(1.0, 0.6, 11, dtype=np.float32),
}
_HALF = np.finfo(np.float16)


@dataclass(frozen=True)
class Moments:
    """What is known of the inputs of a layer, or of one group of a convolution."""

    importance: Array
    """The mean square of each input."""
    order: Array
    """The inputs, most important first."""
    feedback: Array | None
    """R with each column divided by its diagonal element, in that order."""


def moments_from(products: Array, count: int) -> Moments | None:
    """From X'X over `count` rows, or from its diagonal. None if the inputs told nothing."""
    squares = (products if products.ndim == 1 else products.diagonal()).astype(np.float64)
    if not np.isfinite(products).all() or not squares.any():
        return None
    # An input that was silent on these samples need not be on others.
    floor = 0.05 * np.median(squares[squares > 0])
    importance = ((squares + floor) / squares.max()).astype(np.float32)
    order = np.argsort(-squares, kind="stable")
    if products.ndim == 1:
        return Moments(importance, order, None)
    # The fewer rows there are for each input, the more of the correlations are chance.
    damping = min(max(0.25 * len(squares) / count, 0.1), 0.5)
    backwards = order[::-1]
    damped = products[np.ix_(backwards, backwards)].astype(np.float64)
    damped[np.diag_indices(len(squares))] += damping * squares[backwards] + floor
    upper = np.linalg.cholesky(damped)[::-1, ::-1]
    return Moments(importance, order, (upper / upper.diagonal()).astype(np.float32))


def find_scales(weights: Array, scheme: Scheme, importance: Array | None) -> Array:
    """[blocks, channels]. A negative scale puts a block's extreme on the code that has no twin."""
    rows, (lowest, highest) = len(weights), scheme.limits
    block = min(scheme.block_size or rows, rows)
    starts = range(0, rows, block)
    high = np.stack([weights[start : start + block].max(axis=0) for start in starts])
    low = np.stack([weights[start : start + block].min(axis=0) for start in starts])
    peak = np.maximum(high, -low)
    if scheme.granularity == "tensor":
        return np.full(peak.shape, peak.max() / highest, np.float32)
    scales: Array = (
        peak / highest if scheme.format == "int8" else np.where(high > -low, high, low) / lowest
    )
    is_zero = np.abs(scales) < np.finfo(np.float32).tiny
    scales[is_zero] = np.abs(scales).max() or 1
    weighting = np.ones(rows, np.float32) if importance is None else importance
    search_scales(weights, scales, weighting, _RATIOS[scheme.format], block, scheme.limits)
    if scheme.half_scales and _fit_float16(scales):
        floor = np.copysign(_HALF.smallest_subnormal, scales)
        return np.where(np.abs(scales) < np.abs(floor), floor, scales).astype(np.float16)
    return scales


def _fit_float16(scales: Array) -> bool:
    sizes = np.abs(scales)
    imprecise = np.count_nonzero(sizes < 64 * _HALF.smallest_subnormal)
    return bool(sizes.max() <= _HALF.max and imprecise <= sizes.size / 10)


def round_weights(weights: Array, scales: Array, scheme: Scheme, moments: Moments | None) -> Array:
    """The int8 codes. Without correlations each weight goes to its nearest code."""
    rows = len(weights)
    block = min(scheme.block_size or rows, rows)
    feedback = None if moments is None else moments.feedback
    order = np.arange(rows) if moments is None or feedback is None else moments.order
    codes = np.empty(weights.shape, np.int8)
    errors = np.empty(weights.shape if feedback is not None else 0, np.float32)
    for start in range(0, rows, _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        taken = order[part]
        own, steps = weights[taken], scales[taken // block].astype(np.float32, copy=False)
        if feedback is None:
            codes[taken] = np.clip(np.rint(own / steps), *scheme.limits)
            continue
        np.add(own, feedback[:start, part].T @ errors[:start], out=errors[part])
        within = np.ascontiguousarray(feedback[part, part])
        codes[taken] = round_rows(own, errors[part], steps, within, scheme.limits)
    return codes


def round_to_levels(weights: Array, plain: Rounded, scheme: Scheme, moments: Moments) -> Array:
    """New codes for the scales of `plain`, in any format of up to 8 bits."""
    if (feedback := moments.feedback) is None:
        return plain.codes
    levels = levels_of(scheme.format)
    patterns = np.argsort(levels, kind="stable")
    patterns = patterns[np.isfinite(levels[patterns])].astype(np.uint8)
    levels = levels[patterns]
    midpoints = (levels[:-1] + levels[1:]) / 2
    steps, block = plain.steps(), scheme.block_size or len(weights)
    zeros = np.zeros(len(steps)) if plain.zero_points is None else plain.zero_points
    zeros = zeros.astype(np.float32)
    divisors = np.where(steps == 0, np.float32(np.inf), steps)
    codes, errors = np.empty(weights.shape, np.uint8), np.empty(weights.shape, np.float32)
    for start in range(0, len(weights), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        targets = weights[moments.order[part]] + feedback[:start, part].T @ errors[:start]
        for place, (row, target) in enumerate(
            zip(moments.order[part], targets, strict=True), start
        ):
            target += feedback[start:place, place] @ errors[start:place]
            at = row // block
            nearest = np.searchsorted(midpoints, target / divisors[at] + zeros[at])
            codes[row] = patterns[nearest]
            errors[place] = weights[row] - (levels[nearest] - zeros[at]) * steps[at]
    return codes.view(plain.codes.dtype)


def decoded(codes: Array, scales: Array, scheme: Scheme) -> Array:
    return Rounded(codes, scales, 0).decoded(scheme.format, scheme.block_size)
