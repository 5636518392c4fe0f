import threading

import numpy as np
import onnx_ir as ir

from jitcore.io import spill
from jitcore.io.background import MIN_BYTES, in_background
from jitcore.io.weights import ReadAhead


def test_work_runs_on_another_thread():
    assert in_background(threading.get_ident).result() != threading.get_ident()


def test_where_no_thread_can_start_weights_are_still_spilled_and_read(tmp_path, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(spill, "MEMORY_BYTES", 0)
    array = np.arange(MIN_BYTES // 4, dtype=np.float32)
    stored = spill.Spill(tmp_path / "m.onnx").keep(ir.Tensor(array))
    with ReadAhead() as reader:
        reader.advance(stored)
        reader.advance(None)
        assert not np.shares_memory(stored.numpy(), array)
        np.testing.assert_array_equal(stored.numpy(), array)
