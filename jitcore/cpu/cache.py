"""Compiled kernels on disk. Any failure here costs a compilation and nothing else.

An entry is named by all that its code depends on, is replaced atomically, and carries a checksum.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

_PACKAGE = Path(__file__).parent
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directories() -> list[Path]:
    """Where entries may be, in the order of preference."""
    if chosen := os.environ.get("JITCORE_CACHE_DIR"):
        return [Path(chosen)]
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen) / "jitcore"]
    found = [_PACKAGE / "__pycache__"]
    with suppress(RuntimeError):  # no home directory
        base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
        found.append((Path(base) if base else Path.home() / ".cache") / "jitcore")
    return found


def _source_digest(family: str) -> bytes | None:
    """A digest of every file that a kernel can be built from, or None if they cannot be read.

    A family of kernels is a subpackage, which uses this package's modules and no other family's.
    """
    digest = hashlib.sha256()
    folders = {_PACKAGE, _PACKAGE / family, _PACKAGE.parent / "formats"}
    files = sorted(file for folder in folders for file in folder.glob("*.py"))
    try:
        for file in files:
            digest.update(file.read_bytes())
    except OSError:
        return None
    return digest.digest() if files else None


_FAMILIES = ["", *(marker.parent.name for marker in _PACKAGE.glob("*/__init__.py"))]
_sources = {family: _source_digest(family) for family in _FAMILIES}


def _family(name: str) -> str:
    first = name.partition(".")[0]
    return first if first in _sources else ""


def _file_name(name: str, target: str) -> str | None:
    if (sources := _sources[_family(name)]) is None:
        return None
    return f"{name}.{hashlib.sha256(sources + target.encode()).hexdigest()[:20]}.kernel"


def _checksum(file_name: str, payload: bytes) -> bytes:
    return hashlib.sha256(file_name.encode() + payload).digest()


def read(name: str, target: str) -> bytes | None:
    """What `write` stored for this name and target, if it is whole and the sources are the same."""
    if (file_name := _file_name(name, target)) is None:
        return None
    for directory in directories():
        with suppress(OSError):
            content = (directory / file_name).read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _checksum(file_name, payload):
                return payload
    return None


def write(name: str, target: str, payload: bytes) -> None:
    """Store `payload` in the first directory that takes it, if any does."""
    # After an edit or an upgrade under a running process, its code may be of either version.
    family, file_name = _family(name), _file_name(name, target)
    if file_name is None or _source_digest(family) != _sources[family]:
        return
    for directory in directories():
        partial = directory / f"{file_name}.{os.urandom(8).hex()}"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_checksum(file_name, payload) + payload)
            partial.replace(directory / file_name)
        except OSError:
            with suppress(OSError):
                partial.unlink()
        else:
            return
