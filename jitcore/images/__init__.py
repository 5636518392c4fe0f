"""Turning uint8 images into a model's input."""

from jitcore.images.functions import to_float

__all__ = ["to_float"]
