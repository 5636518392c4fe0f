import pickle

import ml_dtypes
import numpy as np
import pytest

from jitcore.errors import InvalidType, InvalidValue
from jitcore.quant import QuantizedTensor, dequantize, quantize
from tests.quant.cases import assert_same_tensor

Q = {"format": "uint4", "axis": 0, "block_size": 2}
X = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)


def test_from_codes_takes_the_format_from_the_dtype():
    codes = np.array([[-8, 7, 1]], ml_dtypes.int4)
    q = QuantizedTensor.from_codes(codes, [2, -1, 0], zero_point=[1, -1, 0], axis=-1)
    assert (q.format, q.axis, q.data.tolist()) == ("int4", 1, [0x78, 0x01])
    assert dequantize(q).tolist() == [[-18, -8, 0]]
    assert q.nbytes == 2 + 12 + 3


def test_from_codes_copies_any_integers_that_fit_a_named_format():
    codes = np.int8([[1, 2], [3, 4]])
    same, narrower = (QuantizedTensor.from_codes(codes.T, 1, format=f) for f in ("int8", "int4"))
    codes[:] = 0
    assert same.codes().tolist() == narrower.codes().tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"codes": [1, 2]}, InvalidType, "pass format="),
        ({"codes": [1.0], "format": "int8"}, InvalidType, "must hold integers"),
        ({"format": "int4"}, InvalidValue, "codes is 8 at index 1; it must be from -8 to 7"),
        ({"scale": np.nan}, InvalidValue, "finite"),
        ({"scale": [1, 1, 1], "axis": 0}, InvalidValue, r"needs \(2,\)"),
        ({"tensor_scale": 2.0}, InvalidValue, "int8 has no tensor_scale"),
    ],
)
def test_unfit_arguments_to_from_codes(arguments, error, message):
    with pytest.raises(error, match=message):
        QuantizedTensor.from_codes(**{"codes": np.int8([1, 8]), "scale": 1, **arguments})


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickling(protocol):
    q = quantize(X, **Q)
    copy = pickle.loads(pickle.dumps(q, protocol))
    assert_same_tensor(copy, q)
    expected = "QuantizedTensor(format='uint4', shape=(3, 5), axis=0, block_size=2, nbytes=58)"
    assert repr(copy) == repr(q) == expected


@pytest.mark.parametrize(
    ("position", "value"),
    [
        (0, np.zeros(7, np.uint8)),
        (0, np.zeros(8, np.int32)),
        (1, np.ones((1, 5))),
        (2, np.zeros((1, 5), np.uint8)),
        (3, "uint8"),
        (4, (3, 6)),
        (4, (-3, -5)),
        (4, (2**62, 2**62, 0)),
        (4, 15),
        (5, 1),
        (6, 1),
    ],
)
def test_inconsistent_state_is_refused_when_unpickled(position, value):
    rebuild, state = quantize(X, **Q).__reduce__()
    with pytest.raises((InvalidValue, InvalidType)):
        rebuild(*state[:position], value, *state[position + 1 :])


@pytest.mark.parametrize("name", ["data", "scale", "zero_point", "format", "shape", "axis"])
def test_attributes_cannot_be_reassigned(name):
    with pytest.raises(AttributeError):
        setattr(quantize(X), name, None)
