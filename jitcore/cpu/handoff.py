"""The native side of `team`: offering a batch to workers, and taking its pieces in turns."""

from typing import Any

from jitcore.cpu.compiler import KernelSource, helper
from jitcore.cpu.intrinsics import divide
from jitcore.cpu.sharing import address_of, call_c, exchange, observe, publish, record_at
from jitcore.cpu.team import ASLEEP, LOOKS_BEFORE_SLEEP, TAKEN, WATCHING, Batch, Worker

_batch_at, _worker_at = record_at(Batch), record_at(Worker)
_NEXT, _SEATS, _STATUS = Batch.next.offset, Batch.seats.offset, Batch.status.offset


@helper
def _run_piece(address: int, seat: int) -> bool:
    """Run a piece, if any is left. They shrink, to be few and yet let threads finish together."""
    batch = _batch_at(address)
    while True:
        start = observe(address + _NEXT)
        left = batch.stop - start
        if left <= 0:
            return False
        size = divide(left, 2 * batch.threads)[0]
        size = size if size > batch.least else batch.least
        size = divide(size + batch.cut - 1, batch.cut)[0] * batch.cut
        stop = start + size if size < left else batch.stop
        if exchange(address + _NEXT, start, stop) == start:
            if call_c(batch.kernel, (batch.jobs + seat * batch.stride, start, stop)):
                publish(address + _STATUS, 1)
            return True


def lead() -> KernelSource:
    """Run a batch, and return its status once no worker holds it any more."""

    def kernel(job: Any, start: int, stop: int) -> int:
        address = address_of(job)
        batch = _batch_at(address)
        wanted, working = batch.threads - 1, True
        while working:  # workers that other callers hold may come free between pieces
            mailbox = batch.workers
            while wanted and mailbox:
                worker, state = _worker_at(mailbox), observe(mailbox)
                if state <= ASLEEP and exchange(mailbox, state, address) == state:
                    wanted -= 1
                    if state == ASLEEP:
                        call_c(worker.release, (worker.lock,))
                mailbox = worker.next
            working = _run_piece(address, 0)
        mailbox = batch.workers
        while mailbox:
            exchange(mailbox, address, WATCHING)  # withdraws an offer that was not taken
            while observe(mailbox) == address + TAKEN:
                call_c(batch.give_way, ())
            mailbox = _worker_at(mailbox).next
        return int(observe(address + _STATUS))

    return kernel


def serve() -> KernelSource:
    """A worker's whole life. Whoever takes its mailbox out of ASLEEP releases its lock, once."""

    def kernel(job: Any, start: int, stop: int) -> int:
        mailbox = address_of(job)
        worker, looks = _worker_at(mailbox), 0
        while mailbox:
            batch = observe(mailbox)
            if batch == WATCHING:
                looks += 1
                if looks < LOOKS_BEFORE_SLEEP:
                    call_c(worker.give_way, ())
                elif exchange(mailbox, WATCHING, ASLEEP) == WATCHING:
                    call_c(worker.acquire, (worker.lock, 1))
                    looks = 0
            elif exchange(mailbox, batch, batch + TAKEN) == batch:
                seat = 1
                while exchange(batch + _SEATS, seat - 1, seat) != seat - 1:
                    seat += 1
                while _run_piece(batch, seat):
                    pass
                publish(mailbox, WATCHING)
                looks = 0
        return 0

    return kernel
