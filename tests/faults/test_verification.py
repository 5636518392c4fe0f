import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import jitcore
from jitcore import Config, UnsupportedOperation, VerificationError
from tests.faults.kit import LOWEST, NEG, crashing, endless, on_x86
from tests.io.builders import names_in
from tests.traps.kit import build
from tests.verify.models import check, rand, watched

slow = pytest.mark.slow
CRASH = (crashing, "onnxruntime crashed .SIGFPE.")
HANG = (endless, "did not finish in 1 s")
SAMPLES = {"x": np.float32([1, 2])}


@pytest.mark.parametrize(
    ("make", "cause", "data"),
    [
        pytest.param(*CRASH, SAMPLES, marks=on_x86),
        pytest.param(*CRASH, None, marks=[on_x86, slow]),
        pytest.param(*HANG, SAMPLES, marks=slow),
        (*HANG, None),
    ],
)
def test_a_fault_of_the_original_leaves_a_written_result_unverified(
    make, cause, data, impatient, tmp_path, capfd
):
    record = jitcore.optimize(make(), tmp_path / "out.onnx", data=data).report.verification
    assert not record.verified
    assert re.search(f"^the original .*{cause}", record.reason)
    assert ("JITCORE_RUN_TIMEOUT" if make is endless else "runtime") in record.remedy
    onnx.checker.check_model(tmp_path / "out.onnx")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("make", "cause"), [pytest.param(*CRASH, marks=on_x86), pytest.param(*HANG, marks=slow)]
)
def test_a_fault_of_the_result_alone_writes_nothing(make, cause, impatient, tmp_path):
    class Spoil(jitcore.Pass):
        name, description, impact = "spoil", "Swaps the graph for a faulty one", "low"

        def run(self, model, config):
            model.graph = ir.from_proto(make()).graph

    output = tmp_path / "out.onnx"
    output.write_bytes(b"earlier")
    pipeline = jitcore.Pipeline(Config())
    pipeline.add_pass(Spoil())
    with pytest.raises(VerificationError, match=f"the result does not run.*{cause}"):
        pipeline.run(NEG, output)
    assert (names_in(tmp_path), output.read_bytes()) == (["out.onnx"], b"earlier")


@slow
@on_x86
def test_inputs_that_crash_the_original_are_left_out_and_noted():
    model = build(
        """(bool flag) => (int32[1] y) {
            divisor = Where(flag, minus_one, two)
            y = Div(lowest, divisor)
        }""",
        minus_one=np.int32([-1]),
        two=np.int32([2]),
        lowest=LOWEST,
    )
    record = check(model)
    assert record.verified
    assert any("SIGFPE" in note for note in record.notes)


def test_the_result_of_a_slow_original_gets_longer():
    given = []

    def slow_down(session, _, options):
        given.append(options.get("limits"))
        real = session.run

        def run(feed):
            outputs, session.seconds = real(feed), 50
            return outputs

        session.run = run

    assert check(NEG, runtime=watched(slow_down)).verified
    assert given[-1].seconds(None) == 1000


@slow
@on_x86
def test_calibration_timing_and_a_budget_survive_a_crash():
    model = build(
        """(float[N,64] x, int32[N] n) => (float[N,64] y, int32[1] q) {
            y = MatMul(x, w)
            divisor = ReduceMax(n)
            q = Div(lowest, divisor)
        }""",
        w=rand(64, 64),
        lowest=LOWEST,
    )
    data = {"x": rand(16, 64), "n": np.full(16, -1, np.int32)}
    config = Config(weights="int8")
    report = jitcore.optimize(model, config=config, data=data, benchmark=True).report
    assert (report.verification.verified, report.speedup) == (False, None)
    assert sum("SIGFPE" in note for note in report.notes) >= 2
    with pytest.raises(UnsupportedOperation, match="SIGFPE"):
        jitcore.optimize(model, config=Config(max_error=0.1), data=data)
