"""Compiled CPU kernels on disk. An entry is named by all that its code depends on."""

import hashlib
from pathlib import Path

from jitcore.support import diskcache

_PACKAGE = Path(__file__).parent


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


def read(name: str, target: str) -> bytes | None:
    """What `write` stored for this name and target, if it is whole and the sources are the same."""
    file_name = _file_name(name, target)
    return None if file_name is None else diskcache.read(_PACKAGE, file_name)


def write(name: str, target: str, payload: bytes) -> None:
    """Store `payload`, if any directory takes it."""
    # After an edit or an upgrade under a running process, its code may be of either version.
    family, file_name = _family(name), _file_name(name, target)
    if file_name is not None and _source_digest(family) == _sources[family]:
        diskcache.write(_PACKAGE, file_name, payload)
