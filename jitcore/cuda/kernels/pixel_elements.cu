// uint8 images to floats, an element at a time: for the layouts that have no rows to speak of.
#include "pixels.cuh"

// The channels are one of `axes`, with a source stride of 0; the next is `channel_period` further.
KERNEL convert_elements(const u8* source, u8* target, u64 count, Frames frames, Axes axes,
                        Channels channels, u64 channel_period) {
    // Lanes read different channels, which parameter memory would serve one after another.
    __shared__ Channels shared;
    if (int(threadIdx.x) < channels.count) {
        shared.source_offsets[threadIdx.x] = channels.source_offsets[threadIdx.x];
        shared.mean[threadIdx.x] = channels.mean[threadIdx.x];
        shared.std[threadIdx.x] = channels.std[threadIdx.x];
    }
    __syncthreads();

    for (u64 index = thread_index(); index < count; index += thread_count()) {
        const Place place = locate(frames, axes, index);
        const int c = channels.count == 1 ? 0 : int(index / channel_period % channels.count);
        const u8 byte = source[place.source + shared.source_offsets[c]];
        const OUTPUT value = normalize(byte, channels.divisor, shared.mean[c], shared.std[c]);
        u8* address = target + place.target;
        if (misalignment(address) % sizeof(OUTPUT) == 0) {
            *reinterpret_cast<OUTPUT*>(address) = value;
        } else {
            const auto bytes = bit_cast<Vector<u8, sizeof(OUTPUT)>>(value);
#pragma unroll
            for (int i = 0; i < int(sizeof(OUTPUT)); ++i) address[i] = bytes[i];
        }
    }
}
