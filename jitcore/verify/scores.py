"""The errors of outputs that score classes or tokens along their last axis: KL and top-1."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from jitcore.verify.interface import is_float
from jitcore.verify.outputs import Flat, padded, widened

_finfo: Callable[..., Any] = ml_dtypes.finfo

_CHUNK = 1 << 16  # the temporaries stay in the cache

_SCORES = re.compile(r"logit|prob|softmax|score", re.IGNORECASE)
_STATE = re.compile(r"present|past|cache|hidden|state|attention|(^|[\W_])kv([\W_]|$)", re.I)
_CACHE_RANK = 4  # batch, heads, positions, head size

# The quick form floors shifted logits, which keeps exp() clear of slow subnormals. That is
# harmless as long as no logit moved by more than the limit.
_FLOOR, _MOVE_LIMIT = -70.0, 20.0
_NEEDS_EXPM1 = 2e-4  # exp() - 1 is far quicker, and off by about 1e-7


@dataclass
class _Mean:
    total: float = 0.0
    count: int = 0

    def add(self, values: np.ndarray) -> None:
        self.total += float(values.sum(dtype=np.float64))
        self.count += values.size


class Scores:
    """Means over the positions of all batches, and then the worst over outputs.

    Positions at which the original holds NaN or positive infinity are left out.
    """

    def __init__(self, *, kl: bool, top1: bool) -> None:
        self._wants_kl, self._wants_top1 = kl, top1
        self._kl: dict[str, _Mean] = defaultdict(_Mean)
        self._top1: dict[str, _Mean] = defaultdict(_Mean)

    def add(self, wanted: Mapping[str, Flat], got: Mapping[str, Flat]) -> None:
        """Take in one batch. Its outputs may differ in shape, but not in kind."""
        if not (self._wants_kl or self._wants_top1):
            return
        for name in scored_outputs(wanted):
            self._add_scores(name, _table(wanted[name]), _table(got[name], wanted[name]))
        for name, want in wanted.items():
            if self._wants_top1 and not want.is_float:
                a, b = padded(want, got[name])
                changed = (a.values != b.values) | _lacking(want.values, got[name].values)
                self._top1[name].add(changed)

    @property
    def kl(self) -> float | None:
        return _worst(self._kl)

    @property
    def top1(self) -> float | None:
        return _worst(self._top1)

    def _add_scores(self, name: str, want: np.ndarray, got: np.ndarray) -> None:
        floor = _finfo(want.dtype).smallest_subnormal if _sum_to_one(want) else None
        lacking = _lacking(want, got, axes=want.ndim - 1).ravel()
        if want.shape != got.shape:
            want, got = (each.values for each in padded(Flat("", "", want), Flat("", "", got)))
        want, got = (each.reshape(-1, each.shape[-1]) for each in (want, got))
        for rows in _chunks(want):
            a, b, absent = widened(want[rows]), widened(got[rows]), lacking[rows]
            if not (defined := np.isfinite(a.max(axis=1))).all():
                a, b, absent = a[defined], b[defined], absent[defined]
            if self._wants_top1:
                self._top1[name].add((a.argmax(axis=1) != b.argmax(axis=1)) | absent)
            if self._wants_kl:
                if floor is not None:  # a probability of zero only says that it underflowed
                    a, b = (np.log(np.maximum(each, float(floor))) for each in (a, b))
                self._kl[name].add(_divergence(a, b))


def names_scores(name: str) -> bool:
    """Whether an output's name says that it holds logits or probabilities."""
    return bool(_SCORES.search(name)) and not _STATE.search(name)


def scored_outputs(outputs: Mapping[str, Flat]) -> list[str]:
    """Pick the float outputs that are named as scores, or else those that are no cache or state."""
    ranks = {
        name: table.ndim
        for name, output in outputs.items()
        if is_float(output.values.dtype) and (table := _table(output)).shape[-1] > 1
    }
    plain = [name for name in ranks if not _STATE.search(name)]
    return (
        [name for name in plain if names_scores(name)]
        or [name for name in plain if ranks[name] < _CACHE_RANK]
        or plain
        or [name for name in ranks if ranks[name] < _CACHE_RANK]
    )


def _table(output: Flat, like: Flat | None = None) -> np.ndarray:
    """Return the values with classes on the last axis. A list of maps has a row for each map."""
    if (like or output).kind != "sequence":
        return output.values
    items = output.source
    if items and all(isinstance(item, dict) and len(item) == len(items[0]) for item in items):
        return output.values.reshape(len(items), len(items[0]))
    return output.values.reshape(-1, 1)


def _lacking(want: np.ndarray, got: np.ndarray, axes: int | None = None) -> np.ndarray:
    """Mark the places, over the first `axes` axes, that only one of the two has."""
    shapes = want.shape[:axes], got.shape[:axes]
    lacking = np.ones(tuple(map(max, *shapes)), bool)
    lacking[tuple(map(slice, map(min, *shapes)))] = False
    return lacking


def _chunks(table: np.ndarray) -> Iterator[slice]:
    step = max(1, _CHUNK // table.shape[1])
    return (slice(start, start + step) for start in range(0, len(table), step))


def _sum_to_one(values: np.ndarray) -> bool:
    """Tell probabilities from logits. Log-probabilities need no telling: softmax restores them."""
    slack = max(1e-3, 8 * float(_finfo(values.dtype).eps))
    table, found = values.reshape(-1, values.shape[-1]), False
    for rows in _chunks(table):
        chunk = widened(table[rows])
        if (chunk < 0).any():
            return False
        sums = chunk.sum(axis=1, dtype=np.float64)
        sums = sums[sums > 0]  # masked positions hold zeros or NaN
        if (np.abs(sums - 1) > slack).any():
            return False
        found = found or bool(sums.size)
    return found


def _divergence(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return KL(softmax(a) || softmax(b)) for each row.

    With p = softmax(a) and d = b - a less its mean under p, that is log(1 + E[exp(d) - 1 - d]).
    No term is negative, so float32 resolves what the difference of two logarithms would lose.
    """
    with np.errstate(all="ignore"):
        p = a - a.max(axis=1, keepdims=True)
        np.exp(np.maximum(p, _FLOOR, out=p), out=p)
        mass = p.sum(axis=1)
        d = b - a
        d -= (np.einsum("ij,ij->i", p, d) / mass)[:, np.newaxis]
        excess = np.exp(d)
        excess -= 1
        excess -= d
        mean = np.einsum("ij,ij->i", p, excess) / mass
        if (mean < _NEEDS_EXPM1).any():
            mean = np.einsum("ij,ij->i", p, np.expm1(d) - d) / mass
        result: np.ndarray = np.log1p(mean, dtype=np.float64)
        if (far := ~(np.abs(d, out=d).max(axis=1) < _MOVE_LIMIT)).any():
            log_p, log_q = _log_softmax(a[far]), _log_softmax(b[far])
            terms = np.where(np.exp(log_p) > 0, np.exp(log_p) * (log_p - log_q), 0)
            result[far] = np.nan_to_num(terms.sum(axis=1), nan=np.inf, posinf=np.inf)
    return result.clip(min=0)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted: np.ndarray = logits.astype(np.float64)
    shifted -= shifted.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def _worst(means: Mapping[str, _Mean]) -> float | None:
    figures = (mean.total / mean.count for mean in means.values() if mean.count)
    return max((min(figure, sys.float_info.max) for figure in figures), default=None)
