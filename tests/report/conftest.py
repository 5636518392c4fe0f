import numpy as np
import onnx
import pytest

from tests.cli.conftest import folder as folder
from tests.cli.kit import layers
from tests.traps.kit import rand


@pytest.fixture(autouse=True)
def models(folder):
    onnx.save(layers("last_hidden_state"), "states.onnx")
    onnx.save(layers("logits"), "logits.onnx")
    np.savez("x.npz", x=rand(16, 64))
