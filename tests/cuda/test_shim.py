"""The shim runs CUDA C++ as a GPU would, and fails where a GPU would."""

import ml_dtypes
import numpy as np
import pytest

from jitcore.cuda import compiler, sources
from tests.cuda import shim

pytestmark = pytest.mark.cuda_host

KERNELS = """
#include "common.cuh"

KERNEL reverse(int* x, bool wait) {
    __shared__ int tile[THREADS];
    tile[threadIdx.x] = x[thread_index()];
    if (wait) __syncthreads();
    x[thread_index()] = tile[THREADS - 1 - threadIdx.x];
}

KERNEL sum(const int* x, int* total) {
    int value = x[thread_index()];
    for (int by = WARP / 2; by; by /= 2) value += __shfl_xor_sync(ALL_LANES, value, by);
    if (threadIdx.x % WARP == 0) atomicAdd(total, value);
}

KERNEL copy(const u8* from, u8* to) { store(to, load<WIDEST>(from)); }

KERNEL peek(int* x, int write_at) {
    __shared__ int tile[4];
    tile[write_at] = 1;
    __syncthreads();
    *x = tile[0];
}

KERNEL deadlock(int* x) {
    if (threadIdx.x) __syncthreads();
    else __syncwarp();
}

KERNEL halves(const float* x, float16* h, bfloat16* b, float* back) {
    const i64 i = thread_index();
    back[2 * i] = widen(h[i] = narrow<float16>(x[i]));
    back[2 * i + 1] = widen(b[i] = narrow<bfloat16>(x[i]));
}
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    source = sources.Source("k.cu", KERNELS, (("common.cuh", sources.read("common.cuh").text),))
    path = tmp_path_factory.mktemp("shim") / "k.cubin"
    path.write_bytes(compiler.translate(shim.nvrtc, source, (("THREADS", 64),), "sm_90"))

    def launch(name, blocks, *arguments):
        values = [np.uintp(a.ctypes.data) if isinstance(a, np.ndarray) else a for a in arguments]
        shim.Module(path).get_function(name)((blocks,), (64,), values)

    return launch


@pytest.mark.parametrize("wait", [True, False])
def test_a_missing_barrier_shows(launch, wait):
    x = np.arange(192, dtype=np.int32).reshape(3, 64)
    expected = x[:, ::-1].copy()
    launch("reverse", 3, x, np.bool_(wait))
    assert np.array_equal(x, expected) == wait


def test_shuffles_and_atomics(launch):
    x, total = np.arange(192, dtype=np.int32), np.zeros(1, np.int32)
    launch("sum", 3, x, total)
    assert total == x.sum()


@pytest.mark.parametrize("offsets", [(4, 16), (0, 24)])
def test_a_misaligned_wide_access_is_a_fault(launch, offsets):
    memory = np.arange(80, dtype=np.uint8)
    memory = memory[-memory.ctypes.data % 16 :]
    with pytest.raises(shim.KernelFault, match="misaligned address"):
        launch("copy", 1, *(memory[offset:] for offset in offsets))
    launch("copy", 1, memory, memory[16:])
    assert np.array_equal(memory[:16], memory[16:32])


def test_shared_memory_starts_as_garbage_and_has_bounds(launch):
    x, seen = np.zeros(1, np.int32), []
    for write_at in (0, 1):
        launch("peek", 1, x, np.int32(write_at))
        seen.append(x[0])
    assert seen == [1, 0x7B7B7B7B]
    with pytest.raises(shim.KernelFault, match="out of bounds"):
        launch("peek", 1, x, np.int32(4))


def test_launches_that_a_gpu_would_not_survive(launch):
    with pytest.raises(shim.KernelFault, match="deadlock"):
        launch("deadlock", 1, None)
    with pytest.raises(shim.KernelFault, match=r"takes \[8, 4\] bytes, but was given \[8, 8\]"):
        launch("peek", 1, None, 0)
    with pytest.raises(shim.KernelFault, match="invalid grid"):
        launch("deadlock", 0, None)


def test_half_types_round_as_numpy_does(launch):
    ties = np.arange(1 << 16, dtype=np.uint32) << 16 | np.uint32([[0x1000], [0x8000], [0x7FFF]])
    x = np.nan_to_num(ties.view(np.float32).ravel())
    halves = [np.empty(x.size, name) for name in ("float16", ml_dtypes.bfloat16)]
    back = np.empty((x.size, 2), np.float32)
    launch("halves", x.size // 64, x, *halves, back)
    for half, widened in zip(halves, back.T, strict=True):
        with np.errstate(over="ignore"):
            assert half.tobytes() == x.astype(half.dtype).tobytes()
        assert widened.tobytes() == half.astype(np.float32).tobytes()
