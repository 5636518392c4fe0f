"""Compressing named tensors that have no graph."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from jitcore.compress.scheme import (
    KEPT_FLOAT,
    NO_SMALLER,
    Scheme,
    TensorReport,
    narrowed,
    recover,
    unfit_by_config,
    unfit_by_narrowing,
    unfit_by_range,
    value_range,
)
from jitcore.compress.weights import NotAWeight
from jitcore.config import WEIGHT_FORMATS, Config
from jitcore.formats import FLOAT_TYPES, Array
from jitcore.quant import QuantizedTensor

Stored = QuantizedTensor | Array


def compress_mapping(
    tensors: dict[str, Any], config: Config, progress: Callable[[int, int], None]
) -> Iterator[tuple[TensorReport, Stored | None]]:
    """Replace each fit tensor by its recovered floats, and yield its record and its codes.

    Axis 0 holds the output channels and axis 1 the inputs, as in PyTorch.
    """
    for done, (name, values) in enumerate(tensors.items()):
        progress(done, len(tensors))
        if isinstance(values, QuantizedTensor):
            reason = "already quantized"
            yield TensorReport.left_alone(name, values.format, values.nbytes, reason), None
            continue
        try:
            record, tensors[name], stored = _compress(name, values, config)
        except NotAWeight as unfit:
            yield TensorReport.left_alone(name, values.dtype.name, values.nbytes, str(unfit)), None
        else:
            yield record, stored


def _compress(name: str, values: Array, config: Config) -> tuple[TensorReport, Array, Stored]:
    """Return the record, the recovered floats and what is saved. Raises NotAWeight."""
    if (scheme := Scheme.for_tensor(name, config)) is None:
        raise NotAWeight(KEPT_FLOAT)
    if unfit := _unfit(name, values, config):
        raise NotAWeight(unfit)
    stored: Stored
    if scheme.granularity is None:
        stored, error = narrowed(values, scheme.format)
        if unfit := unfit_by_narrowing(values, scheme.format, error):
            raise NotAWeight(unfit)
        recovered = stored.astype(values.dtype)
    else:
        scheme = fitted_scheme(scheme, values.ndim)
        stored = scheme.round(values, 0, min(1, values.ndim - 1))
        recovered, error = recover(values, stored)
    if stored.nbytes >= values.nbytes and (config.min_elements or config.min_rank):
        raise NotAWeight(NO_SMALLER)
    if not math.isfinite(error):
        raise NotAWeight(f"would overflow {values.dtype.name}")
    return scheme.report(name, values.nbytes, stored.nbytes, error), recovered, stored


def _unfit(name: str, values: Array, config: Config) -> str | None:
    if values.dtype not in FLOAT_TYPES:
        return "not a float tensor"
    return unfit_by_config([name], values.shape, config) or unfit_by_range(*value_range(values))


def fitted_scheme(scheme: Scheme, rank: int) -> Scheme:
    """A vector is one channel, and a scalar has no axis for blocks."""
    if rank < {"tensor": 0, "block": 1, "channel": 2}[scheme.granularity or "tensor"]:
        if WEIGHT_FORMATS[scheme.format].only_blocks:
            raise NotAWeight(f"a scalar, and {scheme.format} needs an axis for its blocks")
        return dataclasses.replace(scheme, granularity="tensor", block_size=None)
    return scheme
