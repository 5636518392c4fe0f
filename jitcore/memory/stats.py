"""What every kind of pool reports."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PoolStats:
    """A pool at one moment. Bytes are those of whole blocks, under 25% above what was asked for.

    Attributes:
        hits: Allocations served by a cached block.
        misses: Allocations served by the system.
        bytes_in_use: In blocks that live arrays hold.
        bytes_cached: In blocks that wait to be reused.
        peak_bytes: The most that `bytes_in_use` has been.
    """

    hits: int = 0
    misses: int = 0
    bytes_in_use: int = 0
    bytes_cached: int = 0
    peak_bytes: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of allocations that were hits, from 0 to 1; 0 before the first."""
        return self.hits / max(self.hits + self.misses, 1)
