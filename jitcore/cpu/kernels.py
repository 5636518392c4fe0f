"""The `kernel` decorator, and how a kernel's range is split over threads."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, ParamSpec, TypeAlias, cast

from jitcore.cpu.native import NativeFunction
from jitcore.cpu.threads import get_num_threads, run_pieces

# Work is counted in elements, each costing about as much as quantizing one float.
ELEMENTS_PER_THREAD = 1 << 18  # less work than this does not pay for waking a thread
ELEMENTS_PER_ROUND = 1 << 25  # for each thread between returns to Python, which notices Ctrl-C
STREAMING_BYTES = 1 << 24  # an output this large would only push its input out of the cache
_PIECES_PER_THREAD = 16  # at most, for the least work that gets a thread

KernelSource: TypeAlias = Callable[..., int | None]
_Options = ParamSpec("_Options")


class CpuKernel(NativeFunction):
    """Call it to run it on this thread. If it starts with `start, stop`, it can be `split`."""

    def split(
        self,
        count: int,
        *arguments: Any,
        work: int,
        step: int = 1,
        threads: int | None = None,
        per_thread: Sequence[Any] = (),
    ) -> int:
        """Call `kernel(start, stop, *arguments)` on pieces that cover `range(count)` once.

        Returns 0, or a piece's result that was not 0; other pieces may then have been left out.

        Args:
            work: What the whole range costs, in elements.
            step: Pieces start on multiples of this.
            threads: How many to use. By default as many as `work` pays for.
            per_thread: Values for the kernel's last parameter, such as scratch memory, of which
                each thread gets its own. No more threads than these are used.
        """
        if threads is None:
            if work < 2 * ELEMENTS_PER_THREAD:
                frame = self.frame(0, count, *arguments, *per_thread[:1])
                return self.checked(self.load().call(frame))
            threads = threads_for(work)
        if per_thread:
            frames = [self.frame(0, 0, *arguments, own) for own in per_thread[:threads]]
        else:
            frames = [self.frame(0, 0, *arguments)] * threads
        code, work = self.load(), max(work, 1)
        least = count * ELEMENTS_PER_THREAD // (_PIECES_PER_THREAD * work) + 1
        per_round = (count * ELEMENTS_PER_ROUND // (work * step) + 1) * step * len(frames)
        for start in range(0, count, per_round):
            stop = min(start + per_round, count)
            if result := run_pieces(code, frames, start, stop, step, least):
                return self.checked(result)
        return 0


def kernel(function: KernelSource) -> CpuKernel:
    """Make a kernel of a function whose parameters are annotated with the types in `arguments`.

    It is compiled when it is first called, and later processes load it from the disk.
    """
    if function.__closure__:  # the cache could not tell one closure from another
        raise TypeError(f"{function.__name__} is a closure; return it from a kernel_template")
    return CpuKernel(function)


def kernel_template(build: Callable[_Options, KernelSource]) -> Callable[_Options, CpuKernel]:
    """`kernel` for a function that depends on options, which are constants to the compiler.

    `build(*options)` returns the function. An option is a number, a string, None, or has a `name`.
    """

    @cache
    @wraps(build)
    def variant(*options: Any) -> CpuKernel:
        names = (str(getattr(option, "name", option)) for option in options)
        function = cast(Callable[..., KernelSource], build)(*options)
        return CpuKernel(function, "-".join([f"{build.__module__}.{build.__qualname__}", *names]))

    return cast(Callable[_Options, CpuKernel], variant)


def threads_for(work: int, most: int = sys.maxsize) -> int:
    """How many threads this many elements pay for: at least 1, and otherwise at most `most`."""
    paid = work // ELEMENTS_PER_THREAD
    return 1 if paid < 2 or most < 2 else min(get_num_threads(), paid, most)
