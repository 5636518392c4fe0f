"""The coefficients of a normalization, and the cheapest formula that gets its bits from them."""

import math
from functools import lru_cache

import numpy as np

from jitcore.cpu import address_of
from jitcore.cpu.images.arithmetic import mismatches
from jitcore.cpu.images.records import COEFFICIENTS, ByteRun
from jitcore.cpu.simd import LANES
from jitcore.formats import Array
from jitcore.support.pixels import Normalization


class CoefficientTable:
    """A column for each channel, repeated so that a vector can start at any of them."""

    def __init__(self, normalization: Normalization, dtype: str) -> None:
        channels = len(normalization.mean)
        self.period = math.lcm(channels, LANES) if channels < LANES else channels
        self.pitch = (self.period + 2 * LANES - 1) & -LANES
        size = len(COEFFICIENTS) * self.pitch
        spare = np.empty(size + LANES, np.float32)
        self.coefficients = spare[-address_of(spare) % 64 // 4 :][:size]  # on a cache line
        columns = np.arange(self.pitch) % channels
        self.coefficients[:] = _coefficients(normalization)[:, columns].ravel()

        if dtype != "float32":
            formulas = ["line", "normalize"]  # rounding to a half mostly hides a line's errors
        elif (normalization.mean, normalization.std) == ((0,), (1,)):
            formulas = ["scale"]
        else:
            formulas = ["normalize"]
        exact = (name for name in formulas if self._is_exact(dtype, name, channels))
        self.formula = next(exact, "divide")

    def _is_exact(self, dtype: str, formula: str, channels: int) -> bool:
        run = ByteRun(table=self.coefficients, pitch=self.pitch)
        return mismatches(dtype, formula)(0, channels, run) == 0


table_of = lru_cache(maxsize=64)(CoefficientTable)


def _coefficients(normalization: Normalization) -> Array:
    mean, std = np.array(normalization.mean), np.array(normalization.std)
    divisor = np.full(len(mean), normalization.divisor)
    with np.errstate(all="ignore"):  # what overflows here is found to mismatch
        rows = {"mean": mean, "slope": 1 / (divisor * std), "intercept": -mean / std}
        for name, values in (("divisor", divisor), ("std", std)):
            high = (1 / values).astype(np.float32)
            rows |= {name: values, f"{name}_high": high, f"{name}_low": 1 / values - high}
        return np.array([rows[name] for name in COEFFICIENTS], np.float32)
