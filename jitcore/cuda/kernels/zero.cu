#include "strided.cuh"

// Zeroes a run of `length` bytes at each place of `axes`.
//
// A thread takes one aligned slot of WIDEST bytes, so only the ends of a run need narrow stores.
// No run touches more than `slots` slots, and `count` is that times the number of runs.
KERNEL zero(u8* target, Axes axes, i64 length, u64 slots, u64 count) {
    for (u64 index = thread_index(); index < count; index += thread_count()) {
        u8* run = target + locate(axes, index / slots).target;
        const i64 slot = i64(index % slots) * WIDEST - misalignment(run);
        u8* first = run + max(slot, i64(0));
        const int bytes = int(run + min(slot + WIDEST, length) - first);
        if (bytes == WIDEST) {
            store(first, Vector<u8, WIDEST>{});
        } else if ((misalignment(first) | bytes) % 4 == 0) {
            for (int i = 0; i < bytes; i += 4) store(first + i, Vector<u8, 4>{});
        } else {
            for (int i = 0; i < bytes; ++i) first[i] = 0;
        }
    }
}
