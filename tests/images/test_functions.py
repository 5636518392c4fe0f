"""What `to_float` accepts, and what it says about the rest."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

from jitcore import JitcoreError, default_pool, to_float
from jitcore.support.arrays import _capsule_pointer
from tests.images.cases import IMAGENET, assert_same_bits, pixels, reference

TO_PLANES = {"layout": "NHWC", "out_layout": "NCHW"}


class Tensor:
    """Has DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_known_values():
    assert to_float(np.uint8([0, 51, 255])).tolist() == [0, np.float32(0.2), 1]
    bgr = np.uint8([[[10, 20, 30]]])
    y = to_float(bgr, mean=[1, 2, 3], std=[1, 2, 4], divisor=2, swap_rb=True, **TO_PLANES)
    assert y.tolist() == [[[14]], [[4]], [[0.5]]]


def test_the_result_is_dense_and_from_the_default_pool():
    x = pixels(2, 90, 90, 3)
    to_float(x, **TO_PLANES)
    hits = default_pool().stats().hits
    assert to_float(x, **TO_PLANES).flags.c_contiguous
    assert default_pool().stats().hits == hits + 1


def test_a_large_batch_with_odd_planes():
    x = pixels(3, 701, 703, 3)
    assert_same_bits(to_float(x, **TO_PLANES, **IMAGENET), reference(x, **TO_PLANES, **IMAGENET))


def test_dlpack_tensors_in_and_out():
    x, y = pixels(3, 5, 40), np.zeros((3, 5, 40), np.float16)
    out = Tensor(y)
    assert to_float(Tensor(x), out=out, **IMAGENET) is out
    assert_same_bits(y, reference(x, dtype=np.float16, **IMAGENET))


def test_out_may_be_a_bfloat16_tensor():
    x, y = pixels(3, 5, 40), np.zeros((3, 5, 40), ml_dtypes.bfloat16)

    def export(**options):
        capsule = y.view(np.uint16).__dlpack__(**options)
        type_code = _capsule_pointer(capsule, b"dltensor_versioned") + 52
        ctypes.c_uint8.from_address(type_code).value = 4  # kDLBfloat
        return capsule

    out = Tensor(x)
    out.__dlpack__ = export
    to_float(x, out=out)
    assert_same_bits(y, reference(x, dtype=y.dtype))


def test_pil_images_have_their_channels_last():
    x = pixels(5, 40, 3)
    image, expected = Image.fromarray(x), reference(x, **TO_PLANES, **IMAGENET)
    assert_same_bits(to_float(image), reference(x))
    assert_same_bits(to_float(image, out_layout="NCHW", **IMAGENET), expected)
    assert_same_bits(to_float([image] * 2, **TO_PLANES, **IMAGENET), np.stack([expected] * 2))


def test_a_grey_image_gains_a_channel_when_its_layout_changes():
    x = pixels(5, 40)
    assert_same_bits(to_float(x, mean=[0.5]), reference(x, mean=0.5))
    assert_same_bits(to_float(x, out_layout="NHWC"), reference(x[..., None]))
    assert_same_bits(to_float(Image.fromarray(x), out_layout="NCHW"), reference(x[None]))
    assert_same_bits(to_float([x, x], **TO_PLANES), reference([x[None]] * 2))


def test_frames_may_differ_in_strides_and_kind():
    x = pixels(9, 50, 3)
    frames = (x[:5, :40], x[4:, 10:][::-1], x[1:6, 2:42].copy())
    mixed = (*frames[:2], Tensor(frames[2]))
    assert_same_bits(to_float(mixed, **TO_PLANES), reference(frames, **TO_PLANES))


@pytest.mark.parametrize(
    "mean",
    [
        [0.25, 0.5, 1],
        np.float16([0.25, 0.5, 1]),
        np.array([0.25, 0.5, 1], ml_dtypes.bfloat16),
        np.array([0.25, 0.5, 1]).reshape(1, 3, 1, 1),
        [[[0.25]], [[0.5]], [[1]]],
        Tensor(np.float32([0.25, 0.5, 1])),
    ],
)
def test_ways_to_write_a_mean(mean):
    x = pixels(3, 4, 20)
    assert_same_bits(to_float(x, mean=mean, std=np.int8(2)), reference(x, [0.25, 0.5, 1], 2))


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_mean_that_changes_in_place_is_read_again(kind):
    x, mean = pixels(3, 4, 20), kind([0.1, 0.2, 0.3])
    to_float(x, mean=mean)
    mean[1] = 0.9
    assert_same_bits(to_float(x, mean=mean), reference(x, mean))


def test_out_may_overlap_the_images():
    out = np.zeros(5000, np.float32)
    x = out.view(np.uint8)[:5000]
    x[:] = pixels(5000)
    assert to_float(x, out=out) is out
    assert_same_bits(out, reference(pixels(5000)))


def test_threads_share_a_plan():
    batches = list(pixels(16, 60, 60, 3))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: to_float(x, **TO_PLANES), batches))
    assert_same_bits(np.stack(results), reference(batches, **TO_PLANES))


HWC = pixels(4, 5, 3)
FLOATS = np.empty((4, 5, 3), np.float32)


@pytest.mark.parametrize(
    ("images", "options", "kind", "message"),
    [
        (HWC.astype(np.float32), {}, TypeError, "images must be uint8, got dtype float32"),
        ("cat.png", {}, TypeError, "got str; pass an array"),
        (None, {}, TypeError, "got NoneType"),
        ([], {}, ValueError, "empty list"),
        ([HWC, HWC.view(np.int8)], {}, TypeError, "images[1] must be uint8, got dtype int8"),
        ([HWC, HWC[1:]], {}, ValueError, "images[1] has shape (3, 5, 3), but images[0]"),
        (Image.new("P", (2, 2)), {}, TypeError, "mode 'P'"),
        (Image.new("I;16", (2, 2)), {}, TypeError, "convert('RGB')"),
        (Image.new("RGB", (2, 2)), {"layout": "NCHW"}, ValueError, "pass out_layout='NCHW'"),
        (HWC, IMAGENET, ValueError, "4 channels in layout 'NCHW'; layout='NHWC' would fit"),
        (HWC, {"std": [1] * 4, "layout": "NHWC"}, ValueError, "layout='NCHW' would fit"),
        (HWC, {"mean": [1, 2]}, ValueError, "mean has 2 values"),
        (HWC[0], {"mean": [1, 2, 3]}, ValueError, "have 1 channel in"),
        (HWC, {"mean": np.ones((2, 2))}, ValueError, "mean has shape (2, 2)"),
        (HWC, {"mean": []}, ValueError, "mean must hold numbers"),
        (HWC, {"mean": "0.5"}, TypeError, "mean must be a number"),
        (HWC, {"mean": [1, None]}, TypeError, "mean must be a number"),
        (HWC, {"mean": float("nan")}, ValueError, "got nan"),
        (HWC, {"std": 1e39}, ValueError, "finite as float32"),
        (HWC, {"std": [1, 0, 1, 1]}, ValueError, "zero as a float32 at index 1"),
        (HWC, {"std": 1e-50}, ValueError, "std is 1e-50"),
        (HWC, {"divisor": 0}, ValueError, "divisor must be one number above zero"),
        (HWC, {"divisor": [1, 2]}, ValueError, "divisor must be one number"),
        (HWC, {"divisor": None}, ValueError, "divisor must hold numbers"),
        (HWC, {"layout": "nhwc"}, ValueError, "layout must be 'NCHW' or 'NHWC', got 'nhwc'"),
        (HWC, {"out_layout": ["NHWC"]}, ValueError, "out_layout must be"),
        (HWC[0, 0], TO_PLANES, ValueError, "no layout to change"),
        (HWC[:2], {"swap_rb": True}, ValueError, "needs 3 or 4 channels"),
        (HWC, {"swap_rb": "no"}, TypeError, "swap_rb must be True or False"),
        (HWC, {"dtype": np.float64}, TypeError, "dtype must be np.float32"),
        (HWC, {"dtype": "half-ish"}, TypeError, "got 'half-ish'"),
        (HWC, {"out": [0.0]}, TypeError, "out must be an array"),
        (HWC, {"out": np.empty(HWC.shape)}, TypeError, "out has dtype float64"),
        (HWC, {"out": np.empty(HWC.shape, ">f4")}, TypeError, "out has dtype >f4"),
        (HWC, {"out": FLOATS, "dtype": "float16"}, TypeError, "but dtype is float16"),
        (HWC, {"out": FLOATS[1:]}, ValueError, "the result has (4, 5, 3)"),
        (HWC, {"out": FLOATS, **TO_PLANES}, ValueError, "out_layout='NHWC' would fit"),
        (HWC, {"out": FLOATS.reshape(3, 4, 5)}, ValueError, "'NHWC' with out_layout='NCHW' would"),
        (HWC, {"out": np.broadcast_to(FLOATS, HWC.shape)}, ValueError, "out is read-only"),
        (HWC, {"out": np.ndarray(HWC.shape, "f", FLOATS, 0, (0, 12, 4))}, ValueError, "broadcast"),
    ],
)
def test_bad_input_is_named(images, options, kind, message):
    with pytest.raises(kind, match=re.escape(message)) as caught:
        to_float(images, **options)
    assert isinstance(caught.value, JitcoreError)
