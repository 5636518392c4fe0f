"""Converting images on the CPU: which kernels run, on which tiles and threads.

Nothing is checked here. Arrays have the shapes and strides that the converter was made for.
"""

import ctypes
import math
import struct
from collections.abc import Sequence

import numpy as np

from jitcore.cpu import launch
from jitcore.cpu.images.geometry import Axis, Geometry, geometry_of
from jitcore.cpu.images.records import Walk
from jitcore.cpu.images.tables import table_of
from jitcore.cpu.launch import address_of, share, threads_for
from jitcore.cpu.native import kernel
from jitcore.formats import FLOAT_TYPES, Array
from jitcore.support.pixels import Conversion


class Converter:
    """A plan made ready to run, any number of times and from any thread."""

    def __init__(self, plan: Conversion, target_strides: tuple[int, ...]) -> None:
        self.plan, self._size = plan, math.prod(plan.shape)
        if not self._size:
            return
        geometry = self._geometry(target_strides)
        self._staged = geometry is None
        if geometry is None:
            # The target has gaps between its elements, or pixels that are larger than a tile.
            target_strides = self._staging().strides
            geometry = self._geometry(target_strides)
            assert geometry is not None
        self._prepare(geometry, 0 if plan.frames is None else target_strides[0])

    def _geometry(self, target_strides: tuple[int, ...]) -> Geometry | None:
        plan, listed = self.plan, self.plan.frames is not None
        axes = tuple(map(Axis, plan.shape, plan.source_strides, target_strides))[listed:]
        channel_axis = None if plan.channel_axis is None else plan.channel_axis - listed
        return geometry_of(axes, channel_axis, plan.order, plan.dtype.itemsize)

    def _staging(self) -> Array:
        """A dense array of the target's shape, with each channel in a plane of its own."""
        plan, first = self.plan, int(self.plan.frames is not None)
        if plan.channel_axis is None:
            return np.empty(plan.shape, plan.dtype)
        shape = list(plan.shape)
        shape.insert(first, shape.pop(plan.channel_axis))
        return np.moveaxis(np.empty(shape, plan.dtype), first, plan.channel_axis)

    def _prepare(self, geometry: Geometry, target_frame: int) -> None:
        plan, dtype = self.plan, FLOAT_TYPES[self.plan.dtype]
        table = table_of(plan.normalization, dtype)
        varies = len(plan.normalization.mean) > 1
        options = dtype, table.formula, varies and geometry.interleaved
        streams = self._size * plan.dtype.itemsize >= launch.STREAMING_BYTES
        gather = geometry.gather
        outer = np.array(geometry.outer, np.int64)
        offsets = np.array(geometry.offsets, np.int64)
        tile_channels, tile_rows, tile_columns = geometry.tile
        walk = Walk(
            outer=address_of(outer),
            rank=len(outer),
            target_frame=target_frame,
            channels=len(offsets),
            rows=geometry.rows.size,
            columns=geometry.columns.size,
            tile_channels=tile_channels,
            tile_rows=tile_rows,
            tile_columns=tile_columns,
            offsets=address_of(offsets),
            source_row=geometry.rows.source,
            source_column=geometry.columns.source,
            target_channel=geometry.target_channel,
            target_row=geometry.rows.target,
            target_column=geometry.columns.target,
            itemsize=plan.dtype.itemsize,
            interleaved=geometry.interleaved,
            gather=kernel(gather[0], *gather[1]).address if gather else 0,
            convert=kernel("images.arithmetic.convert", *options, False).address,
            stream=kernel("images.arithmetic.convert", *options, True).address if streams else 0,
            table=table.address,
            pitch=table.pitch,
            period=table.period,
            table_channel=varies,
            header=object.__basicsize__,
            lead=geometry.lead,
            paced=geometry.paced,
        )
        self._kept = walk, table, outer, offsets
        self._walk = ctypes.addressof(walk)
        self._tiles = geometry.tiles * (plan.frames or 1)
        self._pack = struct.Struct(f"{2 + (plan.frames or 1)}P").pack
        self._drive = kernel("images.driver.drive")

    def __call__(self, frames: Sequence[Array], target: Array) -> None:
        """Fill `target` from the plan's frames, or from its one array."""
        if not self._size:
            return
        written = self._staging() if self._staged else target
        job = self._pack(self._walk, id(written), *map(id, frames))
        if self._size < 2 * launch.ELEMENTS_PER_THREAD or (threads := threads_for(self._size)) == 1:
            self._drive.call(job, 0, self._tiles)
        else:
            words = np.frombuffer(job, np.uintp)
            share(self._drive, address_of(words), 0, threads, self._tiles, 1, self._size)
        if self._staged:
            target[...] = written
