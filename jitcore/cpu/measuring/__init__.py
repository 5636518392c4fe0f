"""Summaries of large float arrays, each in one pass and without temporaries."""

from jitcore.cpu.measuring.launch import extremes, rounding_sums, sums_of_squares

__all__ = ["extremes", "rounding_sums", "sums_of_squares"]
