"""Reading the images, and checking the array that is to take the result."""

import sys
from typing import Any

import numpy as np

from jitcore.arrays import as_array
from jitcore.errors import InvalidType, InvalidValue
from jitcore.formats import Array
from jitcore.images.options import DTYPES
from jitcore.pixels import Plan

UINT8 = np.dtype(np.uint8)


def read_images(images: Any, layout: Any) -> tuple[list[Array], int | None, Any]:
    """Arrays of one shape and strides, their number if a list was given, and their layout."""
    listed = isinstance(images, list | tuple)
    if listed and not images:
        raise InvalidValue("images is an empty list, so it has no shape; pass at least one frame")
    given = images if listed else [images]
    frames = [
        frame
        if type(frame) is np.ndarray and frame.dtype is UINT8
        else _read(frame, f"images[{index}]" if listed else "images")
        for index, frame in enumerate(given)
    ]
    first, alike = frames[0], True
    for index, frame in enumerate(frames):
        if frame.shape != first.shape:
            raise InvalidValue(
                f"images[{index}] has shape {frame.shape}, but images[0] has {first.shape}; "
                "resize or crop the frames to one shape, or convert them one by one"
            )
        alike = alike and frame.strides == first.strides
    if not alike:
        frames = [np.ascontiguousarray(frame) for frame in frames]
    if _is_pil(given[0]):
        if layout in ("NCHW", "CHW") and first.ndim > 2:
            raise InvalidValue(
                f"layout is {layout!r}, but a PIL image has its channels last; "
                f"omit layout, and pass out_layout={layout!r} to have them first in the result"
            )
        layout = "NHWC" if layout is None else layout
    return frames, len(frames) if listed else None, "NCHW" if layout is None else layout


def _is_pil(image: Any) -> bool:
    pil = sys.modules.get("PIL.Image")
    return pil is not None and isinstance(image, pil.Image)


def _read(image: Any, name: str) -> Array:
    array = as_array(image, name)
    if _is_pil(image) and (array.dtype != UINT8 or image.mode in ("P", "PA")):
        raise InvalidType(
            f"{name} is a PIL image of mode {image.mode!r}, whose pixels are not 8-bit "
            "intensities; call its convert('RGB') or convert('L') first"
        )
    if array.dtype != UINT8:
        numeric = array.dtype.kind not in "OSU"
        got = f"dtype {array.dtype}" if numeric else type(image).__name__
        remedy = "if it holds whole numbers from 0 to 255, convert it with np.asarray(x, np.uint8)"
        raise InvalidType(
            f"{name} must be uint8, got {got}; "
            f"{remedy if numeric else 'pass an array, a tensor or a decoded PIL image'}"
        )
    return array


def read_out(out: Any) -> Array:
    """`out` as an array on the same memory."""
    if not hasattr(out, "__dlpack__"):
        raise InvalidType(f"out must be an array or a DLPack tensor, got {type(out).__name__}")
    array = out if isinstance(out, np.ndarray) else as_array(out, "out")
    if array.dtype not in DTYPES:
        raise InvalidType(f"out has dtype {array.dtype}; it must be float32, float16 or bfloat16")
    return array


def check_out(out: Array, plan: Plan) -> None:
    """Raise unless `out` can take the result of `plan`."""
    if out.dtype != plan.dtype:
        raise InvalidType(f"out has dtype {out.dtype}, but dtype is {plan.dtype}; drop dtype=")
    if out.shape != plan.shape:
        remedy = "pass an array of that shape"
        if len(plan.shape) > 2:
            *batch, first, second, third = plan.shape
            moved = {(second, third, first): "NHWC", (third, first, second): "NCHW"}
            if list(out.shape[:-3]) == batch and out.shape[-3:] in moved:
                fitting = moved[out.shape[-3:]]  # type: ignore[index]
                other = "NCHW" if fitting == "NHWC" else "NHWC"
                remedy += f", or convert from layout={other!r} to out_layout={fitting!r}"
        raise InvalidValue(f"out has shape {out.shape}, but the result has {plan.shape}; {remedy}")
    if not out.flags.writeable:
        raise InvalidValue("out is read-only; pass a writable array, or omit it")
    if 0 in out.strides and out.size:
        axes = zip(out.shape, out.strides, strict=True)
        if any(size > 1 and not stride for size, stride in axes):
            raise InvalidValue("out is broadcast, so its elements share memory; pass a copy of it")
