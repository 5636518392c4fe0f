import pytest

from bench import device_kernels, harness
from bench.timing import Timing
from jitcore.cuda import device
from jitcore.errors import GpuUnavailable

ROWS = list(device_kernels.rows())


def test_without_a_gpu_each_row_says_that_it_needs_one(monkeypatch):
    def missing():
        raise GpuUnavailable("no NVIDIA driver was found")

    monkeypatch.setattr(device, "cupy", missing)
    for row in ROWS:
        with pytest.raises(harness.Skip, match="needs a GPU: no NVIDIA driver"):
            row.measure()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_each_row_agrees_with_the_cpu(gpu, monkeypatch, row):
    monkeypatch.setattr(device_kernels, "SHAPE", (96, 64))
    monkeypatch.setattr(device_kernels, "IMAGES", (2, 3, 8, 16))
    monkeypatch.setattr(harness, "interleave", lambda calls, rounds: [Timing(1, 0)] * len(calls))
    assert [entry.agrees for entry in row.measure().entries] == [None, None, True]
