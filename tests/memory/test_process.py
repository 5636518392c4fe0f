"""What only a process of its own can show: shutdown, forks, limits and resident memory."""

import subprocess
import sys
from pathlib import Path

import pytest

from jitcore import Pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and /proc")

PRELUDE = """
import ctypes, os, resource, signal, sys, threading, time
import numpy as np
from jitcore import Pool
MB = 1 << 20

def status(field):
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) * 1024
"""


def run(script):
    Pool()  # compiles the kernels once for all
    command = [sys.executable, "-X", "dev", "-W", "ignore", "-c", PRELUDE + script]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_arrays_and_open_blocks_survive_shutdown():
    run("""
import builtins
assert Pool() and "numba" not in sys.modules and threading.active_count() == 1

class Late:
    def __del__(self, zeros=np.zeros):
        self.array.resize(MB, refcheck=False)
        zeros(100)

def churn(pool):
    with pool:
        while True:
            np.zeros(50_000).sum()

builtins.late = late = Late()
late.array, late.cycle = Pool().zeros(10), late
np.kept = Pool().zeros(MB)
pool = Pool().__enter__()
threading.Thread(target=churn, args=[pool], daemon=True).start()
""")


def test_fork_while_threads_allocate_without_the_gil():
    run("""
from tests.memory.test_callbacks import callbacks
os.register_at_fork(before=lambda: pool.zeros(9), after_in_child=lambda: pool.zeros(9))
pool, stop = Pool(), False
c = callbacks(pool)

def churn():
    while not stop:
        for block in [c.malloc(64) for _ in range(2000)]:
            c.free(block, 64)
        pool.trim()  # takes the lock thousands of times in one call

threads = [threading.Thread(target=churn, daemon=True) for _ in range(2)]
for thread in threads:
    thread.start()
for _ in range(60):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        sound = pool.stats().bytes_cached == pool.trim() and not pool.zeros(1000).any()
        os._exit(not sound)
    assert os.waitpid(child, 0)[1] == 0
stop = True
for thread in threads:
    thread.join()
assert pool.stats().bytes_in_use == 0
""")


def test_a_thread_without_the_gil_waits_out_a_fork():
    run("""
from tests.memory.test_callbacks import callbacks
seen = []

def at_fork():  # registered first, so it runs after the pool's own hook
    thread.start()
    time.sleep(0.1)
    seen.append(pool.stats().misses)

os.register_at_fork(before=at_fork)
pool = Pool()
thread = threading.Thread(target=callbacks(pool).malloc, args=[64])
if os.fork() == 0:
    signal.alarm(30)
    os._exit(not callbacks(pool).malloc(64))
thread.join()
assert (seen, pool.stats().misses, os.wait()[1]) == ([0], 1, 0)
""")


def test_it_trims_and_retries_before_a_memory_error():
    run("""
pool = Pool(1 << 30)
pool.empty(512 * MB, np.uint8)
limit = status("VmSize") + 100 * MB
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
assert Pool().max_cached_bytes <= limit // 8
a = pool.empty(384 * MB, np.uint8)
assert pool.stats().bytes_cached == 0
try:
    pool.empty(384 * MB, np.uint8)
except MemoryError:
    assert pool.stats().bytes_in_use == a.nbytes
else:
    raise AssertionError("no MemoryError")
""")


def test_resident_memory_follows_use():
    run("""
pool = Pool(1 << 30)
start = status("VmRSS")
grown = lambda: (status("VmRSS") - start) / MB

for _ in range(2):  # fresh, then reused
    arrays = [pool.zeros(size * MB, np.uint8) for size in (4, 8, 16, 64)]
    assert grown() < 3
    del arrays
pool.empty(64 * MB, np.uint8).fill(1)
assert grown() > 60
assert pool.zeros(64 * MB, np.uint8).size and grown() < 3

for size in (4 * MB, 16 << 10):
    for array in [pool.empty(size, np.uint8) for _ in range(32 * MB // size)]:
        array.fill(1)
    del array
    assert grown() > 28
    pool.trim()
    assert grown() < 4

for _ in range(1500):  # a pool's own state goes with its last array
    Pool().empty(10)
assert grown() < 4
""")


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no THP")
def test_large_blocks_ask_for_huge_pages():
    run("""
os.environ.pop("NUMPY_MADVISE_HUGEPAGE", None)
a = Pool().empty(4 * MB, np.uint8)
mapping = open("/proc/self/smaps").read().split(f"\\n{a.ctypes.data:x}-")[1]
assert a.ctypes.data % (2 * MB) == 0 and "hg" in mapping.split("VmFlags:")[1].split("\\n")[0]
""")
