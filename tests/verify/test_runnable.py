import numpy as np
import onnx
import onnx_ir as ir
import pytest

from jitcore.runtime import RunError
from jitcore.verify import Runnable
from tests.verify.models import CPU, build, rand

W, X = rand(16, 32), rand(2, 16)
MODEL = "(float[N,16] x) => (float[N,32] y) { y = MatMul(x, w) }"


def assert_multiplies(runnable):
    with runnable.session(CPU) as session:
        np.testing.assert_allclose(session.run({"x": X})["y"], X @ W, atol=1e-5)


def test_a_model_without_a_file_is_written_once_and_removed(tmp_path):
    with Runnable(ir.from_proto(build(MODEL, w=W)), scratch=tmp_path) as runnable:
        assert not list(tmp_path.iterdir())
        assert_multiplies(runnable)
        assert_multiplies(runnable)
        assert len(list(tmp_path.rglob("*.onnx"))) == 1
    assert not list(tmp_path.iterdir())


def test_data_behind_a_link_out_of_the_folder_runs_all_the_same(tmp_path):
    path = tmp_path / "snapshot" / "model.onnx"
    path.parent.mkdir()
    onnx.save(build(MODEL, w=W), path, save_as_external_data=True, location="w")
    (path.parent / "w").symlink_to((path.parent / "w").rename(tmp_path / "blob"))
    with Runnable(ir.from_proto(build(MODEL, w=W)), path) as runnable:
        assert_multiplies(runnable)


def test_a_file_that_does_not_load_is_not_replaced(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"junk")
    with Runnable(ir.from_proto(build(MODEL, w=W)), path) as runnable, pytest.raises(RunError):
        runnable.session(CPU)
