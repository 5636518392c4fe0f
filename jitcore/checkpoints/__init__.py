"""Compressing a safetensors checkpoint, tensor by tensor. `job` is the place to start."""
