"""Reading settings from a JSON or TOML file."""

import codecs
import json
import tomllib
from pathlib import Path
from typing import Any

from jitcore.errors import InvalidValue


def read_settings(path: Path) -> dict[str, Any]:
    """Return the keys of a config file, or the plan or config inside a saved report."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InvalidValue(f"Cannot read the config file {path}: {error.strerror}.") from error
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        settings = json.loads(text) if is_json else tomllib.loads(text)
    except ValueError as error:
        raise InvalidValue(f"The config file {path} is not valid JSON or TOML: {error}.") from error
    if isinstance(settings, dict) and "applied_passes" in settings:
        settings = settings.get("plan") or settings.get("config")
    if not isinstance(settings, dict):
        raise InvalidValue(f'The config file {path} must hold keys, such as {{"level": 3}}.')
    return settings
