"""Listing a folder of samples, for the readers."""

import os
import re
from pathlib import Path

from jitcore.errors import InvalidValue


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 - is_dir() raises where access is denied


def visible_entries(folder: Path) -> list[Path]:
    """List what is not hidden, in natural order: 2 comes before 10."""

    def natural(entry: Path) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]+)", entry.stem.casefold())
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], entry.name

    try:
        return sorted((e for e in folder.iterdir() if not e.name.startswith(".")), key=natural)
    except OSError as error:
        raise InvalidValue(
            f"cannot list the samples in {folder}: {error.strerror}; check its permissions"
        ) from error
