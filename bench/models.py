"""The `models` suite: the command on real models, beside other ONNX tools.

"process" and "peak" are those of the tool's whole process. "rel L2" is against the original on
eval.npz, and "median" is the latency of the written model at batch 1 in onnxruntime.
"""

from collections.abc import Iterator
from functools import partial

from bench import peers, zoo
from bench.results import SUBJECT, Goal, Result, Row, within
from bench.tools import ORIGINAL, compare, ours, peer

MOBILE_MODELS = ("minilm", "resnet50")
MOBILE_SIZE = 0.29
MOBILE_ERROR = 0.07
MOBILE_LATENCY = 1.1
LOSSLESS_ERROR = 1e-4

COMPRESSORS = (
    ours("--preset", "mobile"),
    peer("onnxruntime dynamic", "onnxruntime", peers.dynamic),
)
CLEANERS = (
    ours(),
    ours("--no-verify", name="jitcore --no-verify"),  # like the peers, none of which verifies
    peer("onnxslim", "onnxslim", peers.slim),
    peer("onnxsim", "onnxsim", peers.simplify),
    peer("onnxscript", "onnxscript", peers.script),
    peer("onnxruntime basic", "onnxruntime", peers.basic),
)


def rows() -> Iterator[Row]:
    """The suite's rows."""
    for name in MOBILE_MODELS:
        yield Row(f"{name}, mobile preset, latency at batch 1", partial(_mobile, name))
    for name in zoo.RECIPES:
        yield Row(f"{name}, lossless cleaning, latency at batch 1", partial(_cleaning, name))


def _mobile(name: str) -> Result:
    goals = [
        _size_at_most(MOBILE_SIZE),
        Goal(f"{SUBJECT}: rel L2", lambda of: of[SUBJECT]["rel_l2"], "at most", MOBILE_ERROR),
        within(ORIGINAL, MOBILE_LATENCY),
    ]
    source, feed = zoo.model(name), zoo.inputs(name, "eval")
    return compare(source, feed, COMPRESSORS, tolerance=None, goals=goals)


def _cleaning(name: str) -> Result:
    source, feed = zoo.model(name), zoo.inputs(name, "eval")
    return compare(source, feed, CLEANERS, tolerance=LOSSLESS_ERROR, goals=[_size_at_most(1)])


def _size_at_most(share: float) -> Goal:
    return Goal(
        f"{SUBJECT}: bytes over {ORIGINAL}",
        lambda of: of[SUBJECT]["bytes"] / of[ORIGINAL]["bytes"],
        "at most",
        share,
    )
