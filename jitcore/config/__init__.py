"""What to make: Config, its presets and the targets."""

from jitcore.config.files import read_settings
from jitcore.config.settings import PRESETS, SWITCHES, Config, layered, named_formats, needs_samples
from jitcore.config.targets import TARGETS, Target
from jitcore.config.values import choose

__all__ = [
    "PRESETS",
    "SWITCHES",
    "TARGETS",
    "Config",
    "Target",
    "choose",
    "layered",
    "named_formats",
    "needs_samples",
    "read_settings",
]
