import pytest

from jitcore.compress.scheme import Scheme
from jitcore.search.choices import Candidate
from jitcore.search.steps import Step, longest_fit, steps_down


def test_steps_skip_candidates_that_are_never_worth_it():
    small, large, poor = (Scheme("int4", "block", size) for size in (64, 32, 16))
    listed = [
        Candidate(None, 100, 0),
        Candidate(poor, 60, 9),
        Candidate(large, 50, 1),
        Candidate(small, 40, 3),
    ]
    steps = steps_down({"w": listed}, cost=lambda candidate: candidate.nbytes)
    assert steps == [Step("w", large, 50, 1), Step("w", small, 10, 2)]


@pytest.mark.parametrize("expected", [0, 1e-9, 1, 1e9])
@pytest.mark.parametrize("limit", [0, 1, 37, 100])
def test_the_search_finds_the_limit_however_wrong_the_expectation(limit, expected):
    steps = [Step("w", None, 1, expected)] * 100
    assert limit - 2 <= longest_fit(steps, lambda count: count / (limit + 0.5), 50, 0) <= limit
