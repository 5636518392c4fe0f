"""The memory that Python and the allocator's kernels share. Every number is one 64-bit word."""

import ctypes

from jitcore.cpu.pool.sizes import CLASSES

ALIGNMENT = 64
MAPPED_BYTES = 1 << 17  # from here on a block is a mapping, which the system really takes back
HUGE_PAGE = 1 << 21
PROBED_BYTES = 1 << 20  # zeroing this much takes far longer than asking whether it is resident
LAZY_BYTES = 1 << 25  # from here on zeros are always untouched pages, as they are in NumPy
STREAMING_BYTES = 1 << 24

# The lock word is HELD or not, plus FORKING for each fork that is under way.
HELD, FORKING = 1, 2

COUNTERS = ("hits", "misses", "in_use", "cached", "peak")
C_FUNCTIONS = (
    *("malloc", "calloc", "free", "memcpy", "memset"),
    *("mmap", "munmap", "madvise", "mincore", "sched_yield"),
)


def _words(*names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names]


class Link(ctypes.Structure):
    """A place in a ring. A ring's anchor is followed by its newest member."""

    _fields_ = _words("next", "previous")


class Block(ctypes.Structure):
    """The header just below a block's data. While cached, a block is in two rings."""

    _fields_ = (
        *_words("class_next", "class_previous", "age_next", "age_previous"),
        *_words("capacity", "base", "mapped"),  # `mapped` bytes at `base`; 0 if from the C heap
    )


class State(ctypes.Structure):
    """A pool. It starts with NumPy's PyDataMem_Handler, and is that handler's context too."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *_words("context", "on_malloc", "on_calloc", "on_realloc", "on_free"),
        *_words(*COUNTERS, "cap", "lock"),  # `lock` is the address of the lock word
        *_words("obtain", "evict", "wipe", "clear"),  # kernels
        # Cached machine code can name no symbol, so it calls the C library by address.
        *_words(*C_FUNCTIONS, "holds_gil"),
        *_words("page", "protection", "map_flags", "huge_advice", "discard_advice"),
        ("capsule_name", ctypes.c_char * 16),
        ("by_age", Link),
        ("by_class", Link * CLASSES),
    )


HEADER = ctypes.sizeof(Block)
LINK = ctypes.sizeof(Link)
AGE_LINK = Block.age_next.offset
BY_AGE = State.by_age.offset
BY_CLASS = State.by_class.offset
FIRST_COUNTER = State.hits.offset
