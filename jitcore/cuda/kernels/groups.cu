// Kernels with a thread for each group.
#include "scales.cuh"

#define EACH_GROUP(group) for (i64 group = thread_index(); group < groups; group += thread_count())

static_assert(sizeof(Search) == 16, "the launch reserves this much for each group");

// Turns ranges into minmax parameters, and starts the searches if there are any.
KERNEL fit_groups(const u32* aboves, const u32* belows, void* scales, void* zeros,
                  Search* searches, int symmetric, u32* failed, i64 groups, Format format) {
    EACH_GROUP(group) {
        const Parameters found = fit(format, symmetric, aboves[group], belows[group], failed);
        write_scale(format, scales, group, found.scale);
        write_zero(format, zeros, group, found.zero);
        if (searches) searches[group] = {0, found.scale, 1.0f};
    }
}

// Keeps a trial that is the best so far, and clears the totals for the next.
KERNEL keep_best_scales(u64* totals, Search* searches, void* scales, int trial, i64 group_size,
                    Trials trials, i64 groups, Format format) {
    EACH_GROUP(group) {
        searches[group].keep_best(trials, trial, totals[group], group_size);
        write_scale(format, scales, group, searches[group].result(format));
        totals[group] = 0;
    }
}

// Sets `failed` unless every scale is positive and finite, and every zero point is a code.
KERNEL check_groups(const void* scales, const void* zeros, u32* failed, i64 groups, Format format) {
    EACH_GROUP(group) {
        const float scale = decode_scale(format, load_scale(format, scales, group));
        const u32 stored = load_zero(format, zeros, group);
        const int extended = format.bits == 16 ? i16(stored) : i8(stored);
        const int zero = format.lowest < 0 ? extended : int(stored);
        const bool usable = scale > 0.0f && !overflows(scale);
        if (!usable || zero < format.lowest || zero > format.highest) *failed = 1;
    }
}
