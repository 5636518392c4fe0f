"""Config: the validated, frozen description of what to make."""

import math
import numbers
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from jitcore.config.choices import choose
from jitcore.config.presets import PRESETS
from jitcore.config.targets import TARGETS
from jitcore.config.weights import (
    check_integer_matmul,
    check_scale_type,
    check_scaling,
    choose_format,
)
from jitcore.errors import InvalidType, InvalidValue

SCHEMA_VERSION = 1
SWITCHES = (
    "constant_folding",
    "dead_code_elimination",
    "operator_fusion",
    "layout_optimization",
    "weight_compression",
)
GRANULARITIES = ("tensor", "channel", "block")
METRICS = ("rel_l2", "kl", "top1")
ACTIVATIONS = ("dynamic", "static")

# Naming one of these settings asks for compression.
_LOSSY_REQUESTS = ("weights", "max_error", "activations", "overrides")
# For these, None (JSON's null) means the same as leaving the key out.
_EMPTY_BY_DEFAULT = ("preset", "exclude", "overrides", "input_shapes", "skip")
# Stands for a switch that the caller left out, whose default depends on the other settings.
_UNSET: Any = object()


@dataclass(frozen=True, kw_only=True)
class Config:
    """What the optimizer should make. docs/optimizing.md describes every setting.

    `Config()` cleans the graph and keeps the weights. Naming `weights`, `max_error`,
    `activations` or `overrides` switches compression on.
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
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    max_error: float | None = None
    metric: str | Callable[[dict[str, Any], dict[str, Any]], float] = "rel_l2"
    activations: str | None = None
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
        settings["overrides"] = {name: dict(given) for name, given in self.overrides.items()}
        if callable(self.metric):
            settings["metric"] = f"the function {getattr(self.metric, '__name__', '')}".strip()
        return {"schema_version": SCHEMA_VERSION, **settings}

    def _requests(self) -> list[str]:
        return [name for name in _LOSSY_REQUESTS if getattr(self, name) not in (None, {})]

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
            values["weights"] = choose_format("weight format", self.weights)
        if self.granularity is not None:
            values["granularity"] = choose("granularity", self.granularity, GRANULARITIES)
        if self.block_size is not None:
            values["block_size"] = _whole("block_size", self.block_size, 2, 2**31 - 1)
        if self.integer_matmul is not None:
            _flag("integer_matmul", self.integer_matmul)
        values["overrides"] = _overrides(self.overrides)
        if self.max_error is not None:
            values["max_error"] = _budget(self.max_error)
        if not callable(self.metric):
            values["metric"] = choose("metric", self.metric, METRICS)
        if self.activations is not None:
            values["activations"] = choose("kind of activations", self.activations, ACTIVATIONS)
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
                        f"Naming {request} asks for compression, which "
                        f"{refusal} forbids. Leave one of them out."
                    )
        if self.block_size is not None and self.granularity not in (None, "block"):
            raise InvalidValue(
                f"block_size={self.block_size} implies blocks, but granularity is "
                f"{self.granularity!r}. Leave one of them out."
            )
        if self.weights is not None:
            check_scaling(self.weights, self.granularity, self.block_size)
            if self.integer_matmul:
                check_integer_matmul(self.weights)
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
        if any(layer.get(name) not in (None, {}) for name in _LOSSY_REQUESTS):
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
    layer: dict[str, Any] = {}
    for spelling, value in given.items():
        if (key := choose("config key", spelling, keys)) in layer:
            raise InvalidValue(f"The config key {key!r} is given twice. Keep one.")
        layer[key] = value
    for key in _EMPTY_BY_DEFAULT:
        if layer.get(key) is None:
            layer.pop(key, None)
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
    return {name: _shape(name, dims) for name, dims in value.items()}


def _shape(name: str, dims: Iterable[object]) -> tuple[int, ...]:
    """Numbers, or text such as "1,3,224,224" or "1x3x224x224"."""
    if isinstance(dims, str):
        sizes = re.split(r"\s*[,xX\N{MULTIPLICATION SIGN}]\s*|\s+", dims.strip("[](), "))
        if not all(size.isdecimal() for size in sizes):
            raise InvalidValue(
                f"The shape of input {name!r} must be like 1,3,224,224 or 1x3x224x224, with a "
                f"number for every axis, not {dims!r}."
            )
        dims = map(int, sizes)
    return tuple(_whole(f"A dimension of input {name!r}", dim, 0, 2**63 - 1) for dim in dims)


def _budget(value: object) -> float:
    """A number, or text such as "0.05" or "5%"."""
    if isinstance(value, str):
        try:
            value = float(value.strip().removesuffix("%")) / (100 if "%" in value else 1)
        except ValueError:
            raise InvalidValue(f"max_error must be like 0.05 or 5%, not {value!r}.") from None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidType(f"max_error must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise InvalidValue(f"max_error must be finite and not negative, not {value}.")
    return float(value)


def _overrides(value: object) -> dict[str, dict[str, Any]]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise InvalidType(f"overrides must be like {{'tensor name': 'int8'}}, not {value!r}.")
    return {name: _override(name, given) for name, given in value.items()}


def _is_rest_of_name(entry: tuple[object, object]) -> bool:
    """TOML reads the unquoted a.b.weight as nested tables."""
    return entry[0] in ("weight", "bias") or isinstance(entry[1], Mapping)


def _override(name: str, given: object) -> dict[str, Any]:
    allowed = {
        "granularity": GRANULARITIES,
        "scales": ("float32", "float16"),
        "activations": ACTIVATIONS,
    }
    result: dict[str, Any] = {"weights": "int8"}
    if isinstance(given, Mapping) and any(map(_is_rest_of_name, given.items())):
        raise InvalidValue(
            f"The override of {name!r} has the keys {list(given)}, and takes weights, "
            f"{', '.join(allowed)} and block_size. In TOML, put a tensor name with dots in quotes: "
            '"fc.weight" = "int8".'
        )
    for spelling, value in (given if isinstance(given, Mapping) else {"weights": given}).items():
        key = choose(f"key for {name!r}", spelling, ["weights", *allowed, "block_size"])
        if key == "block_size" and value is not None:
            result[key] = _whole(f"block_size of {name!r}", value, 2, 2**31 - 1)
        elif key == "weights":
            result[key] = choose_format(f"weights for {name!r}:", value, "float")
        elif value is not None:
            result[key] = choose(f"{key} for {name!r}:", value, allowed[key])
    if "block_size" in result and result.get("granularity", "block") != "block":
        raise InvalidValue(f"The block_size of {name!r} implies blocks. Leave its granularity out.")
    if (format := result["weights"]) != "float":
        check_scaling(format, result.get("granularity"), result.get("block_size"), f" of {name!r}")
        if "scales" in result:
            check_scale_type(format, f" of {name!r}")
    if "activations" in result and (result["weights"] != "int8" or "block_size" in result):
        raise InvalidValue(
            f"The activations of {name!r} need int8 weights with a scale per channel."
        )
    return result


def named_formats(config: Config) -> list[str]:
    """The formats that `weights` and the overrides ask for."""
    named = (config.weights, *(given["weights"] for given in config.overrides.values()))
    return [format for format in named if format not in (None, "float")]


def needs_samples(config: Config) -> str | None:
    """Why these settings cannot do without real samples."""
    if config.max_error is not None:
        return (
            "An error budget needs real samples: a model's error on generated inputs says little "
            "about its error in use."
        )
    modes = [config.activations, *(given.get("activations") for given in config.overrides.values())]
    return (
        "Static activations need real samples, to find their ranges." if "static" in modes else None
    )
