"""`to_float` on a device. tests/images/test_properties.py holds it to the formula as well."""

import itertools
import mmap
import re

import numpy as np
import pytest

from jitcore import JitcoreError, fill_zero, to_float
from jitcore.cuda import images
from jitcore.images.inputs import checked_plan
from tests.cuda import simulated
from tests.cuda.mirrors import Mirror, Tensor, few_blocks, through_the_device
from tests.images.cases import DTYPES, IMAGENET, assert_same_bits, pixels, reference, statistics

TO_PLANES = {"layout": "NHWC", "out_layout": "NCHW"}
LAYOUTS = list(itertools.product(["NCHW", "NHWC"], repeat=2))


def check(x, **options):
    assert_same_bits(through_the_device(x, **options), reference(x, **options))


def kernels_for(x, layout, out_layout, dtype=np.float32, mean=None, swap_rb=False):
    numbers = None if mean is None else mean.tobytes(), None, 255
    plan = checked_plan(x.shape, x.strides, None, None, numbers, layout, out_layout, swap_rb, dtype)
    return [launch.kernel for launch in images.launches(plan, plan.dense_strides, True)]


def batch(layout, channels, rows=5, columns=67):
    x = pixels(2, rows, columns, channels)
    return x if layout == "NHWC" else np.moveaxis(x, -1, 1).copy()


def test_every_variant_is_launched_and_listed(gpu):
    used = set()
    for (layout, out_layout), channels, dtype in itertools.product(LAYOUTS, range(1, 6), DTYPES):
        x, numbers = batch(layout, channels), statistics(channels)
        check(x, layout=layout, out_layout=out_layout, dtype=dtype, **numbers)
        used.update(kernels_for(x, layout, out_layout, dtype, numbers["mean"]))
    assert used == set(images.variants())


@pytest.mark.parametrize(("layout", "out_layout"), LAYOUTS)
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_common_layouts_take_one_launch_of_the_wide_kernel(layout, out_layout, channels):
    x = pixels(2, 61, 61, 4)[..., :channels]
    views = [x.copy(), x, x[:, 3:50, 5:52], x[:, :, ::-1], x[..., ::-1], x[:, ::2, ::2], x[0]]
    if layout == "NCHW":
        x = batch(layout, channels, 61, 61)
        views = [x, x[..., 3:50, 5:52], x[..., ::-1], x[:, ::-1], x[..., ::2, ::2], x[0]]
    options = [{}, {"mean": statistics(channels)["mean"]}, {"swap_rb": channels > 1}]
    for view, more in itertools.product(views, options):
        assert [k.name for k in kernels_for(view, layout, out_layout, **more)] == ["convert_rows"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_every_misalignment_of_source_and_target(gpu, dtype):
    x = pixels(2100 + 16)
    for start, count in itertools.product(range(16), (16, 30, 2048, 2100)):
        out = np.zeros(count + 8, dtype)[start * 3 % 8 :][:count]
        through_the_device(x[start : start + count], out=out)
        assert_same_bits(out, reference(x[start : start + count], dtype=dtype))


@pytest.mark.parametrize("step", [-17, -16, -7, 0, 2, 13, 16, 17])
def test_the_widest_pixels_and_steps(gpu, step):
    memory = pixels(40_000)
    for channel_stride, out_layout in itertools.product((-5, 1, 5, 6), ("NCHW", "NHWC")):
        x = np.ndarray((2, 1100, 4), np.uint8, memory, 20_000, (3, step, channel_stride))
        with few_blocks():
            check(x, layout="NHWC", out_layout=out_layout, **statistics(4))


@pytest.mark.parametrize("columns", [2, 19])
def test_more_axes_and_frames_than_a_launch_takes(gpu, columns):
    x = pixels(*[3] * 9, columns)[(slice(0, 2),) * 9]
    check(x, **statistics(2))
    frames = list(pixels(2 * images.MOST_FRAMES + 1, 2, columns, 3))
    check(frames, **TO_PLANES, **IMAGENET)


def test_offsets_beyond_32_bits(gpu):
    far = (1 << 32) + 256
    if gpu is simulated:  # pages that are never touched cost nothing
        pages = np.frombuffer(mmap.mmap(-1, far + 4096), np.uint8)
        memory = gpu.cuda.UnownedMemory(pages.ctypes.data, pages.size, pages, 0)
        buffer = gpu.ndarray(pages.shape, np.uint8, gpu.cuda.MemoryPointer(memory, 0))
    else:
        buffer = gpu.empty(far + 4096, np.uint8)
    for columns in (5, 50):
        x = pixels(2, columns)
        source = gpu.ndarray(x.shape, np.uint8, buffer.data, (far, 1))
        target = gpu.ndarray(x.shape, np.float32, buffer[1024:].data, (far, 4))
        for row in range(2):
            source[row] = gpu.asarray(x[row])
        assert_same_bits(to_float(source).get(), reference(x))
        to_float(gpu.asarray(x), out=target)
        assert_same_bits(target[1].get(), reference(x[1]))
        assert not fill_zero(target)[1].get().any()


def test_tensors_in_and_out(gpu):
    x, y = pixels(3, 5, 40), gpu.empty((3, 5, 40), np.float16)
    out, mean = Tensor(y), Tensor(gpu.asarray(np.float32(IMAGENET["mean"])))
    assert to_float(Tensor(gpu.asarray(x)), out=out, mean=mean, std=IMAGENET["std"]) is out
    assert_same_bits(y.get(), reference(x, dtype=np.float16, **IMAGENET))


def test_frames_may_differ_in_strides_and_kind(gpu):
    x = pixels(9, 50, 3)
    frames = (x[:5, :40], x[4:, 10:][::-1], x[1:6, 2:42].copy())
    mixed = (Mirror(frames[0]).array, Mirror(frames[1]).array, Tensor(gpu.asarray(frames[2])))
    assert_same_bits(to_float(mixed, **TO_PLANES).get(), reference(frames, **TO_PLANES))


def test_out_may_overlap_the_images(gpu):
    out = gpu.empty(50_000, np.float32)
    x = out.view(np.uint8)[7:50_007]
    x.set(pixels(50_000))
    assert to_float(Tensor(x), out=out) is out
    assert_same_bits(out.get(), reference(pixels(50_000)))


def test_work_follows_the_current_stream_of_the_images_device(gpu):
    last = gpu.cuda.runtime.getDeviceCount() - 1
    with gpu.cuda.Device(last), gpu.cuda.Stream(non_blocking=True):
        for seed in range(8):
            x = gpu.asarray(pixels(300 + seed))
            with gpu.cuda.Device(0):
                y = to_float(x)
                assert gpu.cuda.runtime.getDevice() == 0
            assert y.device.id == last
            assert_same_bits(y.get(), reference(pixels(300 + seed)))


def test_bad_input_is_named(gpu):
    host = pixels(4, 5, 3)
    x, floats = gpu.asarray(host), gpu.empty(host.shape, np.float32)
    cases = [
        (floats, {}, TypeError, "images must be uint8, got dtype float32"),
        ([x, x[1:]], {}, ValueError, "images[1] has shape (3, 5, 3), but images[0]"),
        ([host, x], {}, TypeError, "images[1] is on GPU 0, but images[0], of type ndarray, is not"),
        (x, {"out": np.empty(host.shape, "f")}, TypeError, "but out, of type ndarray, is not"),
        (host, {"out": floats}, TypeError, "call jitcore.upload"),
        (x, {"out": floats[1:]}, ValueError, "the result has (4, 5, 3)"),
        (x, {"out": gpu.broadcast_to(floats[0], host.shape)}, ValueError, "out is broadcast"),
        (x, {"out_layout": ["NHWC"]}, ValueError, "out_layout must be"),
        (x, IMAGENET, ValueError, "layout='NHWC' would fit"),
    ]
    if gpu.cuda.runtime.getDeviceCount() > 1:
        with gpu.cuda.Device(1):
            elsewhere = gpu.empty(host.shape, np.float32)
        cases.append((x, {"out": elsewhere}, ValueError, "out is on GPU 1"))
    for given, options, kind, message in cases:
        with pytest.raises(kind, match=re.escape(message)) as caught:
            to_float(given, **options)
        assert isinstance(caught.value, JitcoreError)
