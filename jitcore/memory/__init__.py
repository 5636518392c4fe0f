"""Pools that spare a hot loop the cost of allocation, and zeroing."""

from jitcore.cpu.pool.sizes import block_size
from jitcore.memory.host import Pool, default_pool, empty, zeros
from jitcore.memory.stats import PoolStats
from jitcore.memory.zeroing import fill_zero

__all__ = ["Pool", "PoolStats", "block_size", "default_pool", "empty", "fill_zero", "zeros"]
