import numpy as np
import pytest

from jitcore.formats import FORMATS, reference


@pytest.mark.parametrize(
    ("low", "high", "format", "symmetric", "expected"),
    [
        (-254, 3, "int8", True, (2, 0)),
        (-1, 14, "int4", True, (2, 0)),
        (-10, 500, "uint8", False, (2, 5)),
        (-10, 20, "int4", False, (2, -3)),
        (-7, 0, "uint4", True, (1, 8)),
        (0, 0, "uint8", False, (1, 0)),
        (0, 2.0**-149, "int8", True, (2.0**-149, 0)),
    ],
)
def test_fit(low, high, format, symmetric, expected):
    assert reference.fit(np.float32(low), np.float32(high), FORMATS[format], symmetric) == expected


def test_search_comes_close_to_trying_every_scale():
    x = np.random.default_rng(0).laplace(size=4096).astype(np.float32)
    minmax = float(np.abs(x).max() / 7)

    def error(scale):
        return np.square(np.clip(np.rint(x / scale), -8, 7) * scale - x).sum()

    found = reference.search(x, minmax, 0, FORMATS["int4"], x.size)
    assert error(found) < 1.01 * min(map(error, minmax * np.linspace(0.05, 1.5, 500)))
