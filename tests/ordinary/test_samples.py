"""Files of samples as users save them. tests/verify has the types and shapes inside."""

import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.ordinary.models import dense
from tests.traps.kit import rand


def test_an_unnamed_float64_array_for_a_batch_of_one(command):
    onnx.save(dense(batch=1), "m.onnx")
    np.savez("s.npz", rand(5, 64, dtype=np.float64))
    assert "5 given samples" in command.works("m.onnx --data s.npz")


def test_samples_that_do_not_fill_a_fixed_batch(command):
    np.savez("s.npz", x=rand(8, 64))
    assert "a multiple of 3" in command.refuses("m.onnx --data s.npz --input-shape x=3x64")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<html>Sign in</html>", "failed download"),
        (pickle.dumps({"x": [1.0]}), "pickled objects"),
    ],
)
def test_a_file_that_holds_no_samples_is_named_for_what_it_is(command, content, message):
    Path("s.npz").write_bytes(content)
    assert message in command.refuses("m.onnx --data s.npz")


def test_tensors_saved_by_torch_are_refused_as_pickles(command):
    with zipfile.ZipFile("s.pt", "w") as archive:
        archive.writestr("s/data.pkl", b"")
    assert "pickled objects" in command.refuses("m.onnx --data s.pt")
