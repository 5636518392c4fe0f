"""ONNX and safetensors files: lazy reads, atomic writes."""
