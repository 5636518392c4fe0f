"""Pass, the registry of passes, and the five that are built in."""

from jitcore.passes.base import Model, Pass
from jitcore.passes.registry import get_pass, register_pass, registered_passes

__all__ = ["Model", "Pass", "get_pass", "register_pass", "registered_passes"]
