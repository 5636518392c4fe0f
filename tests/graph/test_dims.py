import tracemalloc

import pytest

from jitcore.graph import dims

n, m = dims.symbol("named", "n"), dims.symbol("named", "m")


def test_polynomials_have_one_form():
    assert (n + 1) * (n - 1) == n * n - 1
    assert n * m - m * n + 3 == 3
    assert n != m


def test_quotients():
    assert dims.exact_quotient(n * m * 12 + n * 4, n * 4) == m * 3 + 1
    assert dims.exact_quotient(n * 3, 2) is None
    assert dims.truncated_quotient(-7, 2) == -3
    assert dims.truncated_quotient(n, 2) == dims.truncated_quotient(n, 2) != n
    assert dims.truncated_quotient(n - 5, 2) is None


def test_broadcasting_two_symbols_is_neither_of_them():
    both = dims.broadcast(n, m)
    assert both not in (n, m)
    assert dims.broadcast(both, n) == both == dims.broadcast(m, n)
    assert dims.broadcast(n, 4) == 4
    assert dims.broadcast(dims.smaller(n, 512), n) == n
    assert dims.broadcast(dims.smaller(n, m), n) != n
    with pytest.raises(ValueError, match="cannot broadcast"):
        dims.broadcast(2, 3)


def test_a_long_chain_of_broadcasts_takes_linear_memory():
    def peak(length):
        sizes = [n]
        tracemalloc.start()
        try:
            for index in range(length):
                sizes.append(dims.broadcast(sizes[-1], dims.symbol("chain", length, index)))
            assert len(set(sizes)) == len(sizes)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(800) < 6 * peak(200)
