import gc

import pytest

import jitcore
from jitcore.support.garbage import rare_collections
from tests.traps.kit import build


@pytest.fixture(autouse=True)
def usual_settings():
    before = gc.get_threshold()
    gc.set_threshold(700, 11, 12)
    yield
    gc.set_threshold(*before)


def test_the_threshold_returns_after_an_error():
    with pytest.raises(KeyError), rare_collections():
        {}[gc.get_threshold()]
    assert gc.get_threshold() == (700, 11, 12)


@pytest.mark.parametrize("leaving", [(0, 1), (1, 0)])
def test_overlapping_threads_leave_it_as_it_was(leaving):
    both = [rare_collections(), rare_collections()]
    for each in both:
        each.__enter__()
    assert gc.get_threshold()[0] > 700
    for index in leaving:
        both[index].__exit__(None, None, None)
    assert gc.get_threshold() == (700, 11, 12)


@pytest.mark.parametrize("threshold", [0, 10**7])
def test_a_program_that_collects_less_often_is_left_alone(threshold):
    gc.set_threshold(threshold)
    with rare_collections():
        assert gc.get_threshold()[0] == threshold


def test_a_setting_made_meanwhile_stays():
    with rare_collections():
        gc.set_threshold(900)
    assert gc.get_threshold()[0] == 900


def test_the_optimizer_leaves_the_collector_as_it_was():
    frozen = gc.get_freeze_count()
    jitcore.optimize(build("(float[4] x) => (float[4] y) { y = Neg(x) }"), verify=False)
    assert (gc.get_threshold(), gc.get_freeze_count()) == ((700, 11, 12), frozen)
    assert gc.isenabled()
