"""Seeded values that suit each input's role."""

import enum
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitcore.samples.axes import FeedShapes
from jitcore.samples.inputs import Feed, is_float
from jitcore.samples.roles import InputRole, InputTraits

_WORDS = ["alpha", "The quick brown fox", "naïve", "42"]


class Spread(enum.Enum):
    """The range that values are drawn from. A model that refuses one may take another."""

    USUAL = enum.auto()
    POSITIVE = enum.auto()  # for logarithms and roots; nothing masked; integers 0 and 1
    SMALL = enum.auto()  # for models that overflow; masks inverted; integers 0
    ONES = enum.auto()  # for integers that are counts or sizes
    WIDE = enum.auto()  # reaches clipping bounds and wrap-arounds


@dataclass(frozen=True)
class Filling:
    """How to fill one feed."""

    seed: int
    spread: Spread = Spread.USUAL
    flags: int = 0  # bit i: the i-th bool switch is off
    optionals: bool = True  # whether optional inputs are fed


def make_feed(
    inputs: list[InputTraits], shapes: FeedShapes, filling: Filling, words: list[str]
) -> Feed:
    """Return values for the inputs that have no default."""
    feed: Feed = {}
    flags = filling.flags
    for traits in inputs:
        spec, shape = traits.spec, shapes.by_input[traits.spec.name]
        if spec.dtype is None or (spec.optional and not filling.optionals):
            continue
        rng = _generator(filling.seed, spec.name)
        items = []
        for _ in range(2 + filling.seed % 2 if spec.sequence else 1):
            if traits.role is InputRole.FLAG:
                values = np.full(shape, not flags & 1)
                flags >>= 1
            elif spec.dtype.kind == "O":
                values = _strings(shape, filling.spread, words, rng)
            else:
                values = _numbers(traits, spec.dtype, shapes, filling, rng)
            items.append(np.asarray(values).astype(spec.dtype, order="C"))
        feed[spec.name] = items if spec.sequence else items[0]
    return feed


def other_than_default(name: str, default: np.ndarray) -> np.ndarray:
    """Return a value near the default. Signs stay, since a variance must not turn negative."""
    if default.dtype.kind == "b":
        return np.asarray(~default)
    if not is_float(default.dtype):
        return default
    factors = _generator(0, name).uniform(1.1, 1.3, default.shape)
    with np.errstate(over="ignore"):
        return np.where(default == 0, factors - 1, default * factors).astype(default.dtype)


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def _numbers(
    traits: InputTraits,
    dtype: np.dtype[Any],
    shapes: FeedShapes,
    filling: Filling,
    rng: np.random.Generator,
) -> Any:
    shape, spread = shapes.by_input[traits.spec.name], filling.spread
    match traits.role:
        case InputRole.MASK:
            return _mask(shape, spread)
        case InputRole.POSITION:
            positions = shapes.past + np.arange(shape[-1]) if shape else np.array(shapes.past)
            if spread is Spread.SMALL:
                positions = positions * 0
            return np.broadcast_to(positions % (traits.table_rows or 1 << 62), shape)
        case InputRole.LENGTH if spread is not Spread.ONES:
            return _lengths(traits.spec.name.lower(), shape, shapes, spread)
        case InputRole.INDEX if spread in (Spread.USUAL, Spread.WIDE):
            return rng.integers(0, min(traits.table_rows or 1, np.iinfo(dtype).max), shape)
        case InputRole.FACTOR:
            return rng.uniform(0.7, 1.3, shape)
        case InputRole.SPEAKER if spread in (Spread.USUAL, Spread.WIDE):
            # Of unit length, as embeddings are. A longer vector makes the audio very long.
            return rng.standard_normal(shape) / np.sqrt(shape[-1])
        case InputRole.SAMPLE_RATE:
            return np.full(shape, 16000)
    if is_float(dtype) or dtype.kind == "c":
        return _floats(shape, spread, rng)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return _integers(traits, dtype, shape, filling, rng)


def _floats(shape: tuple[int, ...], spread: Spread, rng: np.random.Generator) -> Any:
    if spread in (Spread.POSITIVE, Spread.ONES):
        return rng.uniform(0.1, 0.9, shape) + (spread is Spread.ONES)
    return (
        rng.standard_normal(shape) * {Spread.USUAL: 1, Spread.SMALL: 0.01, Spread.WIDE: 8}[spread]
    )


def _integers(
    traits: InputTraits,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    filling: Filling,
    rng: np.random.Generator,
) -> Any:
    spread = filling.spread
    if spread in (Spread.SMALL, Spread.ONES):
        return np.full(shape, int(spread is Spread.ONES))
    if spread is Spread.POSITIVE:
        return rng.integers(0, 2, shape)
    if traits.decides_sizes:
        return np.full(shape, 2 + filling.seed % 3)
    # No zeros from here on: an integer may be a divisor.
    if dtype.name == "uint8":
        return rng.integers(1, 256, shape)
    if dtype.name == "int8" or (spread is Spread.WIDE and dtype.kind == "i"):
        return rng.integers(1, min(1000, np.iinfo(dtype).max), shape) * rng.choice([-1, 1], shape)
    return rng.integers(1, 8, shape)


def _mask(shape: tuple[int, ...], spread: Spread) -> np.ndarray:
    """Pad on the right, as tokenizers do: the first row is full, and no row is empty."""
    if not shape or spread in (Spread.POSITIVE, Spread.ONES):
        return np.ones(shape, bool)
    lengths = _row_lengths(shape[0] if len(shape) > 1 else 1, shape[-1])
    if len(lengths) == 1 and spread is Spread.WIDE:  # or a batch fixed at 1 would never be padded
        lengths = np.maximum(lengths * 3 // 4, 1)
    keep = np.arange(shape[-1]) < lengths.reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(~keep if spread is Spread.SMALL else keep, shape)


def _lengths(name: str, shape: tuple[int, ...], shapes: FeedShapes, spread: Spread) -> np.ndarray:
    if "past" in name:
        return np.full(shape, shapes.past)
    if "total" in name or name == "seqlens_k":  # GroupQueryAttention's is the last position
        return np.full(shape, shapes.past + shapes.length - (name == "seqlens_k"))
    if not shape or spread is Spread.POSITIVE:
        return np.full(shape, shapes.length)
    return _row_lengths(int(np.prod(shape)), shapes.length).reshape(shape)


def _row_lengths(rows: int, full: int) -> np.ndarray:
    return np.maximum(full - np.arange(rows) % 3 * max(full // 4, 1), 1)


def _strings(
    shape: tuple[int, ...], spread: Spread, words: list[str], rng: np.random.Generator
) -> Any:
    if spread in (Spread.SMALL, Spread.ONES):
        words = ["1", "2", "3"]  # for a Cast to numbers
    elif not words:
        words = _WORDS
    elif spread is Spread.WIDE:
        words = [*words[:8], *_WORDS]
    return np.array(words, object)[rng.integers(0, len(words), shape)]
