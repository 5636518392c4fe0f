# ruff: noqa
# mypy: ignore-errors
from jitcore.samples import *
from jitcore.support.text import bracketed, counted
