"""The `models` suite: the command on real models, beside other ONNX tools.

"process" and "peak" are those of the tool's whole process. "rel L2" is against the original on
eval.npz, and "median" is the latency of the written model at batch 1 in onnxruntime.
"""

import statistics
from collections.abc import Iterator
from functools import cache, partial

from bench import peers, scaling, zoo
from bench.results import SUBJECT, Figures, Goal, Result, Row, within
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
FUSING = "jitcore -O 3 --opset 23"
NODE_SHARES = {SUBJECT: 0.85, FUSING: 0.45}
LATENCY_NOISE = 1.05
SIZE_LIMITS = {"distilgpt2": 335e6}

CLEANERS = (
    ours(),
    ours("-O", "3", "--opset", "23", name=FUSING),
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
    yield Row("lossless cleaning of the five core models: nodes", _node_summary)
    yield from scaling.rows()


def _mobile(name: str) -> Result:
    goals = [
        _size_at_most(MOBILE_SIZE),
        Goal(f"{SUBJECT}: rel L2", lambda of: of[SUBJECT]["rel_l2"], "at most", MOBILE_ERROR),
        within(ORIGINAL, MOBILE_LATENCY),
    ]
    source, feed = zoo.model(name), zoo.inputs(name, "eval")
    return compare(source, feed, COMPRESSORS, tolerance=None, goals=goals)


@cache
def _cleaning(name: str) -> Result:
    goals = [
        Goal(
            f"{SUBJECT}: nodes over the best peer",
            partial(_over_peers, SUBJECT, "nodes"),
            "at most",
            1,
        )
    ]
    for subject in NODE_SHARES:
        time_over_peers = partial(_over_peers, subject, "seconds")
        goals += [
            _size_at_most(1, subject),
            within(ORIGINAL, LATENCY_NOISE, subject=subject),
            Goal(f"{subject}: time over the best peer", time_over_peers, "at most", LATENCY_NOISE),
        ]
    if limit := SIZE_LIMITS.get(name):
        goals.append(
            Goal(f"{SUBJECT}: MB", lambda of: of[SUBJECT]["bytes"] / 1e6, "at most", limit / 1e6)
        )
    source, feed = zoo.model(name), zoo.inputs(name, "eval")
    return compare(source, feed, CLEANERS, tolerance=LOSSLESS_ERROR, goals=goals)


def _over_peers(subject: str, figure: str, of: Figures) -> float:
    others = [
        of[name].get(figure) for name in of if name != ORIGINAL and not name.startswith(SUBJECT)
    ]
    if not any(others):
        raise KeyError("no peer")
    return of[subject][figure] / min(filter(None, others))


def _node_summary() -> Result:
    def geometric_mean(subject: str, _: Figures) -> float:
        results = (_cleaning(name).entries for name in zoo.CORE)
        figures = ({e.name: e.figures for e in entries if not e.faulty} for entries in results)
        return statistics.geometric_mean(_over_peers(subject, "nodes", of) for of in figures)

    goals = [
        Goal(
            f"{subject}: geometric mean over the best peer",
            partial(geometric_mean, subject),
            "at most",
            share,
        )
        for subject, share in NODE_SHARES.items()
    ]
    return Result([], [goal.judge([]) for goal in goals])


def _size_at_most(share: float, subject: str = SUBJECT) -> Goal:
    return Goal(
        f"{subject}: bytes over {ORIGINAL}",
        lambda of: of[subject]["bytes"] / of[ORIGINAL]["bytes"],
        "at most",
        share,
    )
