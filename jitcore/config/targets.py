"""The runtimes that a model can be prepared for. A new target is a row."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """What a runtime loads, and which encodings it runs well."""

    name: str
    runtime: str
    max_opset: int
    """jitcore never raises a model's opset past this."""
    integer_matmul: tuple[str, ...]
    """Weight formats for which DequantizeLinear before MatMul becomes one fast kernel."""


TARGETS = {
    target.name: target
    for target in (
        Target("cpu", "onnxruntime, CPU provider", 25, ("int8", "int4")),
        Target("gpu", "onnxruntime, CUDA provider", 23, ()),
        Target("mobile", "onnxruntime on Android and iOS", 21, ("int8", "int4")),
        Target("edge", "onnxruntime on small Linux boards", 21, ("int8", "int4")),
        Target("wasm", "onnxruntime-web, WebAssembly", 21, ()),
    )
}
