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
    recover,
    unfit_by_config,
    unfit_by_range,
    value_range,
)
from jitcore.config import Config
from jitcore.formats import FLOAT_TYPES, Array
from jitcore.quant import QuantizedTensor


def compress_mapping(
    tensors: dict[str, Any], config: Config, progress: Callable[[int, int], None]
) -> Iterator[tuple[TensorReport, QuantizedTensor | None]]:
    """Replace each fit tensor by its recovered floats, and yield its record and its codes.

    Axis 0 holds the output channels and axis 1 the inputs, as in PyTorch.
    """
    takes_all = config.min_elements == config.min_rank == 0
    for done, (name, values) in enumerate(tensors.items()):
        progress(done, len(tensors))
        if isinstance(values, QuantizedTensor):
            reason = "already quantized"
            yield TensorReport.left_alone(name, values.format, values.nbytes, reason), None
            continue
        wanted = Scheme.for_tensor(name, config)
        if (unfit := _unfit(name, values, config) if wanted else KEPT_FLOAT) is None and wanted:
            scheme = _fitted(wanted, values.ndim)
            rounded = scheme.round(values, 0, min(1, values.ndim - 1))
            recovered, error = recover(values, rounded)
            if rounded.nbytes >= values.nbytes and not takes_all:
                unfit = NO_SMALLER
            elif math.isfinite(error):
                tensors[name] = recovered
                yield scheme.report(name, values.nbytes, rounded.nbytes, error), rounded
                continue
        reason = unfit or f"would overflow {values.dtype.name}"
        yield TensorReport.left_alone(name, values.dtype.name, values.nbytes, reason), None


def _unfit(name: str, values: Array, config: Config) -> str | None:
    if values.dtype not in FLOAT_TYPES:
        return "not a float tensor"
    return unfit_by_config([name], values.shape, config) or unfit_by_range(*value_range(values))


def _fitted(scheme: Scheme, rank: int) -> Scheme:
    """A vector is one channel, and a scalar has no axis for blocks."""
    if rank < {"tensor": 0, "block": 1, "channel": 2}[scheme.granularity]:
        return dataclasses.replace(scheme, granularity="tensor", block_size=None)
    return scheme
