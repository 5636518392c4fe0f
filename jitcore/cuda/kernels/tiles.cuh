// Which elements a thread holds, and how threads that share a group combine what they found.
// jitcore/cuda/tiling.py chooses the numbers, and formats/layout.py defines slabs and groups.
//
// A thread holds VECTORS vectors of WIDTH consecutive elements. A team is 2^across x 2^down
// threads, and neighbouring threads hold neighbouring vectors. WALK says how groups lie:
//   RUNS     A slab is one group. The team holds a piece of it, in vectors that are aligned in the
//            tensor, so the first and the last may be partial.
//   BLOCKS   Short, equal runs of whole vectors. Each vector of a thread is from another run, which
//            keeps as many loads in flight as for long ones.
//   COLUMNS  Each element of a vector has its own group, and the thread's vectors go down the rows.
#pragma once
#include "common.cuh"

#define RUNS 0
#define BLOCKS 1
#define COLUMNS 2

constexpr int VECTORS = 32 / WIDTH;
constexpr int GROUPS = WALK == RUNS ? 1 : WALK == BLOCKS ? VECTORS : WIDTH;  // of one thread

// Without a cap on registers, too few threads fit on a multiprocessor to hide the loads' latency.
#ifndef REGISTERS
#define REGISTERS (WALK == RUNS ? 64 : 80)
#endif
#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 65536 / REGISTERS / THREADS)

#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

// Which of the thread's groups holds element i of its vector v.
DEVICE constexpr int group_of(int v, int i) {
    return WALK == RUNS ? 0 : WALK == BLOCKS ? v : i;
}

struct Tiling {
    i64 steps;  // how many times a block of threads is filled with teams
    i64 slabs;
    i64 length;
    i64 inner;
    i64 block;
    i64 blocks;
    i64 period;
    i64 pieces;  // teams down one slab
    i64 strips;  // and across it
    int across;
    int down;
};

// A grid-stride loop. All threads of a block iterate equally often, as barriers and shuffles need.
#define EACH_STEP(step) for (i64 step = blockIdx.x; step < tiling.steps; step += gridDim.x)

// Returns the quotient, and leaves the remainder. Most layouts need no real division.
DEVICE i64 split(i64& number, i64 divisor) {
    if (number < divisor) return 0;
    const i64 quotient = divisor == 1 ? number : i64(u64(number) / u64(divisor));
    number -= quotient * divisor;
    return quotient;
}

DEVICE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }

// How many of `room` places, taken 2^shift apart from the first, a thread's vectors fill.
DEVICE int vectors_within(i64 room, int shift) {
    return room <= 0 ? 0 : int(lesser(VECTORS, ((room - 1) >> shift) + 1));
}

struct Tile {
    i64 first, stride;  // vector v starts at element first + v * stride
    i64 first_group;
    int group_stride;
    int count;                        // vectors with any element
    int skipped = 0;                  // elements at the start of vector 0 that are another slab's
    int width = WIDTH, last = WIDTH;  // where the elements end in each vector, and in the last
    bool whole = true;                // every vector is full and aligned
    bool leads;                       // whether this thread writes its groups' results

    DEVICE Tile(const Tiling& tiling, i64 step) {
        const int team_shift = tiling.across + tiling.down;
        const int teams = THREADS >> team_shift, team = threadIdx.x >> team_shift;
        const int x = threadIdx.x & ((1 << tiling.across) - 1);
        const int y = (threadIdx.x >> tiling.across) & ((1 << tiling.down) - 1);
        leads = y == 0;
        group_stride = WALK == BLOCKS ? teams : 1;
        if (WALK == BLOCKS) {
            first_group = step * VECTORS * teams + team;
            first = first_group * tiling.block + y * WIDTH;
            stride = teams * tiling.block;
            count = 0;
            UNROLLED(v, VECTORS) count += first_group + v * teams < tiling.slabs;
            if (y * WIDTH >= tiling.block) count = 0;
            return;
        }
        i64 strip = step * teams + team;
        i64 piece = split(strip, tiling.strips);
        const i64 slab = split(piece, tiling.pieces);
        i64 cut = slab, group = slab;
        const i64 outer = split(cut, tiling.blocks);
        split(group, tiling.period);
        const i64 start = outer * tiling.length + cut * tiling.block;
        const i64 left = slab < tiling.slabs ? tiling.length - cut * tiling.block : 0;
        const i64 rows = lesser(tiling.block, left);
        const i64 place = ((piece * VECTORS) << tiling.down) + y;
        if (WALK == RUNS) {
            const int lead_in = int(start & (WIDTH - 1));
            const i64 room = rows ? lead_in + rows - place * WIDTH : 0;
            first = start - lead_in + place * WIDTH;
            stride = i64(WIDTH) << tiling.down;
            first_group = group;
            count = vectors_within((room + WIDTH - 1) / WIDTH, tiling.down);
            skipped = place == 0 ? lead_in : 0;
            last = count ? int(lesser(WIDTH, room - (count - 1) * stride)) : WIDTH;
            whole = skipped == 0 && last == WIDTH;
        } else {
            const i64 column = ((strip << tiling.across) + x) * WIDTH;
            first = (start + place) * tiling.inner + column;
            first_group = group * tiling.inner + column;
            count = column < tiling.inner ? vectors_within(rows - place, tiling.down) : 0;
            // Not loop-invariant on purpose: the compiler would hoist and spill its multiples.
            stride = count ? tiling.inner << tiling.down : 0;
            width = last = int(lesser(WIDTH, tiling.inner - column));
            whole = (tiling.inner & (WIDTH - 1)) == 0;
        }
    }

    DEVICE i64 index(int v) const { return first + v * stride; }
    DEVICE int begin(int v) const { return v == 0 ? skipped : 0; }
    DEVICE int end(int v) const { return v >= count ? 0 : v == count - 1 ? last : width; }
    DEVICE bool holds(int v, int i) const { return i >= begin(v) && i < end(v); }

    DEVICE i64 group(int g) const { return first_group + g * group_stride; }
    DEVICE bool has_group(int g) const { return WALK == BLOCKS ? g < count : count && g < width; }
};

struct Maximum {
    DEVICE u32 operator()(u32 a, u32 b) const { return a > b ? a : b; }
};

struct Sum {
    DEVICE u64 operator()(u64 a, u64 b) const { return a + b; }
};

// Gives every thread of a team the total of each group. The whole block must call it.
template <class T, class Combine>
DEVICE void combine_in_team(const Tiling& tiling, T (&totals)[GROUPS], Combine combine) {
    const int row = 1 << tiling.across, team = row << tiling.down;
    for (int distance = row; distance < team && distance < WARP; distance *= 2) {
        UNROLLED(g, GROUPS) {
            totals[g] = combine(totals[g], __shfl_xor_sync(ALL_LANES, totals[g], distance));
        }
    }
#if WALK != BLOCKS  // whose teams fit in a warp
    if (team <= WARP || tiling.down == 0) return;
    __shared__ T partial[GROUPS][THREADS];
    UNROLLED(g, GROUPS) partial[g][threadIdx.x] = totals[g];
    __syncthreads();
    for (int distance = WARP; distance < team; distance += WARP) {  // a row is no wider than a warp
        UNROLLED(g, GROUPS) totals[g] = combine(totals[g], partial[g][threadIdx.x ^ distance]);
    }
    __syncthreads();
#endif
}
