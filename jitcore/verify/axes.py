"""Choosing sizes for a model's dynamic axes."""

import ast
import enum
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from jitcore.verify.batches import names_batch, names_time
from jitcore.verify.interface import Dim, is_float
from jitcore.verify.usage import Role, Usage

_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class Kind(enum.Enum):
    BATCH = enum.auto()
    LENGTH = enum.auto()
    CHANNELS = enum.auto()
    HEIGHT = enum.auto()
    WIDTH = enum.auto()
    PAST = enum.auto()
    TOTAL = enum.auto()  # the cache's length plus the new tokens'


@dataclass(frozen=True)
class Plan:
    """A size for each kind of axis."""

    batch: int
    length: int
    image: tuple[int, int]  # multiples of 32, which survive five halvings
    past: int
    channels: int = 3
    distinct: bool = True  # axes of one kind but different names differ in size
    mask_spans_cache: bool = False  # whatever the name of its axis says
    rank: int = 2  # of inputs that declare none

    def fallbacks(self, cached: bool) -> Iterator["Plan"]:
        """Yield this plan, then others for models that refuse it, the likeliest first."""
        yield self
        side, step = self.image[0], self.batch
        same = replace(self, distinct=False)
        for base in (self, same):
            yield base
            if cached:
                yield replace(base, mask_spans_cache=True)
                yield replace(base, length=1)
                yield replace(base, past=0)
        for batch in (self.batch, 1):
            base = replace(same, batch=batch)
            yield base
            for size in (side, 224, 256, 384, 512, 640, 518, 299, 32, 28):
                yield replace(base, image=(size, size))
            yield replace(base, channels=1)
            if batch > 1:
                yield replace(base, length=batch, past=batch, image=(batch, batch), channels=batch)
            for length in (4, 16 * step, 64 * step, 77, 512, 1500, 3000, 8000 * step, 3, 2):
                yield replace(base, length=length)
            for rank in (1, 3, 4, 0):
                yield replace(base, rank=rank)
        # Last, because an axis of length 1 broadcasts, and so passes without being exercised.
        yield from (replace(same, batch=batch, length=1) for batch in (self.batch, 1))
        yield replace(same, batch=1, length=1, past=0)


@dataclass(frozen=True)
class Layout:
    """The shapes of one feed, and the sizes that its values have to respect."""

    shapes: dict[str, tuple[int, ...]]
    past: int
    length: int


class Axes:
    """A model's dynamic axes by name. An axis without a name is called after its place."""

    def __init__(self, usages: list[Usage], rank: int) -> None:
        self._usages = usages
        self._dims = {usage.spec.name: _dims(usage, rank) for usage in usages}
        self.kinds: dict[str, Kind] = {}
        self.demanded: dict[str, int] = {}
        self.cached = any(usage.role is Role.CACHE for usage in usages)
        # A mask only follows other inputs, so they say what its axes are.
        for usage in sorted(usages, key=lambda usage: usage.role is Role.MASK):
            dims = self._dims[usage.spec.name]
            for axis, dim in enumerate(dims):
                if isinstance(dim, int):
                    continue
                self.kinds.setdefault(dim, self._kind(usage, dims, axis))
                if size := usage.axis_sizes.get(axis) or usage.axis_sizes.get(axis - len(dims)):
                    self.demanded[dim] = size

    def sizes(self, plan: Plan) -> dict[str, int]:
        """Return the size of every axis that does not follow from others."""
        first_and_step = {
            Kind.BATCH: (plan.batch, 2),
            Kind.LENGTH: (plan.length, 2),
            Kind.CHANNELS: (plan.channels, 0),
            Kind.HEIGHT: (plan.image[0], 64),
            Kind.WIDTH: (plan.image[1], 64),
            Kind.PAST: (plan.past, 0),
        }
        seen = dict.fromkeys(Kind, 0)
        sizes: dict[str, int] = {}
        ones = dict.fromkeys(self.kinds, 1)
        for name, kind in self.kinds.items():
            if kind is Kind.TOTAL or _evaluate(name, ones) is not None:
                continue
            first, step = first_and_step[kind]
            sizes[name] = self.demanded.get(name, first + plan.distinct * step * (seen[kind] % 8))
            seen[kind] += 1
        return sizes

    def layout(self, sizes: Mapping[str, int], plan: Plan) -> Layout:
        """Return every input's shape, given the sizes of the free axes."""

        def size(dim: int | str) -> int:
            if isinstance(dim, int):
                return dim
            return sizes[dim] if dim in sizes else max(_evaluate(dim, sizes) or 0, 0)

        past, length = size(self._past_dim()), size(self._length_dim())
        shapes = {}
        for usage in self._usages:
            dims = self._dims[usage.spec.name]
            shape = [
                past + length if self.kinds.get(str(dim)) is Kind.TOTAL else size(dim)
                for dim in dims
            ]
            stretch = plan.mask_spans_cache and usage.role is Role.MASK
            if stretch and dims and isinstance(dims[-1], str):
                shape[-1] = past + length
            shapes[usage.spec.name] = tuple(shape)
        return Layout(shapes, past, length)

    def of_input(self, name: str) -> list[str]:
        return [dim for dim in self._dims[name] if isinstance(dim, str)]

    def _past_dim(self) -> int | str:
        return next((name for name, kind in self.kinds.items() if kind is Kind.PAST), 0)

    def _length_dim(self) -> int | str:
        """Return the axis along which the main input's tokens or frames run."""
        main = [u for u in self._usages if u.role in (Role.INDEX, Role.PLAIN)]
        main.sort(key=lambda usage: "encoder" in usage.spec.name)
        for dims in (self._dims[usage.spec.name] for usage in main):
            if len(dims) > 1:
                lengths = (dim for dim in dims if self.kinds.get(str(dim)) is Kind.LENGTH)
                return next(lengths, dims[1])
        return 1

    def _kind(self, usage: Usage, dims: list[int | str], axis: int) -> Kind:
        spec = usage.spec
        declared = spec.dims[axis] if spec.dims else None
        name = declared.lower() if isinstance(declared, str) else ""
        if names_batch(name):
            return Kind.BATCH
        if self.cached and usage.role is not Role.CACHE and "encoder" not in spec.name + name:
            last_of_mask = usage.role is Role.MASK and axis == len(dims) - 1
            if last_of_mask or "total" in name or ("past" in name and "+" in name):
                return Kind.TOTAL
        if axis == 0 and len(dims) > 1 and not names_time(name) and "past" not in name:
            return Kind.LENGTH if any(map(names_batch, spec.dims or ())) else Kind.BATCH
        if "past" in name or usage.role is Role.CACHE:
            return Kind.LENGTH if "encoder" in spec.name else Kind.PAST
        if len(dims) == 1 and usage.role is Role.LENGTH:
            return Kind.BATCH
        return _image_kind(usage, dims, axis, name) or Kind.LENGTH


def _dims(usage: Usage, rank: int) -> list[int | str]:
    spec = usage.spec
    dims: tuple[Dim, ...] = (None,) * rank if spec.dims is None else spec.dims
    return [f"{spec.name}[{axis}]" if dim is None else dim for axis, dim in enumerate(dims)]


def _image_kind(usage: Usage, dims: list[int | str], axis: int, name: str) -> Kind | None:
    for word, kind in (("height", Kind.HEIGHT), ("width", Kind.WIDTH), ("chan", Kind.CHANNELS)):
        if word in name:
            return kind
    dtype = usage.spec.dtype
    pixels = dtype is not None and (is_float(dtype) or dtype.itemsize == 1)
    if len(dims) != 4 or not pixels or names_time(name) or usage.role is not Role.PLAIN:
        return None
    if dims[3] in (1, 3, 4) or 3 in usage.axis_sizes:
        return {1: Kind.HEIGHT, 2: Kind.WIDTH, 3: Kind.CHANNELS}.get(axis)
    return {1: Kind.CHANNELS, 2: Kind.HEIGHT, 3: Kind.WIDTH}.get(axis)


def _evaluate(text: str, sizes: Mapping[str, int]) -> int | None:
    """Return the value of a name such as "2*frames + 1"; None unless it is such a formula."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return sizes[name]
            case ast.BinOp(left=left, op=op, right=right):
                return _ARITHMETIC[type(op)](value(left), value(right))
        raise KeyError(node)

    if not re.fullmatch(r"[\w ()]+([-+*/]+[\w ()]+){1,20}|\d+", text):
        return None
    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError):
        return None
