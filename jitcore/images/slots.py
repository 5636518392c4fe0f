"""Where a prefetched batch waits. The background thread fills a slot, and the loop empties it."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from jitcore.cuda import streams
from jitcore.cuda.device import DeviceArray, adopt_device, on_device
from jitcore.cuda.images import convert
from jitcore.formats import Array
from jitcore.images.functions import to_float
from jitcore.images.inputs import read_images
from jitcore.images.link import link_for
from jitcore.images.options import Numbers, check_options
from jitcore.images.parcel import pack
from jitcore.memory import device_empty
from jitcore.support.pixels import Conversion


class Recipe(NamedTuple):
    """The options of `to_float`, with `mean`, `std` and `divisor` safe from later changes."""

    numbers: tuple[Numbers, Numbers, Numbers]
    layout: Any
    out_layout: Any
    swap_rb: bool
    dtype: Any


class Slot(Protocol):
    """Room for one batch. It is made on the background thread."""

    def fill(self, images: Any) -> None:
        """Take in the images, which the source may overwrite afterwards."""

    def take(self) -> Any:
        """The converted images, in memory that the slot will never touch again."""

    def close(self) -> None:
        """Give up all memory."""


class HostSlot:
    """Holds a batch that is already converted."""

    def __init__(self, recipe: Recipe) -> None:
        self._options = recipe._asdict()
        numbers = zip(("mean", "std", "divisor"), self._options.pop("numbers"), strict=True)
        for name, value in numbers:
            self._options[name] = np.frombuffer(value) if isinstance(value, bytes) else value
        self._result: Array | None = None

    def fill(self, images: Any) -> None:
        self._result = to_float(images, **self._options)

    def take(self) -> Array | None:
        result, self._result = self._result, None
        return result

    def close(self) -> None:
        self._result = None


class DeviceSlot:
    """Holds a batch on the GPU as uint8, which is a quarter of the memory.

    The conversion runs on the consumer's stream, into an array allocated for that stream. So a
    result is an ordinary array, and only the slot is shared between streams.
    """

    def __init__(self, recipe: Recipe, device: int) -> None:
        adopt_device(device)
        self._recipe, self._device, self._link = recipe, device, link_for("prefetch")
        self._buffer: DeviceArray = None
        self._arrived: streams.Event = None
        self._emptied: streams.Event = None
        self._plan: Conversion
        self._origin = 0

    def fill(self, images: Any) -> None:
        adopt_device(self._device)  # the source runs on this thread, and may have chosen another
        recipe = self._recipe
        frames, count, layout = read_images(images, recipe.layout)
        settings = layout, recipe.out_layout, recipe.swap_rb, recipe.dtype
        parcel = pack(frames, count, check_options(*recipe.numbers, *settings))
        self._plan, self._origin = parcel.plan, parcel.origin
        # Waiting here, and not on the stream, also keeps this thread from running far ahead.
        if self._emptied is not None:
            self._emptied.synchronize()
        buffer = self._buffer
        if buffer is None or buffer.size < parcel.nbytes:
            buffer = self._buffer = None
            buffer = self._buffer = self._link.buffer(parcel.nbytes)
        self._link.send(parcel, buffer, lambda sent, arrived: None)
        self._arrived = streams.mark(self._link.stream)

    def take(self) -> DeviceArray:
        with on_device(self._device):
            result = device_empty(self._plan.shape, self._plan.dtype)
            if result.size:
                stream = streams.current_stream()
                stream.wait_event(self._arrived)
                try:
                    convert(self._plan, self._buffer[self._origin :], result)
                finally:
                    self._emptied = streams.mark(stream, sleeps=True)
            return result

    def close(self) -> None:
        if self._emptied is not None:
            with on_device(self._device):
                self._link.stream.wait_event(self._emptied)
        self._buffer = None
