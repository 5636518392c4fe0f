"""The formats that weights can be stored in, and the settings that go with each."""

from dataclasses import dataclass

from jitcore.config.choices import choose
from jitcore.errors import InvalidValue

DEFAULT_BLOCK_SIZE = 32
SEARCHED_FORMATS = ("int8", "int4", "int2")
"""The optimizer has its own search for their scales, which can also give float16 ones."""


@dataclass(frozen=True)
class WeightFormat:
    """How the optimizer uses a number format."""

    name: str
    bits: int
    opset: int | None
    """The oldest opset whose Cast takes its type. None where its codes are held in plain bytes."""
    granularity: str | None = "channel"
    """The default. None for a format that has no scales."""
    block_size: int = DEFAULT_BLOCK_SIZE
    fixed_blocks: bool = False
    integer_matmul: bool = False
    """Whether onnxruntime has a matrix kernel that multiplies by its codes."""


WEIGHT_FORMATS = {
    row.name: row
    for row in (
        WeightFormat("float16", 16, 0, granularity=None),
        WeightFormat("bfloat16", 16, 13, granularity=None),
        WeightFormat("int16", 16, 0),
        WeightFormat("uint16", 16, 0),
        WeightFormat("int8", 8, 0, integer_matmul=True),
        WeightFormat("uint8", 8, 0, integer_matmul=True),
        WeightFormat("int4", 4, 21, "block", integer_matmul=True),
        WeightFormat("uint4", 4, 21, "block", integer_matmul=True),
        WeightFormat("int2", 2, 25, "block", integer_matmul=True),
        WeightFormat("uint2", 2, 25, "block", integer_matmul=True),
        WeightFormat("float8_e4m3fn", 8, 19),
        WeightFormat("float8_e4m3fnuz", 8, 19),
        WeightFormat("float8_e5m2", 8, 19),
        WeightFormat("float8_e5m2fnuz", 8, 19),
        WeightFormat("mxfp8", 8, 19, "block", fixed_blocks=True),
        # ONNX has a float4 type, but onnxruntime can neither cast nor dequantize it.
        WeightFormat("float4_e2m1fn", 4, None, "block"),
        WeightFormat("mxfp4", 4, None, "block", fixed_blocks=True),
        WeightFormat("nvfp4", 4, None, "block", 16, fixed_blocks=True),
        WeightFormat("nf4", 4, None, "block", 64),
    )
}

# What other tools call these formats.
_NICKNAMES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("fp8", "float8", "e4m3", "fp8_e4m3"), "float8_e4m3fn"),
    **dict.fromkeys(("e5m2", "fp8_e5m2"), "float8_e5m2"),
    **dict.fromkeys(("fp4", "float4", "e2m1"), "float4_e2m1fn"),
}


def choose_format(what: str, given: object, *also: str) -> str:
    return choose(what, given, (*WEIGHT_FORMATS, *also), _NICKNAMES)


def check_scaling(name: str, granularity: str | None, block_size: int | None, of: str = "") -> None:
    """Refuse a granularity or a block size that the format cannot have."""
    row = WEIGHT_FORMATS[name]
    given = {"granularity": granularity, "block_size": block_size}
    if row.granularity is None:
        cause = "has no scales"
    elif row.fixed_blocks:
        cause = f"always has blocks of {row.block_size}"
        fixed = {"granularity": "block", "block_size": row.block_size}
        given = {key: value for key, value in given.items() if value != fixed[key]}
    else:
        return
    for key, value in given.items():
        if value is not None:
            free = [
                other.name
                for other in WEIGHT_FORMATS.values()
                if other.granularity and not other.fixed_blocks
            ]
            raise InvalidValue(
                f"{name} {cause}, so {key}={value!r}{of} does not apply. Leave it out, or choose "
                f"from: {', '.join(free)}."
            )


def check_integer_matmul(name: str) -> None:
    if not WEIGHT_FORMATS[name].integer_matmul:
        fit = [row.name for row in WEIGHT_FORMATS.values() if row.integer_matmul]
        raise InvalidValue(
            f"There is no integer MatMul for {name} weights. Leave integer_matmul out, or choose "
            f"from: {', '.join(fit)}."
        )
