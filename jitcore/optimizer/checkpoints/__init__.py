"""Compressing safetensors checkpoints shard by shard, on one machine or on many."""

from jitcore.optimizer.checkpoints.job import optimize_checkpoint, why_not_on_checkpoints

__all__ = ["optimize_checkpoint", "why_not_on_checkpoints"]
