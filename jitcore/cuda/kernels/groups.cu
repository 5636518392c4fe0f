// Kernels with a thread for each group.
#include "scales.cuh"

#define EACH_GROUP(group) for (i64 group = thread_index(); group < groups; group += thread_count())

static_assert(sizeof(Search) == 16, "the launch reserves this much for each group");

// Turns ranges into minmax parameters, and starts the searches if there are any.
KERNEL fit_groups(const u32* aboves, const u32* belows, float* scales, u8* zeros, Search* searches,
                  int symmetric, u32* failed, i64 groups, Format format) {
    EACH_GROUP(group) {
        const Parameters found = fit(format, symmetric, aboves[group], belows[group], failed);
        scales[group] = found.scale;
        write_zero(zeros, group, found.zero);
        if (searches) searches[group] = {0, found.scale, 1.0f};
    }
}

// Keeps a trial that is the best so far, and clears the totals for the next.
KERNEL judge_groups(u64* totals, Search* searches, float* scales, int trial, i64 group_size,
                    i64 groups, Format format) {
    EACH_GROUP(group) {
        searches[group].judge(trial, totals[group], group_size);
        scales[group] = searches[group].result();
        totals[group] = 0;
    }
}

// Sets `failed` unless every scale is positive and finite, and every zero point is a code.
KERNEL check_groups(const float* scales, const u8* zeros, u32* failed, i64 groups, Format format) {
    EACH_GROUP(group) {
        const int zero = !zeros ? 0 : format.lowest < 0 ? i8(zeros[group]) : zeros[group];
        const bool usable = scales[group] > 0.0f && !overflows(scales[group]);
        if (!usable || zero < format.lowest || zero > format.highest) *failed = 1;
    }
}
