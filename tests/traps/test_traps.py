import pytest

import jitcore
from tests.traps.judge import judge
from tests.traps.kit import CASES, graphs

LOSSLESS = [name for name, case in CASES.items() if not case.lossy]
LOSSY = [name for name, case in CASES.items() if case.lossy]
ERROR_LIMITS = {"int8": 0.05, "int4": 0.20}


def optimize(model, **options):
    before = model.SerializeToString()
    optimized = jitcore.optimize(model, config=jitcore.Config(**options), verify=False).model
    assert model.SerializeToString() == before, "the caller's model was changed"
    return optimized


def tables(model):
    return {t.raw_data for graph in graphs(model.graph) for t in graph.initializer}


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("name", LOSSLESS)
def test_cleaning_is_faithful(name, level):
    model, _ = CASES[name]()
    assert judge(name, optimize(model, level=level)) is None


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("name", LOSSY)
def test_cleaning_alone_loses_no_precision(name, level):
    model, _ = CASES[name]()
    assert judge(name, optimize(model, level=level), lossy_limit=None) is None


@pytest.mark.parametrize("level", [2, 3])
@pytest.mark.parametrize("weights", ERROR_LIMITS)
@pytest.mark.parametrize("name", LOSSY)
def test_compression_is_faithful_and_shrinks(name, weights, level):
    model, _ = CASES[name]()
    optimized = optimize(model, level=level, weights=weights)
    assert judge(name, optimized, ERROR_LIMITS[weights]) is None
    if name == "w_mask_constant":
        assert tables(optimized) == tables(model)
    else:
        # Tight enough that overlooking one weight of two fails; float16 has less to give.
        share = 0.65 if name == "w_fp16_tiny" else 0.5
        assert optimized.ByteSize() < share * model.ByteSize()
