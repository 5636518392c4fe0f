"""ONNX and safetensors files: lazy reads, atomic writes, the model hub."""
