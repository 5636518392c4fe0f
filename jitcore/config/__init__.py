"""What to make: Config, its presets and the targets."""

from jitcore.config.choices import choose
from jitcore.config.files import read_settings
from jitcore.config.presets import PRESETS
from jitcore.config.settings import SWITCHES, Config, layered, needs_samples
from jitcore.config.targets import TARGETS, Target
from jitcore.config.weights import WEIGHT_FORMATS

__all__ = [
    "PRESETS",
    "SWITCHES",
    "TARGETS",
    "WEIGHT_FORMATS",
    "Config",
    "Target",
    "choose",
    "layered",
    "needs_samples",
    "read_settings",
]
