"""Other ONNX tools at their defaults, as commands: `python bench/peers.py TOOL MODEL OUT`.

Each imports only what it needs, since the whole process is measured.
"""

import sys


def slim(source: str, target: str) -> None:
    """onnxslim."""
    import onnxslim

    onnxslim.slim(source, target)


def simplify(source: str, target: str) -> None:
    """onnxsim."""
    import onnx
    import onnxsim

    onnx.save(onnxsim.simplify(source)[0], target)


def script(source: str, target: str) -> None:
    """onnxscript's optimizer."""
    import onnx_ir
    import onnxscript.optimizer

    onnx_ir.save(onnxscript.optimizer.optimize(onnx_ir.load(source)), target)


def basic(source: str, target: str) -> None:
    """onnxruntime's basic level, the highest that writes standard ONNX."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = target
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def dynamic(source: str, target: str) -> None:
    """onnxruntime's dynamic quantizer, with a scale per channel as in the mobile preset."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, per_channel=True)


TOOLS = {tool.__name__: tool for tool in (slim, simplify, script, basic, dynamic)}

if __name__ == "__main__":
    TOOLS[sys.argv[1]](*sys.argv[2:])
