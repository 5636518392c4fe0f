"""The JSON view: records as the plain types that JSON holds."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from jitcore.config import Config


def plain_fields(record: Any) -> dict[str, Any]:
    """A dataclass as a dict that shares nothing with it."""
    return {item.name: plain(getattr(record, item.name)) for item in fields(record)}


def plain(value: Any) -> Any:
    if isinstance(value, str):
        return str(value)  # a Finding becomes its sentence
    if isinstance(value, Config):
        return plain(value.to_dict())
    if is_dataclass(value):
        return plain_fields(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value
