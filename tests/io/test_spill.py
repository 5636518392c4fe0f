import errno
import gc
import os

import numpy as np
import onnx_ir as ir
import pytest

from jitcore.errors import WriteError
from jitcore.io import spill
from jitcore.io.background import MIN_BYTES
from jitcore.io.reading import copy_model, from_proto
from tests.io.builders import linear


@pytest.fixture(autouse=True)
def no_room_in_memory(monkeypatch):
    monkeypatch.setattr(spill, "MEMORY_BYTES", 0)


@pytest.fixture
def limit_file_size():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def filled(number):
    return ir.Tensor(np.full(MIN_BYTES, number, np.float32))


def test_a_write_in_the_background_is_read_whole_or_fails_every_later_use(
    tmp_path, limit_file_size
):
    scratch, kept = spill.Spill(tmp_path / "m.onnx"), []
    limit_file_size(4 * filled(0).nbytes)
    for number in range(4):
        kept.append(scratch.keep(filled(number)))
        np.testing.assert_array_equal(kept[-1].numpy(), number)
    lost = scratch.keep(filled(4))
    for use in (lost.numpy, lambda: scratch.keep(filled(5)), lost.tobytes):
        with pytest.raises(WriteError, match=os.strerror(errno.EFBIG)):
            use()


def test_without_an_output_a_full_disk_leaves_the_tensor_in_memory(limit_file_size):
    limit_file_size(filled(0).nbytes - 1)
    tensor = filled(1)
    assert spill.Spill(None).keep(tensor) is tensor


def test_room_is_reused_only_when_no_tensor_reads_from_it(tmp_path, limit_file_size):
    scratch, model = spill.Spill(tmp_path / "m.onnx"), from_proto(linear())
    limit_file_size(2 * filled(0).nbytes)
    model.graph.initializers["w"].const_value = scratch.keep(filled(1))
    copied = copy_model(model).graph.initializers["w"].const_value
    del model
    for number in (2, 3, 4):
        gc.collect()
        np.testing.assert_array_equal(scratch.keep(filled(number)).numpy(), number)
    np.testing.assert_array_equal(copied.numpy(), 1)
