import numpy as np
import pytest

from jitcore import JitcoreError, Pool
from jitcore.memory import limits

GB = 1 << 30


@pytest.mark.parametrize(("allowed", "cap"), [([64 * GB, GB], GB // 8), ([64 * GB], 2 * GB)])
def test_the_default_is_a_share_of_the_tightest_limit(monkeypatch, allowed, cap):
    monkeypatch.setattr(limits, "memory_limits", lambda: allowed)
    assert Pool().max_cached_bytes == cap


@pytest.mark.parametrize(
    ("cap", "error"), [(-1, ValueError), (1e9, TypeError), ("1GB", TypeError), (True, TypeError)]
)
def test_an_unfit_cap_is_named(cap, error):
    with pytest.raises(error, match=f"max_cached_bytes .* got {cap!r}") as caught:
        Pool(cap)
    assert isinstance(caught.value, JitcoreError)


@pytest.mark.parametrize("cap", [np.int32(800), 1 << 80])
def test_any_integer_is_a_cap(cap):
    pool = Pool(cap)
    pool.empty(64)
    assert pool.stats().bytes_cached == 512
