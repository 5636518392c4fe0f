"""The limits that a container puts on this process, from Linux control groups v1 and v2."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cpu_limits(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> Iterator[int]:
    """Every limit on the number of CPUs, rounded up."""
    for group in _groups("cpu", membership):
        version_2 = [root / group / "cpu.max"]
        version_1 = [root / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            with suppress(OSError, ValueError):  # no limit is spelled "max" or -1
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def memory_limits(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> Iterator[int]:
    """Every limit on memory, in bytes."""
    for group in _groups("memory", membership):
        version_2 = root / group / "memory.max", root / group / "memory.high"
        for file in (*version_2, root / "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # no limit is spelled "max"
                yield int(file.read_text())


def _groups(controller: str, membership: Path) -> set[Path]:
    """This process's groups and their ancestors, whose limits apply too, relative to the root."""
    groups = {Path()}
    with suppress(OSError):
        for line in membership.read_text(errors="replace").splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    return groups
