// uint8 images to floats, a piece of a row for each warp.
//
// The warp copies the piece's bytes to shared memory, and picks them from there in the order of the
// result. So both sides of global memory see only neighbouring, aligned 16-byte accesses, whatever
// the layouts, the step between pixels and the alignment of a row. A table of each channel's 256
// values spares two divisions for each element, and has their bits.
//
// Of the CHANNELS channels, each has its own plane or all are interleaved, as SOURCE_PLANES and
// TARGET_PLANES (CHANNELS or 1) say. A piece has at most SPAN bytes in each source plane.
#include "pixels.cuh"

static_assert(THREADS == 256, "each thread fills one column of the table");
constexpr int WARPS = THREADS / WARP;
constexpr int PITCH = SPAN + WIDEST;  // a span keeps its misalignment in shared memory

struct Row {
    i64 width;  // in pixels
    u64 pieces;
    i32 piece_width;
    i32 step;         // bytes to the source's next pixel, of either sign
    i32 pixel_bytes;  // from a pixel's lowest byte to its highest, within a source plane
};

// Neighbouring elements as aligned vectors, and fewer than WARP others before and after them.
template <class T>
struct Run {
    static constexpr int N = WIDEST / sizeof(T);
    int head, vectors;

    DEVICE Run(const T* start, int count) {
        head = min(count, (WIDEST - misalignment(start)) % WIDEST / int(sizeof(T)));
        vectors = (count - head) / N;
    }
    DEVICE int vector(int index) const { return head + index * N; }
    DEVICE int other(int lane) const { return lane < head ? lane : lane + vectors * N; }
};

// Every load is under way before the first is waited for.
DEVICE void stage(const u8* const (&spans)[SOURCE_PLANES], int bytes, u8* shared, int lane) {
    constexpr int ROUNDS = SPAN / (WARP * WIDEST);
    Vector<u32, 4> words[SOURCE_PLANES][ROUNDS] = {};
    u8 others[SOURCE_PLANES] = {};
#pragma unroll
    for (int plane = 0; plane < SOURCE_PLANES; ++plane) {
        const Run<u8> run(spans[plane], bytes);
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const int index = round * WARP + lane;
            const auto* from = reinterpret_cast<const u32*>(spans[plane] + run.vector(index));
            if (index < run.vectors) words[plane][round] = load<4>(from);
        }
        if (run.other(lane) < bytes) others[plane] = spans[plane][run.other(lane)];
    }
#pragma unroll
    for (int plane = 0; plane < SOURCE_PLANES; ++plane) {
        const Run<u8> run(spans[plane], bytes);
        u8* copy = shared + plane * PITCH + misalignment(spans[plane]);
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            const int index = round * WARP + lane;
            auto* to = reinterpret_cast<u32*>(copy + run.vector(index));
            if (index < run.vectors) store(to, words[plane][round]);
        }
        if (run.other(lane) < bytes) copy[run.other(lane)] = others[plane];
    }
}

// Writes element(first, k) to target[first + k], for all of `count`.
template <class Element>
DEVICE void emit(OUTPUT* target, int count, int lane, Element element) {
    const Run<OUTPUT> run(target, count);
#pragma unroll 1
    for (int index = lane; index < run.vectors; index += WARP) {
        Vector<OUTPUT, Run<OUTPUT>::N> values;
#pragma unroll
        for (int k = 0; k < Run<OUTPUT>::N; ++k) values[k] = element(run.vector(index), k);
        store(target + run.vector(index), values);
    }
    if (run.other(lane) < count) target[run.other(lane)] = element(run.other(lane), 0);
}

// items[index], without the indexing that would move the items out of registers.
DEVICE int pick(const int (&items)[CHANNELS], int index) {
    int item = items[0];
#pragma unroll
    for (int i = 1; i < CHANNELS; ++i) item = index == i ? items[i] : item;
    return item;
}

// `axes` run over the rows, and `count` is the number of pieces in all frames.
KERNEL convert_rows(const u8* __restrict__ source, u8* __restrict__ target, u64 count,
                    Frames frames, Axes axes, Channels channels, Row row) {
    constexpr int INTERLEAVED = CHANNELS / TARGET_PLANES;
    __shared__ OUTPUT table[CHANNELS][256];
    __shared__ uint4 staged[WARPS][SOURCE_PLANES * PITCH / WIDEST];

#pragma unroll
    for (int c = 0; c < CHANNELS; ++c) {
        const u8 byte = threadIdx.x;
        table[c][byte] = normalize(byte, channels.divisor, channels.mean[c], channels.std[c]);
    }
    __syncthreads();

    const int lane = threadIdx.x % WARP;
    u8* shared = reinterpret_cast<u8*>(staged[threadIdx.x / WARP]);
    for (u64 piece = u64(thread_index()) / WARP; piece < count; piece += thread_count() / WARP) {
        const Place place = locate(frames, axes, piece / row.pieces);
        const i64 left = i64(piece % row.pieces) * row.piece_width;
        const int width = int(min(i64(row.piece_width), row.width - left));
        const int reach = (width - 1) * row.step, behind = max(-reach, 0);

        const u8* spans[SOURCE_PLANES];
        int origins[CHANNELS];  // where each channel of the first pixel is in shared memory
#pragma unroll
        for (int c = 0; c < CHANNELS; ++c) {
            const int plane = c % SOURCE_PLANES;
            const i64 offset = channels.source_offsets[c], within = SOURCE_PLANES == 1 ? offset : 0;
            spans[plane] = source + place.source + left * row.step - behind + (offset - within);
            origins[c] = plane * PITCH + misalignment(spans[plane]) + behind + int(within);
        }
        stage(spans, abs(reach) + row.pixel_bytes, shared, lane);
        __syncwarp();

#pragma unroll
        for (int plane = 0; plane < TARGET_PLANES; ++plane) {
            u8* line = target + place.target + plane * channels.target_stride;
            OUTPUT* start = reinterpret_cast<OUTPUT*>(line) + left * INTERLEAVED;
            emit(start, width * INTERLEAVED, lane, [&](u32 first, int k) {
                // Split so that a vector's elements of one channel share the division.
                const u32 index = first + k % INTERLEAVED;
                const int c = plane + index % INTERLEAVED;
                const int pixel = index / INTERLEAVED + k / INTERLEAVED;
                return table[c][shared[pick(origins, c) + pixel * row.step]];
            });
        }
        __syncwarp();  // the next piece goes where this one is
    }
}
