"""Weights that passes compute go to disk, and a model that is too large is still written."""

import errno
import gc
import os
import subprocess
import sys
import tempfile
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import jitcore
from jitcore import Config, runtime
from jitcore.errors import WriteError
from jitcore.graph import footprint
from jitcore.io import atomic, spill
from jitcore.io.reading import from_proto, read_model
from jitcore.io.writing import to_proto
from jitcore.memory import limits
from tests.io.builders import info, linear, model_of, names_in, run, save, weight


def layers(count, width=32):
    """In turn a weight that is stored, a Constant, in a branch, transposed, scaled, and tied."""
    nodes, stored, x = [], [numpy_helper.from_array(np.float32(0.25), "factor")], "x"
    nodes.append(helper.make_node("ReduceMax", ["x"], ["most"], keepdims=0))
    nodes.append(helper.make_node("Greater", ["most", "factor"], ["go"]))
    for i in range(count):
        w, y, place = f"w{i}", f"y{i}", i % 6
        tensor = weight(w, i, (width, width))
        if place == 5:
            tensor = numpy_helper.from_array(numpy_helper.to_array(stored[-1]).T, w)
        if place == 1:
            nodes.append(helper.make_node("Constant", [], [w], value=tensor))
        elif place != 2:
            stored.append(tensor)
        if place == 3:
            nodes.append(helper.make_node("Transpose", [w], [w := f"t{i}"]))
        product = helper.make_node("MatMul", [x, w], [f"p{i}"])
        if place == 2:
            other = helper.make_node("Neg", [x], [f"n{i}"])
            then = helper.make_graph([product], "t", [], [info(f"p{i}", (1, width))], [tensor])
            skip = helper.make_graph([other], "e", [], [info(f"n{i}", (1, width))])
            nodes.append(helper.make_node("If", ["go"], [y], then_branch=then, else_branch=skip))
        elif place == 0:
            nodes += [product, helper.make_node("Mul", [f"p{i}", "factor"], [y])]
        else:
            nodes += [product, helper.make_node("Neg", [f"p{i}"], [y])]
        nodes.append(helper.make_node("Softsign", [y], [x := f"x{i}"]))
    return model_of(nodes, [info("x", (1, width))], [info(x, (1, width))], initializer=stored)


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(spill, "MEMORY_BYTES", 0)


@pytest.mark.parametrize("weights", [None, "int8", "int4", "mxfp4"])
def test_spilling_changes_no_byte_and_the_result_outlives_every_file(weights, tmp_path, request):
    source, config = save(layers(6, 96), tmp_path / "m.onnx"), Config(weights=weights)
    expected = jitcore.optimize(onnx.load(source), config=config, verify=False).model
    request.getfixturevalue("no_room")
    result = jitcore.optimize(source, source, config=config, verify=False)
    assert onnx.load(source) == expected
    assert names_in(tmp_path) == ["m.onnx"]
    source.unlink()
    gc.collect()
    assert to_proto(result.model) == expected


def test_nothing_goes_to_the_systems_folder_when_there_is_an_output(no_room, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    samples = {"x": np.random.default_rng(0).random((8, 32), np.float32)}
    output, config = tmp_path / "new" / "m.onnx", Config(weights="int8")
    report = jitcore.optimize(layers(2), output, config=config, data=samples).report
    assert report.verification.verified
    assert names_in(tmp_path) == ["new"]


def test_a_full_disk_is_an_error_only_for_a_run_that_writes(no_room, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(atomic, "write_all", full)
    with pytest.raises(WriteError, match=r"m\.onnx': No space left"):
        jitcore.optimize(layers(1), tmp_path / "m.onnx", verify=False)
    assert names_in(tmp_path) == []
    result = jitcore.optimize(layers(1), verify=False)
    np.testing.assert_allclose(run(result.model), run(layers(1)), rtol=1e-5)


def test_looking_for_duplicates_loads_no_weight_but_finds_a_transposed_twin(tmp_path):
    def peak_and_result(second):
        stored = [numpy_helper.from_array(table, "a"), numpy_helper.from_array(second, "b")]
        nodes = [helper.make_node("MatMul", io[:2], [io[2]]) for io in ("xah", "hby")]
        proto = model_of(nodes, [info("x", (1, 600))], [info("y", (1, 600))], initializer=stored)
        source = save(proto, tmp_path / "m.onnx")
        tracemalloc.start()
        try:
            result = jitcore.optimize(source, verify=False)
            return tracemalloc.get_traced_memory()[1], len(result.model.graph.initializers)
        finally:
            tracemalloc.stop()

    table = np.random.default_rng(0).random((600, 900), np.float32)
    assert peak_and_result(table.T)[1] == 1
    peak, stored = peak_and_result(table.T + 1)
    assert stored == 2
    assert peak < table.nbytes / 2


def test_a_model_too_large_to_run_is_written_and_marked(tmp_path, monkeypatch):
    def forbidden(*_, **__):
        pytest.fail("the model was loaded")

    monkeypatch.setattr(limits, "memory_limits", lambda: iter([1 << 10]))
    monkeypatch.setattr(runtime.Runtime, "session", forbidden)
    output, data = tmp_path / "m.onnx", {"x": np.ones((8, 32), np.float32)}
    config = Config(weights="int8")
    report = jitcore.optimize(linear(), output, config=config, data=data, benchmark=True).report
    assert not report.verification.verified
    assert "not enough memory to load the original" in report.verification.reason
    assert report.speedup is None
    assert sum("not enough memory" in note for note in report.notes) >= 2
    assert read_model(output).graph.initializers["w_codes"].const_value.dtype == ir.DataType.INT8


def test_a_hugging_face_cache_of_links_is_verified(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(layers(3), blobs / "m.onnx", save_as_external_data=True, location="m.bin")
    for name in ("m.onnx", "m.bin"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    assert jitcore.optimize(snapshot / "m.onnx", tmp_path / "out.onnx").report.verification.verified
    assert names_in(tmp_path) == ["blobs", "out.onnx", "snapshots"]


def test_the_estimate_counts_what_the_runtime_decodes_at_load():
    original = from_proto(layers(1, 256))
    result = jitcore.optimize(original, config=Config(weights="nf4"), verify=False).model
    assert footprint.runtime_bytes(result) > 2 * footprint.runtime_bytes(original) > 4 * 256 * 256


def test_what_is_left_is_the_tightest_bound_less_what_is_in_use(tmp_path, monkeypatch):
    (tmp_path / "self").mkdir()
    (tmp_path / "self" / "status").write_text("RssAnon:\t 100 kB\nRssFile:\t 50 kB\n")
    (tmp_path / "meminfo").write_text("MemTotal: 9000 kB\nMemAvailable: 2000 kB\n")
    for limit, left in ((1000, 900), (5000, 2000), (10, 0)):
        monkeypatch.setattr(limits, "memory_limits", lambda limit=limit: iter([limit * 1024]))
        assert limits.memory_left(tmp_path) == left * 1024


PEAK = """
import re, sys, jitcore
from jitcore.io import spill
spill.MEMORY_BYTES = 0
source, output, *formats = sys.argv[1:]
for weights in formats:
    config = jitcore.Config(weights=weights or None)
    jitcore.optimize(source, output, config=config, verify=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("external", [False, True])
def test_peak_memory_stays_flat_as_the_model_grows(external, tmp_path):
    def peak(count):
        source = tmp_path / f"{count}.onnx"
        if not source.exists():
            options = {"save_as_external_data": external, "convert_attribute": True}
            onnx.save(layers(count, 1024), source, location=f"{count}.bin", **options)
        formats = ["float16", "int4"] if external else ["", "int8"]
        command = [sys.executable, "-c", PEAK, source, tmp_path / "out.onnx", *formats]
        return int(subprocess.check_output(command, timeout=300)) << 10

    peak(6)  # compiles the kernels, which takes more memory than anything after
    small, large = peak(12), peak(90)
    # The codes of the 78 further weights alone would take 68 MB in int8.
    assert large - small < 30e6
