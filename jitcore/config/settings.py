"""Config: the validated, frozen description of what to make."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from jitcore.config.choices import choose
from jitcore.config.presets import PRESETS
from jitcore.config.targets import TARGETS
from jitcore.errors import InvalidType, InvalidValue

SCHEMA_VERSION = 1
SWITCHES = (
    "constant_folding",
    "dead_code_elimination",
    "operator_fusion",
    "layout_optimization",
    "weight_compression",
)
WEIGHT_FORMATS = ("int8", "int4")
GRANULARITIES = ("tensor", "channel", "block")
DEFAULT_BLOCK_SIZE = 32

# Naming one of these settings asks for compression.
_LOSSY_REQUESTS = ("weights",)
# Stands for a switch that the caller left out, whose default depends on the other settings.
_UNSET: Any = object()


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the optimizer should make. docs/optimizing.md describes every setting.

    `Config()` cleans the graph and keeps the weights. Naming `weights` switches compression on.
    """

    constant_folding: bool = True
    dead_code_elimination: bool = True
    operator_fusion: bool = True
    layout_optimization: bool = True
    weight_compression: bool = _UNSET
    target: str = "cpu"
    level: int = 2
    preserve_precision: bool = _UNSET
    weights: str | None = None
    granularity: str | None = None
    block_size: int | None = None
    integer_matmul: bool | None = None
    min_elements: int = 1024
    min_rank: int = 2
    exclude: Sequence[str] = ()
    opset: int | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict, hash=False)
    skip: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, value in self._normalized().items():
            object.__setattr__(self, name, value)
        self._check_combinations()

    @classmethod
    def preset(cls, name: str, **settings: Any) -> Self:
        """Return the preset cpu, gpu, mobile, edge or wasm, with `settings` laid over it."""
        return cls.from_dict({"preset": name, **settings})

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Rebuild a Config from `to_dict()`, or from some of its keys and an optional "preset"."""
        return cls(**layered(settings))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as plain JSON values."""
        settings = {item.name: getattr(self, item.name) for item in fields(self)}
        settings["exclude"], settings["skip"] = list(self.exclude), list(self.skip)
        settings["input_shapes"] = {name: list(dims) for name, dims in self.input_shapes.items()}
        return {"schema_version": SCHEMA_VERSION, **settings}

    def _requests(self) -> list[str]:
        return [name for name in _LOSSY_REQUESTS if getattr(self, name) is not None]

    def _normalized(self) -> dict[str, Any]:
        lossy = bool(self._requests())
        defaults = {"weight_compression": lossy, "preserve_precision": not lossy}
        values: dict[str, Any] = {}
        for name in (*SWITCHES, "preserve_precision"):
            given = getattr(self, name)
            values[name] = defaults[name] if given is _UNSET else _flag(name, given)
        values["target"] = choose("target", self.target, TARGETS)
        values["level"] = _whole("level", self.level, 0, 3)
        values["min_elements"] = _whole("min_elements", self.min_elements, 0)
        values["min_rank"] = _whole("min_rank", self.min_rank, 0)
        values["exclude"] = _texts("exclude", self.exclude)
        values["skip"] = _texts("skip", self.skip)
        values["input_shapes"] = _shapes(self.input_shapes)
        if self.weights is not None:
            values["weights"] = choose("weight format", self.weights, WEIGHT_FORMATS)
        if self.granularity is not None:
            values["granularity"] = choose("granularity", self.granularity, GRANULARITIES)
        if self.block_size is not None:
            values["block_size"] = _whole("block_size", self.block_size, 2, 2**31 - 1)
        if self.integer_matmul is not None:
            _flag("integer_matmul", self.integer_matmul)
        if self.opset is not None:
            values["opset"] = _whole("opset", self.opset, 7)
        return values

    def _check_combinations(self) -> None:
        refusals = {
            "preserve_precision=True": self.preserve_precision,
            "weight_compression=False": not self.weight_compression,
            "level 0": self.level == 0,
        }
        for request in self._requests():
            for refusal, applies in refusals.items():
                if applies:
                    raise InvalidValue(
                        f"{request}={getattr(self, request)!r} asks for compression, which "
                        f"{refusal} forbids. Leave one of them out."
                    )
        if self.block_size is not None and self.granularity not in (None, "block"):
            raise InvalidValue(
                f"block_size={self.block_size} implies blocks, but granularity is "
                f"{self.granularity!r}. Leave one of them out."
            )
        if self.level == 0 and (self.opset is not None or self.input_shapes):
            raise InvalidValue("Level 0 changes nothing. Use level 1 with opset or input_shapes.")
        ceiling = TARGETS[self.target].max_opset
        if self.opset is not None and self.opset > ceiling:
            raise InvalidValue(
                f"Opset {self.opset} is above {ceiling}, the newest for the {self.target} target. "
                "Choose a lower opset or another target."
            )


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge presets, files and flags into Config's arguments; a later layer wins.

    A layer that asks for compression also lifts an earlier layer's refusal of it.
    """
    merged: dict[str, Any] = {}
    for given in layers:
        layer = _known_keys(given)
        if "preset" in layer:
            merged = layered(merged, PRESETS[choose("preset", layer.pop("preset"), PRESETS)])
        if any(layer.get(name) is not None for name in _LOSSY_REQUESTS):
            merged.pop("weight_compression", None)
            merged.pop("preserve_precision", None)
        if layer.get("block_size") is not None:
            merged.pop("granularity", None)
        elif str(layer.get("granularity")).lower() in ("tensor", "channel"):
            merged.pop("block_size", None)
        merged |= layer
    return merged


def _known_keys(given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InvalidType(f"Settings must be a dict, not {type(given).__name__}.")
    keys = ["preset", "schema_version", *(item.name for item in fields(Config))]
    layer = {choose("config key", key, keys): value for key, value in given.items()}
    version = _whole("schema_version", layer.pop("schema_version", SCHEMA_VERSION), 1)
    if version > SCHEMA_VERSION:
        raise InvalidValue(
            f"This config has schema_version {version}, and this jitcore reads up to "
            f"{SCHEMA_VERSION}. Upgrade jitcore."
        )
    return layer


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidType(f"{name} must be True or False, not {value!r}.")
    return value


def _whole(name: str, value: Any, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidType(f"{name} must be a whole number, not {value!r}.")
    number = operator.index(value)
    if number < low or (high is not None and number > high):
        expected = f"at least {low}" if high is None else f"from {low} to {high}"
        raise InvalidValue(f"{name} must be {expected}, not {number}.")
    return number


def _texts(name: str, value: object) -> tuple[str, ...]:
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise InvalidType(f"{name} must be a string or a list of strings, not {value!r}.")
    return tuple(map(str, items))


def _shapes(value: object) -> dict[str, tuple[int, ...]]:
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str) and isinstance(dims, Iterable) for name, dims in value.items()
    ):
        raise InvalidType(f"input_shapes must be like {{'x': [1, 3, 224, 224]}}, not {value!r}.")
    return {
        name: tuple(_whole(f"A dimension of input {name!r}", dim, 0, 2**63 - 1) for dim in dims)
        for name, dims in value.items()
    }
