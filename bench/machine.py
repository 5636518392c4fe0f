"""The machine under the figures: what it is, and how fast it can read memory."""

import functools
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.timing import Call, interleave

BANDWIDTH_BYTES = 256 * 2**20
ROW = 4096
PACKAGES = ("jitcore", "numpy", "numba", "onnx", "onnxruntime", "torch")
PEERS = ("onnxslim", "onnxsim", "onnxscript")


def cores() -> int:
    """The number of CPUs that this process may run on; give every peer as many threads."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def describe() -> dict[str, Any]:
    """The CPU, the installed versions and the measured memory bandwidth."""
    # Written, since untouched pages all map to one page of zeros that stays in the cache.
    read = fastest_read(np.ones(BANDWIDTH_BYTES // 4, np.float32))
    return {
        "cpu": _cpu_name(),
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "read_gb_per_s": BANDWIDTH_BYTES / interleave([read])[0].seconds / 1e9,
        "versions": {"python": platform.python_version(), **dict(_versions())},
    }


def fastest_read(array: NDArray[Any]) -> Call:
    """A call that reads every byte of a contiguous array once, in the way that is fastest here."""
    if not array.flags.c_contiguous:
        raise ValueError(f"expected a contiguous array, got strides {array.strides}; copy it")
    data = array.reshape(-1).view(np.uint8)
    calls = [
        _together([part.max for part in np.array_split(data, threads)])
        for threads in sorted({1, min(cores(), data.size)})
    ]
    if array.dtype == np.float32 and array.size % ROW == 0:
        # BLAS walks several rows at once, which keeps more prefetchers busy, on its own threads.
        calls.append(functools.partial(np.dot, array.reshape(-1, ROW), np.ones(ROW, np.float32)))
    seconds = [timing.seconds for timing in interleave(calls, rounds=3)]
    return calls[seconds.index(min(seconds))]


def _together(calls: list[Call]) -> Call:
    own, *others = calls
    if not others:
        return own

    def run() -> None:
        futures = [_workers().submit(call) for call in others]
        own()
        for future in futures:
            future.result()

    return run


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores())


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _versions() -> Iterator[tuple[str, str]]:
    for package in PACKAGES + PEERS:
        try:
            yield package, importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
