"""The settings that go with each format of weights. They all follow from its row of the table."""

import functools
from collections.abc import Callable

from jitcore.config.choices import choose
from jitcore.errors import InvalidValue
from jitcore.formats import ALL_FORMATS, Format

DEFAULT_BLOCK_SIZE = 32

# What other tools call these formats.
_NICKNAMES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("8", "8bit", "i8", "q8", "q8_0", "qint8"), "int8"),
    **dict.fromkeys(("4", "4bit", "i4", "q4", "q4_0", "qint4"), "int4"),
    **dict.fromkeys(("fp8", "float8", "e4m3", "fp8_e4m3"), "float8_e4m3fn"),
    **dict.fromkeys(("e5m2", "fp8_e5m2"), "float8_e5m2"),
    **dict.fromkeys(("fp4", "float4", "e2m1"), "float4_e2m1fn"),
}


def choose_format(what: str, given: object, *also: str) -> str:
    return choose(what, given, (*ALL_FORMATS, *also), _NICKNAMES)


def default_granularity(row: Format) -> str | None:
    if not row.has_scales:
        return None
    return "block" if row.bits < 8 or row.block_size else "channel"


def has_integer_matmul(row: Format) -> bool:
    """Whether onnxruntime has a matrix kernel that multiplies by its codes."""
    return row.codec == "integer" and row.bits <= 8


def has_weighted_search(row: Format) -> bool:
    """Whether its scales can be searched by the importance of inputs, and stored as float16."""
    return row.codec == "integer" and row.signed and row.bits <= 8


def check_scaling(name: str, granularity: str | None, block_size: int | None, of: str = "") -> None:
    """Refuse a granularity or a block size that the format cannot have."""
    row = ALL_FORMATS[name]
    for key, value in {"granularity": granularity, "block_size": block_size}.items():
        if value is not None and not _takes(value, row):
            size = f" of {row.block_size}" if row.has_byte_scales else ""
            cause = f"always has blocks{size}" if row.has_scales else "has no scales"
            raise InvalidValue(
                f"{name} {cause}, so {key}={value!r}{of} does not apply. Leave it out, or choose "
                f"from: {_formats_that(functools.partial(_takes, value))}."
            )


def _takes(scaling: str | int, row: Format) -> bool:
    """Whether the format can have this granularity, or blocks of this size."""
    if not row.has_scales:
        return False
    if isinstance(scaling, str):
        return scaling == "block" or row.block_size is None
    return scaling == row.block_size or not row.has_byte_scales


def check_integer_matmul(name: str) -> None:
    if not has_integer_matmul(ALL_FORMATS[name]):
        raise InvalidValue(
            f"There is no integer MatMul for {name} weights. Leave integer_matmul out, or choose "
            f"from: {_formats_that(has_integer_matmul)}."
        )


def check_scale_type(name: str, of: str) -> None:
    if not has_weighted_search(ALL_FORMATS[name]):
        raise InvalidValue(
            f"The scales{of} have a choice of type only with "
            f"{_formats_that(has_weighted_search)} weights, not {name}. Leave scales out."
        )


def _formats_that(fit: Callable[[Format], bool]) -> str:
    return ", ".join(name for name, row in ALL_FORMATS.items() if fit(row))
