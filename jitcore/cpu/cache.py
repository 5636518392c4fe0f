"""Compiled CPU kernels on disk. An entry is named by all that its code depends on."""

import hashlib
from pathlib import Path

from jitcore.support import diskcache


class KernelCache:
    """The kernels of the package in one folder, as its sources are when this is made."""

    def __init__(self, package: Path) -> None:
        self._package = package
        self._sources = self._digest()

    def _digest(self) -> bytes | None:
        """A digest of every file that a kernel can be built from. None if they cannot be read."""
        formats = self._package.parent / "formats"
        patterns = (self._package, "*.py"), (self._package, "[!_]*/*.py"), (formats, "*.py")
        files = sorted(file for folder, pattern in patterns for file in folder.glob(pattern))
        try:
            sources = b"".join(file.read_bytes() for file in files)
        except OSError:
            return None
        return hashlib.sha256(sources).digest() if files else None

    def _file_name(self, name: str, target: str) -> str | None:
        if self._sources is None:
            return None
        return f"{name}.{hashlib.sha256(self._sources + target.encode()).hexdigest()[:20]}.kernel"

    def read(self, name: str, target: str) -> bytes | None:
        """What `write` stored for this name and target from the same sources, if it is whole."""
        file_name = self._file_name(name, target)
        return None if file_name is None else diskcache.read(self._package, file_name)

    def write(self, name: str, target: str, payload: bytes) -> None:
        """Store `payload`, if any directory takes it."""
        file_name = self._file_name(name, target)
        # After an edit or an upgrade under a running process, its code may be of either version.
        if file_name is not None and self._digest() == self._sources:
            diskcache.write(self._package, file_name, payload)
