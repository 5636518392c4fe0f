"""Zeroing a range of memory: with which stores, on which threads."""

from jitcore.cpu.native import kernel
from jitcore.cpu.pool.structs import STREAMING_BYTES
from jitcore.cpu.threads import get_num_threads, run_parallel

BYTES_PER_THREAD = 1 << 24  # less than this does not pay for waking a thread
_PIECES_PER_THREAD = 4


def zero_bytes(address: int, count: int) -> None:
    """Zero `count` bytes. The caller keeps their owner alive."""
    clear, streaming = kernel("pool.zeroing.clear").call, count >= STREAMING_BYTES
    threads = min(get_num_threads(), count // BYTES_PER_THREAD)
    if threads < 2:
        clear(address, count, streaming)
        return
    pieces = threads * _PIECES_PER_THREAD

    def clear_piece(seat: int, piece: int) -> None:
        start, stop = count * piece // pieces, count * (piece + 1) // pieces
        clear(address + start, stop - start, streaming)

    run_parallel(clear_piece, pieces, threads)
