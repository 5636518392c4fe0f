import itertools
from types import SimpleNamespace

import onnx_ir as ir
import pytest

from jitcore.runtime import RunError, Session
from jitcore.verify import latency, measure_latency, read_samples
from tests.verify.models import build, rand

MODEL = build("(float[batch,4] x) => (float[batch,4] y) { y = Neg(x) }")
GRAPH, BYTES = ir.from_proto(MODEL), MODEL.SerializeToString()


def test_medians_of_alternating_runs_in_bounded_time(monkeypatch):
    now, order = [0.0], []

    class Scripted(Session):
        def __init__(self, source):
            self.source = source
            self.script = itertools.cycle({b"a": [0.03, 0.03, 0.5], b"b": [0.01]}[source])

        def run(self, feed):
            order.append(self.source)
            self.seconds = next(self.script)
            now[0] += self.seconds

    monkeypatch.setattr(latency, "Session", Scripted)
    monkeypatch.setattr(latency, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    result = measure_latency(GRAPH, b"a", b"b", samples=read_samples({"x": rand(9, 4)}, GRAPH))
    assert (result.before_ms, result.after_ms, result.speedup) == pytest.approx((30, 10, 3))
    assert order[-6:] == [b"a", b"b"] * 3
    assert now[0] < 6
    assert result.description.endswith("x[1,4]")


@pytest.mark.parametrize(("shapes", "text"), [({}, "x[1,4]"), ({"x": (5, 4)}, "x[5,4]")])
def test_generated_input_is_one_sample_unless_fixed(shapes, text):
    result = measure_latency(GRAPH, BYTES, BYTES, samples=None, input_shapes=shapes)
    assert result.before_ms > 0 and result.description.endswith(text)


def test_a_model_that_cannot_run():
    with pytest.raises(RunError):
        measure_latency(GRAPH, BYTES, b"junk", samples=None)
    never = build("(float[N] x) => (float[N] y) { y = Reshape(x, s) }", s=[1009])
    with pytest.raises(RunError, match="refused every"):
        measure_latency(ir.from_proto(never), never.SerializeToString(), BYTES, samples=None)
