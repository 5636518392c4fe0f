# ruff: noqa
# mypy: ignore-errors
from types import SimpleNamespace

from jitcore.verify.cases import Case as Trial, run_case
from jitcore.verify.record import Unverifiable


def run_trial(session, name, feed, random):
    return run_case(session, name, feed, SimpleNamespace(random_outputs=random))
