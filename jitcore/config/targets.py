"""The runtimes that a model can be prepared for. A new target is a row.

docs/targets.md gives each row's sources, and says which were run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

# The opset from which onnxruntime has no kernel for an operator that it runs in earlier opsets.
# tests/targets/test_table.py holds this to the installed build.
_KERNELS_END = {
    "GlobalLpPool": 22,
    "MaxRoiPool": 22,
    "Multinomial": 22,
    "RandomNormal": 22,
    "RandomNormalLike": 22,
    "RandomUniform": 22,
    "RandomUniformLike": 22,
    "RoiAlign": 22,
}
_KERNELS_END_BEFORE_1_25 = {"LpNormalization": 22}


@dataclass(frozen=True)
class Target:
    """What a runtime loads, and which encodings it runs well."""

    name: str
    runtime: str
    max_opset: int
    """jitcore never raises a model's opset past this."""
    integer_matmul: bool
    """Whether DequantizeLinear before MatMul becomes one kernel that is known to be fast."""
    slow_operators: tuple[str, ...] = ()
    """Fused operators that run slower there than their parts."""
    missing_formats: tuple[str, ...] = ()
    """Weight formats whose type the runtime is built without."""
    kernels_end: Mapping[str, int] = field(default_factory=_KERNELS_END.copy, hash=False)
    """For the operators that it does not run in every opset, the first opset without them."""

    def as_of(self, version: str | None) -> "Target":
        """This target in a version of onnxruntime. The table describes 1.25 and later."""
        if version is None or tuple(map(int, version.split(".")[:2])) >= (1, 25):
            return self
        return replace(self, kernels_end={**self.kernels_end, **_KERNELS_END_BEFORE_1_25})

    def runs(self, op_type: str, opset: int) -> bool:
        """Whether it has a kernel for an operator that ONNX defines in this opset."""
        return op_type not in self.kernels_end or opset < self.kernels_end[op_type]

    def runs_well(self, op_type: str, opset: int) -> bool:
        """Whether a fused operator is worth building for it."""
        return self.runs(op_type, opset) and op_type not in self.slow_operators


_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "mxfp8")

TARGETS = {
    target.name: target
    for target in (
        # 25 has the 2-bit types, the newest that an encoding needs.
        Target("cpu", "onnxruntime, CPU provider", 25, integer_matmul=True),
        # 23 has Attention and RotaryEmbedding, the newest fused operators.
        Target("gpu", "onnxruntime, CUDA provider", 23, integer_matmul=False),
        # 21 has int4 and blocks, and loads in onnxruntime 1.18: apps ship old runtimes.
        Target(
            "mobile",
            "onnxruntime on Android and iOS",
            21,
            integer_matmul=True,
            missing_formats=_FLOAT8,  # Android builds leave these types out
        ),
        Target("edge", "onnxruntime on small Linux boards", 21, integer_matmul=True),
        Target("wasm", "onnxruntime-web, WebAssembly", 21, integer_matmul=False),
    )
}
