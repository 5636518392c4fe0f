"""The coefficients of a normalization, laid out for vectors."""

import math

import numpy as np

from jitcore.cpu import Elements, Record, address_of
from jitcore.cpu.simd import LANES
from jitcore.formats import Array
from jitcore.support.pixels import Normalization

# The rows of the table of coefficients. A reciprocal is the sum of a high and a low float32.
COEFFICIENTS = (
    *("divisor", "divisor_high", "divisor_low", "std", "std_high", "std_low"),
    *("mean", "slope", "intercept"),
)


class CoefficientTable(Record):
    """A column for each channel, repeated so that a vector can start at any of them."""

    floats: Elements[np.float32]
    pitch: int  # the length of a row
    period: int  # after which its columns repeat

    def __init__(self, normalization: Normalization) -> None:
        channels = len(normalization.mean)
        period = math.lcm(channels, LANES) if channels < LANES else channels
        pitch = (period + 2 * LANES - 1) & -LANES
        rows = _coefficients(normalization)[:, np.arange(pitch) % channels]
        spare = np.empty(rows.size + LANES, np.float32)
        floats = spare[-address_of(spare) % 64 // 4 :][: rows.size]  # on a cache line
        floats[:] = rows.ravel()
        super().__init__(floats=floats, pitch=pitch, period=period)


def _coefficients(normalization: Normalization) -> Array:
    mean, std = np.array(normalization.mean), np.array(normalization.std)
    divisor = np.full(len(mean), normalization.divisor)
    with np.errstate(all="ignore"):  # what overflows here is found to mismatch
        rows = {"mean": mean, "slope": 1 / (divisor * std), "intercept": -mean / std}
        for name, values in (("divisor", divisor), ("std", std)):
            high = (1 / values).astype(np.float32)
            rows |= {name: values, f"{name}_high": high, f"{name}_low": 1 / values - high}
        return np.array([rows[name] for name in COEFFICIENTS], np.float32)
