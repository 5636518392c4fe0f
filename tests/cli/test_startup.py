import subprocess
import sys

import onnx
import pytest

from tests.traps.kit import build, rand

SCRIPT = """
import gc, sys
from jitcore.cli.app import app

app(["optimize", sys.argv[1], "-o", sys.argv[2], "--no-verify"], standalone_mode=False)
assert not {"sympy", "numba", "torch"} & sys.modules.keys()
assert gc.isenabled()

import onnx_ir as ir

assert ir.SymbolicDim("max(n, 4) + floor(m / 2)").evaluate({"n": 3, "m": 5}) == 6
assert (ir.SymbolicDim("n") * 2).value == "2*n"
assert sys.modules["sympy"].__version__
"""


@pytest.mark.slow
def test_cleaning_imports_nothing_heavy_and_sympy_still_works(tmp_path):
    model = build("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=rand(64, 64))
    onnx.save(model, tmp_path / "in.onnx")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "in.onnx", tmp_path / "out.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
