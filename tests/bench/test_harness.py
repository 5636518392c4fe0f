import numpy as np
import pytest

from bench.harness import Contender, Skip, close, faster, race, read_once, within
from bench.results import Entry

pytestmark = pytest.mark.usefixtures("hurried")

X = np.arange(8192, dtype=np.float32)


def giving(name, value, **options):
    return Contender(name, lambda: lambda: value, **options)


def test_results_are_compared_with_the_first():
    contenders = [
        giving("jitcore", X),
        giving("same", X.copy()),
        giving("wrong", X + 1),
        giving("near", X + 1, agree=close(atol=1)),
        giving("far", X + 2, agree=close(atol=1)),
        giving("broadcast", X[None], agree=close(atol=1)),
        giving("wrapped", {"y": X}, result=lambda output: output["y"]),
        read_once(X),
    ]
    agreement = [entry.agrees for entry in race(contenders, rounds=1).entries]
    assert agreement == [None, True, False, True, False, False, True, None]


def test_a_shared_output_buffer_does_not_hide_a_disagreement():
    out = np.empty_like(X)
    contenders = [
        Contender("jitcore", lambda: lambda: np.add(X, 1, out=out)),
        Contender("peer", lambda: lambda: np.add(X, 2, out=out)),
    ]
    assert race(contenders, rounds=1).entries[1].agrees is False


def test_figures_follow_from_the_times():
    contenders = [Contender(name, lambda: X.copy) for name in ("jitcore", "peer")]
    result = race(contenders, nbytes=X.nbytes, goals=[faster("peer", 2)], rounds=2)
    first, second = (entry.figures for entry in result.entries)
    assert second["gb_per_s"] == pytest.approx(32768 / second["seconds"] / 1e9)
    assert second["time_ratio"] == result.verdicts[0].value == second["seconds"] / first["seconds"]


def test_absent_contenders_are_named_and_their_goals_not_judged():
    def needs_a_gpu():
        raise Skip("needs a GPU")

    contenders = [
        giving("jitcore", X),
        giving("peer", X, needs="no_such_peer"),
        Contender("device", needs_a_gpu),
    ]
    result = race(contenders, goals=[faster("peer", 2)], rounds=1)
    reasons = [entry.skipped for entry in result.entries]
    assert reasons == [None, "no_such_peer is not installed", "needs a GPU"]
    assert result.verdicts[0].met is None


@pytest.mark.parametrize(
    ("goal", "agrees", "value", "met"),
    [
        (faster("peer", 4), True, 4, True),
        (faster("peer", 5), True, 4, False),
        (within("peer", 0.25), True, 0.25, True),
        (within("peer", 0.2), True, 0.25, False),
        (faster("peer", 1, subject="peer"), True, 1, True),
        (faster("peer", 2), False, None, None),
    ],
)
def test_goals(goal, agrees, value, met):
    verdict = goal.judge([Entry("jitcore", {"seconds": 1}), Entry("peer", {"seconds": 4}, agrees)])
    assert (verdict.value, verdict.met) == (value, met)


def test_a_strided_array_is_refused_rather_than_copied():
    with pytest.raises(ValueError, match="contiguous"):
        read_once(X[::2]).prepare()
