"""Moving a model's numbers in their last bits, to see what rounding can do to its outputs."""

import contextlib

import numpy as np
import onnx_ir as ir

from jitcore.samples import Feed, is_float
from jitcore.verify.outputs import finfo, widened

# In units of the last place. Sums in float32 and float64 round at every term, which adds up;
# narrower types are summed in float32, and round once.
_ROUNDING_OF_SUMS = 16
# Smaller tensors are settings, such as a Resize's scales, where the last bit can decide a shape.
_FEWEST_ELEMENTS = 16
_MOST_BYTES = 128 << 20


def perturbed_weights(model: ir.Model, attempt: int) -> dict[str, np.ndarray]:
    """Perturb the main graph's float weights, the smallest first, up to a limit in bytes."""
    tensors = {
        name: tensor
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None
        and tensor.dtype in (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
        and tensor.size >= _FEWEST_ELEMENTS
    }
    rng, room, weights = np.random.default_rng([0, attempt // 2]), _MOST_BYTES, {}
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].nbytes):
        if (room := room - tensor.nbytes) >= 0:
            with contextlib.suppress(OSError):  # external data may have moved since
                weights[name] = _perturbed(tensor.numpy(), rng, attempt)
    return weights


def perturbed_feed(feed: Feed, attempt: int) -> Feed:
    rng = np.random.default_rng([1, attempt // 2])
    return feed | {
        name: _perturbed(value, rng, attempt)
        for name, value in feed.items()
        if isinstance(value, np.ndarray) and is_float(value.dtype)
    }


def _perturbed(values: np.ndarray, rng: np.random.Generator, attempt: int) -> np.ndarray:
    """Attempts come in opposite pairs, so that one of the two pushes a near-tie over."""
    size = float(finfo(values.dtype).eps) * (_ROUNDING_OF_SUMS if values.itemsize >= 4 else 1)
    wide = widened(values)
    steps = (2 * rng.random(values.shape, np.float32) - 1) * (-size if attempt % 2 else size)
    with np.errstate(invalid="ignore", over="ignore"):
        # Whole numbers are exact: they were never rounded.
        return np.where(wide == np.round(wide), wide, wide + wide * steps).astype(values.dtype)
