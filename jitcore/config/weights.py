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
    only_blocks: bool = False
    fixed_blocks: bool = False
    """Whether the block size is part of the format. Such formats have scales of one byte."""
    integer_matmul: bool = False
    """Whether onnxruntime has a matrix kernel that multiplies by its codes."""

    def takes(self, scaling: str | int) -> bool:
        """Whether it can have this granularity, or blocks of this size."""
        if self.granularity is None:
            return False
        if isinstance(scaling, str):
            return scaling == "block" or not self.only_blocks
        return scaling == self.block_size or not self.fixed_blocks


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
        WeightFormat("mxfp8", 8, 19, "block", only_blocks=True, fixed_blocks=True),
        # ONNX has a float4 type, but onnxruntime can neither cast nor dequantize it.
        WeightFormat("float4_e2m1fn", 4, None, "block"),
        WeightFormat("mxfp4", 4, None, "block", only_blocks=True, fixed_blocks=True),
        WeightFormat("nvfp4", 4, None, "block", 16, only_blocks=True, fixed_blocks=True),
        WeightFormat("nf4", 4, None, "block", 64, only_blocks=True),
    )
}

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
    return choose(what, given, (*WEIGHT_FORMATS, *also), _NICKNAMES)


def check_scaling(name: str, granularity: str | None, block_size: int | None, of: str = "") -> None:
    """Refuse a granularity or a block size that the format cannot have."""
    row = WEIGHT_FORMATS[name]
    for key, value in {"granularity": granularity, "block_size": block_size}.items():
        if value is not None and not row.takes(value):
            size = f" of {row.block_size}" if row.fixed_blocks else ""
            cause = f"always has blocks{size}" if row.granularity else "has no scales"
            fit = [other.name for other in WEIGHT_FORMATS.values() if other.takes(value)]
            raise InvalidValue(
                f"{name} {cause}, so {key}={value!r}{of} does not apply. Leave it out, or choose "
                f"from: {', '.join(fit)}."
            )


def check_integer_matmul(name: str) -> None:
    if not WEIGHT_FORMATS[name].integer_matmul:
        fit = [row.name for row in WEIGHT_FORMATS.values() if row.integer_matmul]
        raise InvalidValue(
            f"There is no integer MatMul for {name} weights. Leave integer_matmul out, or choose "
            f"from: {', '.join(fit)}."
        )
