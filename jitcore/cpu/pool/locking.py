"""The spin lock that guards every pool's rings and counters. No system call runs under it.

Python forks with the GIL held. While a fork is under way only threads that hold the GIL get the
lock, so the child never inherits a change that is half made. Simply holding the lock across the
fork would deadlock as soon as a fork hook, or another thread with the GIL, dropped an array.
"""

from numpy import int32

from jitcore.cpu import helper
from jitcore.cpu.intrinsics import exchange, invoke
from jitcore.cpu.pool.structs import HELD, PoolState


@helper
def lock(state: PoolState) -> int:
    """Take the lock. `publish(state.lock, result)` releases it."""
    expected = 0
    while True:
        found: int = exchange(state.lock, expected, expected | HELD)
        if found == expected:
            return found
        if found & HELD or (found and not int32(invoke(state.holds_gil))):
            invoke(state.sched_yield)
            found = 0
        expected = found
