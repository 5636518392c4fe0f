"""The public conversion."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitcore.cpu.images import Converter
from jitcore.formats import Array
from jitcore.images.inputs import UINT8, check_out, read_images, read_out
from jitcore.images.options import Options, check_options, plan_for
from jitcore.pixels import Plan

allocate = np.empty


@lru_cache(maxsize=256)
def _prepare(
    options: Options, shape: tuple[int, ...], strides: tuple[int, ...], frames: int | None
) -> tuple[Plan, Callable[[tuple[int, ...]], Converter]]:
    """The plan, and a function that gives its converter for the strides of a target."""
    plan = plan_for(options, shape, strides, frames)
    return plan, lru_cache(maxsize=8)(partial(Converter, plan))


def to_float(
    images: Any,
    *,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    layout: str | None = None,
    out_layout: str | None = None,
    divisor: float = 255,
    swap_rb: bool = False,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """Convert uint8 images to `(images / divisor - mean) / std`, in one pass.

    The arithmetic is NumPy's in float32, bit for bit, and is then rounded to `dtype`.

    Args:
        images: an array of any shape and strides, a DLPack tensor, a PIL image, or a list of
            these with one shape, which becomes the first axis of the result.
        mean, std: one number, or one for each channel, in the order of the result's channels.
        layout: "NCHW" if the channels are the third axis from the end, "NHWC" if they are the
            last. The default is "NCHW", except for PIL images. Two axes are one grey image.
        out_layout: the result's layout; by default `layout`.
        divisor: a positive number.
        swap_rb: exchange the first and third of 3 or 4 channels, as from BGR to RGB.
        dtype: float32, float16 or bfloat16. By default that of `out`, or else float32.
        out: an array or DLPack tensor of the result's shape, to fill and return.
    """
    if type(images) is np.ndarray and images.dtype is UINT8:
        frames, count, layout = [images], None, "NCHW" if layout is None else layout
    else:
        frames, count, layout = read_images(images, layout)
    if out is not None:
        target = read_out(out)
        dtype = target.dtype if dtype is None else dtype
    options = check_options(mean, std, layout, out_layout, divisor, swap_rb, dtype)
    plan, converter_for = _prepare(options, frames[0].shape, frames[0].strides, count)
    if out is None:
        out = target = allocate(plan.shape, plan.dtype)
    else:
        check_out(target, plan)
        for frame in frames:
            if np.may_share_memory(frame, target):
                separate = allocate(plan.shape, plan.dtype)
                converter_for(separate.strides)(frames, separate)
                target[...] = separate
                return out  # type: ignore[no-any-return]
    if target.size:
        converter_for(target.strides)(frames, target)
    return out  # type: ignore[no-any-return]
