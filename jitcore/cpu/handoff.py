"""The native side of the thread pool: offering a range to workers, and taking its pieces in turns.

A worker watches its mailbox for a moment after each range, since calls tend to come in runs, and
then sleeps on a lock. Whoever takes a mailbox out of ASLEEP releases that lock, once.
"""

import ctypes
import sys
from functools import cache
from typing import Annotated, Any

from numpy import int64

from jitcore.cpu.arguments import Address, Atomic, Function, Record
from jitcore.cpu.helpers import helper
from jitcore.cpu.intrinsics import (
    array_at,
    divide,
    exchange,
    invoke,
    new_record,
    observe,
    publish,
    record_at,
)
from jitcore.cpu.native import NativeFunction

# A mailbox's state is one of these, or the address of a range on offer, or that address + TAKEN.
WATCHING, ASLEEP, UNSERVED = 0, 2, 4
TAKEN = 1
_LOOKS_BEFORE_SLEEP = 200  # each yields the CPU, which takes about a microsecond


class Mailbox(Record):
    state: Atomic
    lock: Address  # one of CPython's native locks, which any thread may release without the GIL
    acquire: Function
    release: Function
    yield_cpu: Function
    padding: Annotated[bytes, ctypes.c_char * 88]  # keeps other mailboxes off its cache line


class SharedRange(Record):
    """Calls of a kernel on pieces of `range(next, stop, step)`, each thread with its own frame."""

    next: Atomic
    joined: Atomic  # the number of workers so far; the caller is thread 0
    result: Atomic  # of a piece, if that was not 0
    stop: int
    step: int
    least: int  # in a piece, but for the last
    entry: int  # the kernel's `frame_entry`
    frames: int  # the address of the first
    frame_bytes: int
    threads: int


def new_mailbox() -> Mailbox:
    """A mailbox that nobody serves yet, with its lock held."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    if not lock:
        raise RuntimeError("can't allocate lock")
    mailbox = Mailbox(state=UNSERVED, lock=lock, **_c_functions())
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(mailbox.acquire)(lock, 1)
    return mailbox


@cache
def _c_functions() -> dict[str, Any]:
    if sys.platform == "win32":
        yield_cpu = ctypes.WinDLL("kernel32")["SwitchToThread"]
    else:
        yield_cpu = ctypes.CDLL(None)["sched_yield"]
    locking = {name: ctypes.pythonapi[f"PyThread_{name}_lock"] for name in ("acquire", "release")}
    return {"yield_cpu": yield_cpu, **locking}


@helper
def _offer(mailbox: Mailbox, message: int) -> bool:
    """Put `message` in the mailbox and wake its worker, if that is idle."""
    while True:
        state = observe(mailbox.state)
        if state > ASLEEP:
            return False
        if exchange(mailbox.state, state, message) == state:
            if state == ASLEEP:
                invoke(mailbox.release, mailbox.lock)
            return True


@helper
def _run_piece(shared: SharedRange, thread: int) -> bool:
    """Run a piece, if any is left. They shrink, to be few and yet let threads finish together."""
    while True:
        start = observe(shared.next)
        left = shared.stop - start
        if left <= 0:
            return False
        size = divide(left, 2 * shared.threads)[0]
        size = size if size > shared.least else shared.least
        size = divide(size + shared.step - 1, shared.step)[0] * shared.step
        stop = start + size if size < left else shared.stop
        if exchange(shared.next, start, stop) == start:
            frame = array_at(shared.frames + thread * shared.frame_bytes, int64)
            frame[0], frame[1] = start, stop
            result = invoke(shared.entry, frame)
            if result:
                publish(shared.result, result)
            return True


@NativeFunction
def lead(
    start: int,
    stop: int,
    step: int,
    least: int,
    entry: int,
    frames: int,
    frame_bytes: int,
    threads: int,
    mailboxes: tuple[Mailbox, ...],
) -> int:
    """Work through a SharedRange with idle workers. Return its result once none holds it."""
    shared = new_record(SharedRange)
    shared.next, shared.stop, shared.step, shared.least = start, stop, step, least
    shared.entry, shared.frames, shared.frame_bytes = entry, frames, frame_bytes
    shared.threads, shared.joined, shared.result = threads, 0, 0
    wanted, working = threads - 1, True
    while working:  # workers that other callers hold may come free between pieces
        for index in range(len(mailboxes)):
            if wanted and _offer(mailboxes[index], shared.address):
                wanted -= 1
        working = _run_piece(shared, 0)
    for index in range(len(mailboxes)):
        mailbox = mailboxes[index]
        exchange(mailbox.state, shared.address, WATCHING)  # withdraws an offer that was not taken
        while observe(mailbox.state) == shared.address + TAKEN:
            invoke(mailbox.yield_cpu)
    return int(observe(shared.result))


@NativeFunction
def serve(mailbox: Mailbox) -> None:
    """Work on the ranges that are offered, until `dismiss`."""
    looks = 0
    while True:
        state = observe(mailbox.state)
        if state == UNSERVED:
            return
        if state == WATCHING:
            looks += 1
            if looks < _LOOKS_BEFORE_SLEEP:
                invoke(mailbox.yield_cpu)
            elif exchange(mailbox.state, WATCHING, ASLEEP) == WATCHING:
                invoke(mailbox.acquire, mailbox.lock, 1)
                looks = 0
        elif exchange(mailbox.state, state, state + TAKEN) == state:
            shared, thread = record_at(state, SharedRange), 1
            while exchange(shared.joined, thread - 1, thread) != thread - 1:
                thread += 1
            while _run_piece(shared, thread):
                pass
            publish(mailbox.state, WATCHING)
            looks = 0


@NativeFunction
def dismiss(mailbox: Mailbox) -> None:
    """Make `serve` return, unless it is working on a range."""
    _offer(mailbox, UNSERVED)
