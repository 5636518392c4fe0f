"""The `pack-quantized` layout of compressed-tensors, which transformers loads."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitcore.checkpoints.architectures import (
    BARE_FILE_REMEDY,
    Architecture,
    is_expert,
    why_not_linear,
)
from jitcore.checkpoints.layouts import Encoded, Keys, nbytes
from jitcore.compress.scheme import NO_SMALLER, Scheme, TensorReport
from jitcore.compress.weights import NotAWeight
from jitcore.config import Config
from jitcore.errors import UnsupportedOperation
from jitcore.formats import FLOAT_TYPES, FORMATS, Array, pack
from jitcore.io.safetensors_file import Spec
from jitcore.io.tensors import Parts
from jitcore.quant import QuantizedTensor, dequantize, quantize

_FORMAT = "pack-quantized"
_SIGN_BITS = {"int8": 0x80, "int4": 0x88}  # flipping them adds half the range to each code
_STRATEGIES = {"tensor": "tensor", "channel": "channel", "block": "group"}


def check_formats(config: Config) -> None:
    asked = [config.weights, *(given["weights"] for given in config.overrides.values())]
    for format in asked:
        if format not in (None, "float", *_SIGN_BITS):
            raise UnsupportedOperation(
                f"A transformers folder takes int8 or int4 weights, not {format}. "
                f"{BARE_FILE_REMEDY}"
            )


def _check_experts(tensors: Iterable[TensorReport]) -> None:
    """transformers unpacks all experts by one scheme, and fails on any that is not packed."""
    experts = [t for t in tensors if is_expert(t.name) and t.name.endswith(".weight")]
    for tensor in experts:
        mixed = any(
            getattr(tensor, field) != getattr(experts[0], field)
            for field in ("format", "granularity", "block_size")
        )
        if tensor.reason or mixed:
            raise UnsupportedOperation(
                f"transformers needs all experts packed alike, but {tensor.name!r} is not "
                f"({tensor.reason or 'an override differs'}). Choose settings that cover them all."
            )


def finished_config(
    model_config: Mapping[str, Any], architecture: Architecture, tensors: Sequence[TensorReport]
) -> dict[str, Any]:
    """The output's config.json. Raises UnsupportedOperation if transformers would misread it."""
    _check_experts(tensors)
    entry = _quantization_config(architecture, tensors)
    is_uniform = len(entry["config_groups"]) == 1
    if not (architecture.loads_packed or is_uniform):
        raise UnsupportedOperation(
            f"transformers unpacks all of a {model_config.get('model_type')!r} model by one "
            "format. Leave out the overrides that give another, or set them to 'float'."
        )
    # `generate` calls an encoder directly, and so skips the hook that unpacks at the first call.
    if is_uniform and (model_config.get("is_encoder_decoder") or not architecture.loads_packed):
        entry["dequantize"] = True
    return {**model_config, "quantization_config": entry}


def loading_dtype(model_config: Mapping[str, Any]) -> str | None:
    """The type that transformers casts the scales to. Without one, it follows the tensors."""
    named = model_config.get("dtype") or model_config.get("torch_dtype")
    return str(named) if named in FLOAT_TYPES.values() else None


@dataclass(frozen=True)
class PackedLayout:
    """`NAME.weight` becomes `weight_packed`, `weight_scale` and `weight_shape`."""

    architecture: Architecture
    dtype: str | None

    def plan(self, name: str, spec: Spec, scheme: Scheme, config: Config) -> tuple[Scheme, Parts]:
        if len(spec.shape) != 2 or not self.architecture.locate(name):
            raise NotAWeight(why_not_linear(name, len(spec.shape)))
        (rows, width), block = spec.shape, scheme.block_size
        if block and width % block:
            raise NotAWeight(f"blocks of {block} do not divide its {width} inputs")
        scales = (1,) if scheme.granularity == "tensor" else (rows, width // (block or width))
        parts = Parts(
            {
                "packed": Spec(np.dtype(np.int32), (rows, -(-width * scheme.bits // 32))),
                "scale": Spec(self.loaded_as(spec.dtype), scales),
                "shape": np.array(spec.shape, np.int64),
            }
        )
        if nbytes(parts) >= spec.nbytes:
            raise NotAWeight(NO_SMALLER)
        return scheme, parts

    def encode(self, rows: Array, scheme: Scheme) -> Encoded:
        dtype = self.loaded_as(rows.dtype)
        rounded = scheme.round(rows, 0, 1)
        scale = _narrowed_scales(rounded.scale, dtype)
        if dtype.itemsize < 4:
            grouping: dict[str, Any] = {"axis": rounded.axis, "block_size": rounded.block_size}
            rounded = quantize(rows, scheme.format, scale=scale.astype(np.float32), **grouping)
        recovered = dequantize(rounded, dtype)
        return Encoded({"packed": _packed(rounded), "scale": scale}, recovered)

    def index(self, tensors: Mapping[str, Parts]) -> tuple[Keys, dict[str, str]]:
        keys = {
            (name, role): name if role == "array" else f"{name}_{role}"
            for name, parts in tensors.items()
            for role in parts.arrays
        }
        return keys, {"format": "pt"}

    def leaves_zeros_alone(self) -> bool:
        return False

    def loaded_as(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(self.dtype or dtype)


def _quantization_config(
    architecture: Architecture, tensors: Iterable[TensorReport]
) -> dict[str, Any]:
    """The entry of config.json: one group for each scheme, with just the packed layers."""
    groups: dict[tuple[int, str, int], list[str]] = {}
    for tensor in tensors:
        if tensor.reason is None:
            strategy = _STRATEGIES[tensor.granularity or ""]
            scheme = FORMATS[tensor.format].bits, strategy, tensor.block_size or 0
            groups.setdefault(scheme, []).append(tensor.name)
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "ignore": [],
        "config_groups": {
            f"group_{number}": {
                "targets": architecture.targets(names),
                "format": _FORMAT,
                "weights": {
                    "type": "int",
                    "num_bits": bits,
                    "symmetric": True,
                    "dynamic": False,
                    "strategy": strategy,
                    "group_size": block or None,
                },
            }
            for number, ((bits, strategy, block), names) in enumerate(sorted(groups.items()))
        },
    }


def _narrowed_scales(found: Array, dtype: np.dtype[Any]) -> Array:
    """The nearest, but never zero, and never so much smaller that weights would be clipped."""
    if dtype.itemsize >= 4:
        return found.astype(dtype, copy=False)
    with np.errstate(over="ignore", under="ignore"):
        scale = np.atleast_1d(found).astype(dtype)
        short = scale.astype(np.float32) < found * np.float32(1 - 2**-8)
    scale.view(np.uint16)[short] += 1  # among subnormals, the next one up
    return scale.reshape(found.shape)


def _packed(rounded: QuantizedTensor) -> Array:
    """Each row fills whole int32 words, low bits first. This uses `rounded` up."""
    row, data = FORMATS[rounded.format], rounded.data
    if spare := -rounded.shape[1] % (32 // row.bits):
        codes = np.pad(
            rounded.codes().astype(np.int8), [(0, 0), (0, spare)], constant_values=row.lowest
        )
        data = pack(codes.astype(row.dtype), row)
    data ^= np.uint8(_SIGN_BITS[row.name])
    return data
