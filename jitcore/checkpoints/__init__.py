"""Compressing a safetensors checkpoint, tensor by tensor."""
