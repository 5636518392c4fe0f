"""Compiled code on disk. A failure here only means that the code is compiled again.

An entry is replaced atomically, and carries a checksum.
"""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directories(package: Path) -> list[Path]:
    """Where the entries of the package in this folder may be, in the order of preference."""
    if chosen := os.environ.get("JITCORE_CACHE_DIR"):
        return [Path(chosen)]
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen) / "jitcore"]
    found = [package / "__pycache__"]
    with suppress(RuntimeError):  # no home directory
        base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
        found.append((Path(base) if base else Path.home() / ".cache") / "jitcore")
    return found


def _checksum(file_name: str, payload: bytes) -> bytes:
    return hashlib.sha256(file_name.encode() + payload).digest()


def read(package: Path, file_name: str) -> bytes | None:
    """What `write` stored under this name, if it is whole."""
    for directory in directories(package):
        with suppress(OSError):
            content = (directory / file_name).read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == _checksum(file_name, payload):
                return payload
    return None


def write(package: Path, file_name: str, payload: bytes) -> None:
    """Store `payload` in the first directory that takes it, if any does."""
    for directory in directories(package):
        partial = directory / f"{file_name}.{os.urandom(8).hex()}"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_checksum(file_name, payload) + payload)
            partial.replace(directory / file_name)
        except OSError:
            continue
        finally:
            with suppress(OSError):
                partial.unlink()
        return
