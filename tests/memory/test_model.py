"""The pool beside a model of it in plain Python."""

import itertools

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jitcore import Pool
from jitcore.memory import PoolStats, block_size

SIZES = st.sampled_from([0, 1, 60, 64, 65, 1000, 131_000, 131_073, 1 << 20, (2 << 20) + 1])
INDICES = st.integers(0, 50)


class Machine(RuleBasedStateMachine):
    @initialize(cap=st.sampled_from([0, 200, 300_000, 4 << 20, 1 << 30]))
    def start(self, cap):
        self.pool, self.cap = Pool(cap), cap
        self.live, self.marks = [], itertools.cycle(range(1, 256))
        self.cached = []  # block sizes, the least recently used first
        self.hits = self.misses = self.in_use = self.peak = 0

    def take(self, size):
        block = block_size(size)
        if block in self.cached:
            del self.cached[-1 - self.cached[::-1].index(block)]
            self.hits += 1
        else:
            self.misses += 1
        self.in_use += block
        self.peak = max(self.peak, self.in_use)

    def give(self, size):
        block = block_size(size)
        self.in_use -= block
        if block <= self.cap:
            self.cached.append(block)
        while sum(self.cached) > self.cap:
            del self.cached[0]

    def keep(self, array):
        array.fill(mark := next(self.marks))
        self.live.append((array, mark))

    @rule(size=SIZES | st.integers(0, 5000), zeroed=st.booleans(), entered=st.booleans())
    def allocate(self, size, zeroed, entered):
        name = "zeros" if zeroed else "empty"
        if entered:
            with self.pool:
                array = getattr(np, name)(size, np.uint8)
        else:
            array = getattr(self.pool, name)(size, np.uint8)
        self.take(size)
        assert not (zeroed and array.any())
        self.keep(array)

    @precondition(lambda self: self.live)
    @rule(indices=st.lists(INDICES, min_size=1, max_size=4))
    def drop(self, indices):
        for index in indices[: len(self.live)]:
            array, mark = self.live.pop(index % len(self.live))
            assert (array == mark).all()
            self.give(array.size)

    @precondition(lambda self: self.live)
    @rule(index=INDICES, size=SIZES)
    def resize(self, index, size):
        array, mark = self.live.pop(index % len(self.live))
        old = array.size
        array.resize(size, refcheck=False)
        if block_size(size) != block_size(old):
            self.take(size)
            self.give(old)
        assert (array[:old] == mark).all() and not array[old:].any()
        self.keep(array)

    @rule()
    def trim(self):
        assert self.pool.trim() == sum(self.cached)
        self.cached.clear()

    @invariant()
    def arrays_are_aligned_and_apart(self):
        spans = sorted((array.ctypes.data, max(array.size, 1)) for array, _ in self.live)
        assert all(start % 64 == 0 for start, _ in spans)
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))

    @invariant()
    def statistics_are_exact_and_the_cap_holds(self):
        stats = self.pool.stats()
        assert stats == PoolStats(self.hits, self.misses, self.in_use, sum(self.cached), self.peak)
        assert stats.bytes_cached <= self.cap


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=40, stateful_step_count=40)
