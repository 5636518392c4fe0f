"""The errors of outputs that score classes or tokens along their last axis: KL and top-1."""

import re
import sys
from collections.abc import Iterator, Mapping

import numpy as np

from jitcore.samples import is_float
from jitcore.verify.outputs import Output, finfo, padded, widened

_CHUNK = 1 << 16  # the temporaries stay in the cache

_SCORES = re.compile(r"logit|prob|softmax|score", re.IGNORECASE)
_STATE = re.compile(r"present|past|cache|hidden|state|attention|(^|[\W_])kv([\W_]|$)", re.I)
_CACHE_RANK = 4  # batch, heads, positions, head size

# In float32, logits count as at least this far below the highest, or exp() gives slow subnormals.
# That is harmless unless a logit moved by more than the limit; such rows are redone in float64.
_FLOOR, _MOVE_LIMIT = -70.0, 20.0
_NEEDS_EXPM1 = 2e-4  # exp() - 1 is far quicker, and off by about 1e-7


class _MeanOverPositions:
    """Positions at which the original holds NaN or positive infinity are left out."""

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def _include(self, values: np.ndarray) -> None:
        self._total += float(values.sum(dtype=np.float64))
        self._count += values.size

    @property
    def value(self) -> float | None:
        return min(self._total / self._count, sys.float_info.max) if self._count else None


class Divergence(_MeanOverPositions):
    """The KL divergence of one output's softmax from the original's."""

    def add(self, want: Output, got: Output) -> None:
        wanted = _table(want)
        probabilities = _sum_to_one(wanted)
        floor = float(finfo(wanted.dtype).smallest_subnormal)  # a zero has only underflowed
        for a, b, _ in _positions(wanted, _table(got)):
            if probabilities:
                a, b = np.log(np.maximum(a, floor)), np.log(np.maximum(b, floor))
            self._include(_divergence(a, b))


class ChangedAnswers(_MeanOverPositions):
    """The share of positions at which one output's label, or its highest score, is another."""

    def add(self, want: Output, got: Output) -> None:
        if want.is_float:
            for a, b, lacking in _positions(_table(want), _table(got)):
                self._include((a.argmax(axis=1) != b.argmax(axis=1)) | lacking)
        else:
            a, b = padded(want.values, got.values)
            self._include((a != b) | _lacking(want.values.shape, got.values.shape))


def names_scores(name: str) -> bool:
    """Whether an output's name says that it holds logits or probabilities."""
    return bool(_SCORES.search(name)) and not _STATE.search(name)


def scored_outputs(outputs: Mapping[str, Output]) -> list[str]:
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


def answer_outputs(outputs: Mapping[str, Output]) -> list[str]:
    """Pick the outputs that hold scores or labels."""
    return scored_outputs(outputs) + [name for name in outputs if not outputs[name].is_float]


def _table(output: Output) -> np.ndarray:
    """Return the values with classes on the last axis. A list of maps has a row for each map."""
    if output.kind != "sequence":
        return output.values
    items = output.source
    if items and all(isinstance(item, dict) and len(item) == len(items[0]) for item in items):
        return output.values.reshape(len(items), len(items[0]))
    return output.values.reshape(-1, 1)


def _positions(
    want: np.ndarray, got: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield both tables in chunks of rows, with a mark on the rows that only one of them has."""
    lacking = _lacking(want.shape[:-1], got.shape[:-1]).ravel()
    want, got = (each.reshape(-1, each.shape[-1]) for each in padded(want, got))
    for rows in _chunks(want):
        a, b, marks = widened(want[rows]), widened(got[rows]), lacking[rows]
        defined = np.isfinite(a.max(axis=1))
        yield (a, b, marks) if defined.all() else (a[defined], b[defined], marks[defined])


def _lacking(shape: tuple[int, ...], other: tuple[int, ...]) -> np.ndarray:
    """Mark the places that lie outside one of the two shapes."""
    lacking = np.ones(tuple(map(max, shape, other)), bool)
    lacking[tuple(map(slice, map(min, shape, other)))] = False
    return lacking


def _chunks(table: np.ndarray) -> Iterator[slice]:
    step = max(1, _CHUNK // table.shape[1])
    return (slice(start, start + step) for start in range(0, len(table), step))


def _sum_to_one(values: np.ndarray) -> bool:
    """Tell whether these are probabilities. Their logarithms can be treated as logits."""
    slack = max(1e-3, 8 * float(finfo(values.dtype).eps))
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
