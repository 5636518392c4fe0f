"""Which thread handles which elements. kernels/tiles.cuh defines the terms, such as a team."""

from functools import lru_cache
from typing import NamedTuple

from jitcore.cuda.launcher import THREADS, WARP
from jitcore.formats import Format, Layout

ELEMENTS_PER_THREAD = 32
WIDTH, NARROW_WIDTH = 8, 4  # elements in a vector: 16 bytes of half floats, and of float32
LONG_RUN_THREADS = 512  # as many as have the registers for the search
_SHORTEST_TEAM = 4  # its vectors of 4-bit codes make 16 bytes; fewer would waste each store


class Tiling(NamedTuple):
    """The kernels' struct of this name."""

    steps: int
    slabs: int
    length: int
    inner: int
    block: int
    blocks: int
    period: int
    pieces: int
    strips: int
    across: int
    down: int


class TileShape(NamedTuple):
    """What a kernel is compiled for."""

    walk: str
    width: int
    threads: int = THREADS


class TilePlan(NamedTuple):
    shape: TileShape
    tiling: Tiling

    @property
    def holds_groups(self) -> bool:
        """Whether each group lies within one team."""
        return self.tiling.pieces == 1 and self.tiling.period == self.tiling.slabs


@lru_cache(maxsize=256)
def plan_for(layout: Layout, width: int = WIDTH, threads: int = THREADS) -> TilePlan:
    """The plan for a layout with elements. `width` and `threads` apply where groups are runs."""
    if layout.inner > 1:
        return _columns(layout)
    equal = layout.length % layout.block == 0 and layout.block % width == 0
    if equal and layout.period == layout.slabs and layout.block <= width * WARP:
        down = _log2(layout.block // width)
        per_step = (THREADS >> down) * (ELEMENTS_PER_THREAD // width)
        tiling = _tiling(layout, _ceil(layout.slabs, per_step), 1, 1, 0, down)
        return TilePlan(TileShape("BLOCKS", width), tiling)
    lead_in = 0 if _slabs_start_on(width, layout) else width - 1
    vectors = _ceil(lead_in + layout.block, width)
    needed = _ceil(vectors * width, ELEMENTS_PER_THREAD)
    down = _log2(min(max(needed, min(vectors, _SHORTEST_TEAM)), threads))
    pieces = _ceil(needed, 1 << down)
    steps = _ceil(layout.slabs * pieces, threads >> down)
    return TilePlan(TileShape("RUNS", width, threads), _tiling(layout, steps, pieces, 1, 0, down))


def _columns(layout: Layout) -> TilePlan:
    vectors = _ceil(layout.inner, NARROW_WIDTH)
    across = _log2(min(vectors, WARP))
    needed = _ceil(layout.block * NARROW_WIDTH, ELEMENTS_PER_THREAD)
    down = _log2(min(needed, THREADS >> across))
    pieces, strips = _ceil(needed, 1 << down), _ceil(vectors, 1 << across)
    steps = _ceil(layout.slabs * pieces * strips, THREADS >> (across + down))
    return TilePlan(
        TileShape("COLUMNS", NARROW_WIDTH), _tiling(layout, steps, pieces, strips, across, down)
    )


def one_pass_plan(layout: Layout) -> TilePlan | None:
    """A plan in which teams hold whole groups, if there is one."""
    plans = (plan_for(layout, WIDTH, threads) for threads in (THREADS, LONG_RUN_THREADS))
    return next((plan for plan in plans if plan.holds_groups), None)


def shares_bytes(layout: Layout, format: Format) -> bool:
    """Whether some byte holds codes of two threads."""
    if layout.inner > 1:
        return layout.inner % format.codes_per_byte != 0
    return not _slabs_start_on(format.codes_per_byte, layout)


def _slabs_start_on(multiple: int, layout: Layout) -> bool:
    rows_do = layout.outer == 1 or layout.length % multiple == 0
    return rows_do and (layout.blocks == 1 or layout.block % multiple == 0)


def _tiling(layout: Layout, steps: int, *teams: int) -> Tiling:
    shape = layout.slabs, layout.length, layout.inner, layout.block, layout.blocks, layout.period
    return Tiling._make((steps, *shape, *teams))


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


def _log2(count: int) -> int:
    """Rounded up."""
    return (count - 1).bit_length()
