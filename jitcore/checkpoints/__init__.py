"""Compressing a safetensors checkpoint, tensor by tensor."""

from jitcore.checkpoints.job import CompressedCheckpoint, compress_checkpoint

__all__ = ["CompressedCheckpoint", "compress_checkpoint"]
