"""`to_float` beside torch, OpenCV and NumPy."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import jitcore
from bench.harness import Call, Contender, Goal, Result, Row, close, faster, race

MEAN = np.array([0.485, 0.456, 0.406, 0.5], np.float32)
STD = np.array([0.229, 0.224, 0.225, 0.25], np.float32)
TORCH_OUT, OPENCV = "torch, preallocated", "cv2.dnn.blobFromImages"
FULL_HD, IMAGENET = (8, 1080, 1920), (64, 224, 224)


@dataclass(frozen=True)
class Work:
    size: tuple[int, int, int]  # images, rows, columns
    layout: str = "NHWC"
    out_layout: str = "NCHW"
    channels: int = 3
    normalized: bool = True
    dtype: Any = np.float32
    margin: int = 0  # cropped from each edge of larger images
    goals: tuple[Goal, ...] = ()

    def __str__(self) -> str:
        sizes = dict(zip("NHWC", (*self.size, self.channels), strict=True))
        shape = "x".join(str(sizes[axis]) for axis in self.layout)
        parts = [shape, f"{self.layout} to {self.out_layout}"]
        parts.append("normalized" if self.normalized else "scaled only")
        return ", ".join([*parts, np.dtype(self.dtype).name, *["cropped"] * bool(self.margin)])

    @property
    def axes(self) -> list[int]:
        return [self.layout.index(axis) for axis in self.out_layout]

    def images(self) -> NDArray[np.uint8]:
        count, rows, columns = self.size
        edge = self.margin
        sizes = {"N": count, "C": self.channels, "H": rows + 2 * edge, "W": columns + 2 * edge}
        whole = np.random.default_rng(0).integers(0, 256, [sizes[a] for a in self.layout], np.uint8)
        crop = {"H": slice(edge, edge + rows), "W": slice(edge, edge + columns)}
        return whole[tuple(crop.get(axis, slice(None)) for axis in self.layout)]

    def statistics(self) -> list[NDArray[np.float32]]:
        """Mean and std, shaped to broadcast over the result."""
        shape = [self.channels if axis == "C" else 1 for axis in self.out_layout]
        return [values[: self.channels].reshape(shape) for values in (MEAN, STD)]


def rows() -> Iterator[Row]:
    works = [
        Work(FULL_HD, "NCHW", normalized=False, goals=(faster(TORCH_OUT, 2.5),)),
        Work(FULL_HD, goals=(faster(OPENCV, 12),)),
        Work(IMAGENET),
        Work(IMAGENET, "NCHW"),
        Work(IMAGENET, "NCHW", "NHWC"),
        Work(IMAGENET, "NHWC", "NHWC"),
        Work(IMAGENET, dtype=np.float16),
        Work(IMAGENET, dtype=ml_dtypes.bfloat16),
        Work(IMAGENET, margin=16),
        Work(IMAGENET, channels=1),
        Work(IMAGENET, channels=4),
        Work((1, 224, 224)),
        Work((1, 32, 32)),
    ]
    for work in works:
        yield Row(str(work), partial(_measure, work))


def _measure(work: Work) -> Result:
    images = work.images()
    contenders = [
        Contender("jitcore", partial(_jitcore, work, images, False)),
        Contender("jitcore, preallocated", partial(_jitcore, work, images, True)),
        Contender("torch", partial(_torch, work, images, False), "torch", _from_torch),
        Contender(TORCH_OUT, partial(_torch, work, images, True), "torch", _from_torch),
        Contender("NumPy", partial(_numpy, work, images)),
    ]
    if (work.layout, work.out_layout, work.dtype) == ("NHWC", "NCHW", np.float32):
        # It multiplies by a reciprocal, so its last bits differ.
        opencv = partial(_opencv, work, images)
        contenders.append(Contender(OPENCV, opencv, "cv2", agree=close(atol=1e-5)))
    written = images.size * np.dtype(work.dtype).itemsize
    return race(contenders, nbytes=images.size + written, goals=work.goals)


def _jitcore(work: Work, images: NDArray[np.uint8], preallocated: bool) -> Call:
    options: dict[str, Any] = {"layout": work.layout, "out_layout": work.out_layout}
    if work.normalized:
        options |= {"mean": MEAN[: work.channels].tolist(), "std": STD[: work.channels].tolist()}
    convert = partial(jitcore.to_float, images, dtype=work.dtype, **options)
    return partial(convert, out=convert()) if preallocated else convert


def _torch(work: Work, images: NDArray[np.uint8], preallocated: bool) -> Call:
    import torch

    source = torch.from_numpy(images).permute(work.axes)
    mean, std = map(torch.from_numpy, work.statistics())
    dtype = getattr(torch, np.dtype(work.dtype).name)

    def finish(floats: Any) -> Any:
        floats.div_(255)
        return floats.sub_(mean).div_(std) if work.normalized else floats

    if not preallocated:
        dense = torch.contiguous_format
        return lambda: finish(source.to(torch.float32, memory_format=dense)).to(dtype)
    # Faster than torch.div(source, 255, out=), which first makes a float copy of the source.
    floats = torch.empty(source.shape)
    if dtype == torch.float32:
        return lambda: finish(floats.copy_(source))
    halves = torch.empty(source.shape, dtype=dtype)
    return lambda: halves.copy_(finish(floats.copy_(source)))


def _from_torch(tensor: Any) -> Any:
    return tensor.float().numpy()


def _numpy(work: Work, images: NDArray[np.uint8]) -> Call:
    source, (mean, std) = images.transpose(work.axes), work.statistics()

    def convert() -> Any:
        floats = np.divide(source, np.float32(255), order="C")
        if work.normalized:
            floats -= mean
            floats /= std
        return floats.astype(work.dtype, copy=False)

    return convert


def _opencv(work: Work, images: NDArray[np.uint8]) -> Call:
    import cv2

    # blobFromImages itself has one scale for all channels; this form of it has one for each.
    parameters = cv2.dnn.Image2BlobParams()
    parameters.mean = (255 * MEAN[: work.channels]).tolist()
    parameters.scalefactor = (1 / (255 * STD[: work.channels])).tolist()
    return partial(cv2.dnn.blobFromImagesWithParams, list(images), parameters)
