"""Devices, streams and events."""

import threading
from collections import defaultdict

from tests.cuda.simulated import runtime
from tests.cuda.simulated.machine import machine


class _Current(threading.local):
    def __init__(self):
        self.streams = defaultdict(list)  # a stack for each device
        self.active = {}
        self.entered = []


_current = _Current()


class Device:
    def __init__(self, device=None):
        self.id = runtime.getDevice() if device is None else int(device)
        self._previous = []

    compute_capability = "80"

    @property
    def attributes(self):
        return {"MultiProcessorCount": 2, "MaxThreadsPerMultiProcessor": 2048}

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        previous = runtime.getDevice()
        runtime.setDevice(self.id)
        self._previous.append(previous)
        return self

    def __exit__(self, *args):
        runtime.setDevice(self._previous.pop())

    def synchronize(self):
        machine.finish(self.id)


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._device, self._work = runtime.getDevice(), None

    @property
    def done(self):
        machine.advance()
        return self._work is None or self._work.done

    def record(self, stream=None):
        queue = (stream or get_current_stream())._queue
        if queue.device != self._device:
            raise runtime.CUDARuntimeError(400)
        self._work = machine.submit(queue)

    def synchronize(self):
        if self._work:
            machine.wait(self._work)


class Stream:
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        self.device_id = -1 if null else runtime.getDevice()
        self.ptr = 0 if null else machine.create_queue(self.device_id, non_blocking)

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        stream.ptr = obj.__cuda_stream__()[1]  # as in CuPy, its device stays unknown
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    @property
    def _queue(self):
        return machine.queue(self.ptr, runtime.getDevice())

    def use(self):
        device = runtime.getDevice()
        if self.device_id not in (-1, device):
            raise RuntimeError(f"a stream of device {self.device_id} on device {device}")
        _current.active[device] = self
        return self

    def __enter__(self):
        self.use()
        device = runtime.getDevice()
        _current.streams[device].append(self)
        _current.entered.append(device)
        return self

    def __exit__(self, *args):
        # As in CuPy, this restores the enclosing `with`, and forgets what `use` chose.
        device = _current.entered.pop()
        stack = _current.streams[device]
        stack.pop()
        _current.active[device] = stack[-1] if stack else Stream.null

    @property
    def done(self):
        machine.advance()
        return not self._queue.pending

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        machine.submit(self._queue, after=[event._work] if event._work else [])

    def synchronize(self):
        machine.wait(machine.submit(self._queue))


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return _current.active.get(runtime.getDevice() if device_id == -1 else device_id, Stream.null)


def defer(action, *arrays):
    """Queue `action` on the current stream. The arrays that it uses must be on that device."""
    queue = get_current_stream()._queue
    for array in arrays:
        if array.device.id != queue.device:
            raise ValueError(f"an array of device {array.device.id} used on device {queue.device}")
    return machine.submit(queue, action)
