"""Seeded values that suit each input's role."""

import enum
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitcore.verify.axes import Layout
from jitcore.verify.interface import Feed, is_float
from jitcore.verify.usage import Role, Usage

_WORDS = ["alpha", "The quick brown fox", "naïve", "42"]


class Style(enum.Enum):
    USUAL = enum.auto()
    POSITIVE = enum.auto()  # for logarithms and roots; nothing masked; integers 0 and 1
    SMALL = enum.auto()  # for models that overflow; masks inverted; integers 0
    ONES = enum.auto()  # for integers that are counts or sizes
    WIDE = enum.auto()  # reaches clipping bounds and wrap-arounds


@dataclass(frozen=True)
class Recipe:
    """How to fill one feed."""

    seed: int
    style: Style = Style.USUAL
    flags: int = 0  # bit i: the i-th bool switch is off
    optionals: bool = True


def make_feed(usages: list[Usage], layout: Layout, recipe: Recipe, words: list[str]) -> Feed:
    """Return values for the inputs that have no default."""
    feed: Feed = {}
    flags = recipe.flags
    for usage in usages:
        spec, shape = usage.spec, layout.shapes[usage.spec.name]
        if spec.dtype is None or (spec.optional and not recipe.optionals):
            continue
        rng = _generator(recipe.seed, spec.name)
        items = []
        for _ in range(2 + recipe.seed % 2 if spec.sequence else 1):
            if usage.role is Role.FLAG:
                values = np.full(shape, not flags & 1)
                flags >>= 1
            elif spec.dtype.kind == "O":
                values = _strings(shape, recipe.style, words, rng)
            else:
                values = _numbers(usage, spec.dtype, layout, recipe, rng)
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
    usage: Usage, dtype: np.dtype[Any], layout: Layout, recipe: Recipe, rng: np.random.Generator
) -> Any:
    shape, style = layout.shapes[usage.spec.name], recipe.style
    match usage.role:
        case Role.MASK:
            return _mask(shape, style)
        case Role.POSITION:
            positions = layout.past + np.arange(shape[-1]) if shape else np.array(layout.past)
            if style is Style.SMALL:
                positions = positions * 0
            return np.broadcast_to(positions % (usage.table_rows or 1 << 62), shape)
        case Role.LENGTH if style is not Style.ONES:
            return _lengths(usage.spec.name.lower(), shape, layout, style)
        case Role.INDEX if style in (Style.USUAL, Style.WIDE):
            return rng.integers(0, min(usage.table_rows or 1, np.iinfo(dtype).max), shape)
        case Role.FACTOR:
            return rng.uniform(0.7, 1.3, shape)
        case Role.VOICE if style in (Style.USUAL, Style.WIDE):
            # Of unit length, as embeddings are. A longer one draws every sound out to its limit.
            return rng.standard_normal(shape) / np.sqrt(shape[-1])
        case Role.SAMPLE_RATE:
            return np.full(shape, 16000)
    if is_float(dtype) or dtype.kind == "c":
        return _floats(shape, style, rng)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    return _integers(usage, dtype, shape, recipe, rng)


def _floats(shape: tuple[int, ...], style: Style, rng: np.random.Generator) -> Any:
    if style in (Style.POSITIVE, Style.ONES):
        return rng.uniform(0.1, 0.9, shape) + (style is Style.ONES)
    return rng.standard_normal(shape) * {Style.USUAL: 1, Style.SMALL: 0.01, Style.WIDE: 8}[style]


def _integers(
    usage: Usage,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    recipe: Recipe,
    rng: np.random.Generator,
) -> Any:
    style = recipe.style
    if style in (Style.SMALL, Style.ONES):
        return np.full(shape, int(style is Style.ONES))
    if style is Style.POSITIVE:
        return rng.integers(0, 2, shape)
    if usage.decides_sizes:
        return np.full(shape, 2 + recipe.seed % 3)
    # No zeros from here on: an integer may be a divisor.
    if dtype.name == "uint8":
        return rng.integers(1, 256, shape)
    if dtype.name == "int8" or (style is Style.WIDE and dtype.kind == "i"):
        return rng.integers(1, min(1000, np.iinfo(dtype).max), shape) * rng.choice([-1, 1], shape)
    return rng.integers(1, 8, shape)


def _mask(shape: tuple[int, ...], style: Style) -> np.ndarray:
    """Pad on the right, as tokenizers do: the first row is full, and no row is empty."""
    if not shape or style in (Style.POSITIVE, Style.ONES):
        return np.ones(shape, bool)
    lengths = _row_lengths(shape[0] if len(shape) > 1 else 1, shape[-1])
    if len(lengths) == 1 and style is Style.WIDE:  # or a batch fixed at 1 would never be padded
        lengths = np.maximum(lengths * 3 // 4, 1)
    keep = np.arange(shape[-1]) < lengths.reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(~keep if style is Style.SMALL else keep, shape)


def _lengths(name: str, shape: tuple[int, ...], layout: Layout, style: Style) -> np.ndarray:
    if "past" in name:
        return np.full(shape, layout.past)
    if "total" in name or name == "seqlens_k":  # GroupQueryAttention's is the last position
        return np.full(shape, layout.past + layout.length - (name == "seqlens_k"))
    if not shape or style is Style.POSITIVE:
        return np.full(shape, layout.length)
    return _row_lengths(int(np.prod(shape)), layout.length).reshape(shape)


def _row_lengths(rows: int, full: int) -> np.ndarray:
    return np.maximum(full - np.arange(rows) % 3 * max(full // 4, 1), 1)


def _strings(
    shape: tuple[int, ...], style: Style, words: list[str], rng: np.random.Generator
) -> Any:
    if style in (Style.SMALL, Style.ONES):
        words = ["1", "2", "3"]  # for a Cast to numbers
    elif not words:
        words = _WORDS
    elif style is Style.WIDE:
        words = [*words[:8], *_WORDS]
    return np.array(words, object)[rng.integers(0, len(words), shape)]
