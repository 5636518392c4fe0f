"""Pools that spare a hot loop the cost of allocation, and zeroing."""

from jitcore.cpu.pool.sizes import block_size
from jitcore.memory.device import DevicePool, default_device_pool, device_empty
from jitcore.memory.host import Pool, default_pool, empty, zeros
from jitcore.memory.pinned import PinnedPool
from jitcore.memory.stats import PoolStats
from jitcore.memory.zeroing import fill_zero

__all__ = [
    "DevicePool",
    "PinnedPool",
    "Pool",
    "PoolStats",
    "block_size",
    "default_device_pool",
    "default_pool",
    "device_empty",
    "empty",
    "fill_zero",
    "zeros",
]
