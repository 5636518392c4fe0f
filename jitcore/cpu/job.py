"""The argument that every kernel takes."""

import ctypes
from typing import Any

# Working memory, an entry for each group from `first_group` on, with its size in bytes.
RANGE_SCRATCH = {"high": 4, "low": 4}
BYTE_SCALE_SCRATCH = RANGE_SCRATCH | {"trial": 4}
SEARCH_SCRATCH = BYTE_SCALE_SCRATCH | {"error": 8, "best": 8, "base": 4, "unit": 4, "ratio": 4}

FULL_PACE = 4

_FIELDS = (
    # Addresses. `zero` is 0 where there are no zero points.
    *("values", "codes", "scale", "zero"),
    # The layout; see formats.Layout.
    *("length", "inner", "block", "blocks", "period"),
    "tensor_scale",  # the bits of a float32, which is 1 where the format has none
    # At element i a sweep prefetches element `lead + ahead + i * pace / FULL_PACE`.
    *("lead", "ahead", "pace"),
    "first_group",
)
# Kernels change fields near the middle only, so threads' jobs can lie side by side.
_LATER_FIELDS = (
    # The stages to run, and how many slabs go through all of them at a time.
    *("program", "stages", "tile"),
    "group_size",
    *SEARCH_SCRATCH,
)


def words(*names: str) -> tuple[tuple[str, Any], ...]:
    """Fields of a structure that hold an integer or an address each."""
    return tuple((name, ctypes.c_int64) for name in names)


class Job(ctypes.Structure):
    """One thread's view of a call. It holds bare addresses: the caller keeps the arrays alive."""

    _fields_ = (*words(*_FIELDS), ("offset", ctypes.c_double), *words(*_LATER_FIELDS))


class Stage(ctypes.Structure):
    """A kernel in a program. It runs over a range of elements, or else over a range of groups."""

    _fields_ = (
        ("address", ctypes.c_int64),
        ("over_elements", ctypes.c_int64),
        ("offset", ctypes.c_double),
        ("pace", ctypes.c_int64),  # its share of fetching the next tile, out of FULL_PACE
    )
