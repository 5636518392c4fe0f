"""The presets, each as its differences from `Config()`."""

from typing import Any

_COMPRESSED = {"weight_compression": True, "preserve_precision": False}

PRESETS: dict[str, dict[str, Any]] = {
    "cpu": {"target": "cpu", "weight_compression": True},
    "gpu": {"target": "gpu", "level": 3},
    "mobile": {"target": "mobile", "level": 3, **_COMPRESSED},
    "edge": {"target": "edge", "level": 3, "layout_optimization": False, **_COMPRESSED},
    "wasm": {
        "target": "wasm",
        "operator_fusion": False,
        "layout_optimization": False,
        "weight_compression": True,
    },
}
