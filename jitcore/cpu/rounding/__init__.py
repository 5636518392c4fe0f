"""The inner loops of calibrated rounding."""

from jitcore.cpu.rounding.launch import round_rows, search_scales

__all__ = ["round_rows", "search_scales"]
