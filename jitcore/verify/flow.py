# ruff: noqa
# mypy: ignore-errors
from jitcore.graph.dataflow import DataFlow as Flow
