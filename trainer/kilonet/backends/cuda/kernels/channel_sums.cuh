// Work by channel over a matrix of pixels by stored channels, and sums over its pixels in two stages.
//
// Stage one cuts the pixels into parts, and leaves each part's sums in Partials. It is a convolution's epilogue, or a
// kernel over Columns. Stage two gives each Pack of channels a block. Shape alone fixes the order of both.
#include "common.cuh"

// Sums of the distances from an origin, and of their squares.
struct Spread {
    Pack sum, square_sum;

    DEVICE void add(const Pack& value, const Pack& origin) {
        FOR_EACH_IN_PACK(i) {
            const float distance = value[i] - origin[i];
            sum[i] += distance;
            square_sum[i] = fmaf(distance, distance, square_sum[i]);
        }
    }
};

// Puts a thread's Pack where any thread can read it. Slot number `slot` is BLOCK Packs of shared memory.
DEVICE const float* stage(int slot, const Pack& own) {
    float* staged = shared_memory<float>() + slot * BLOCK * PACK;
    store(staged + threadIdx.x * PACK, own);
    __syncthreads();
    return staged;
}

struct Partials {
    float* values;  // [which sum][part][channel]
    int parts, channels;
    int part_pixels;  // the last part may have fewer
    int threads;      // of stage two

    DEVICE float* at(int which, int part, int channel) const {
        return values + (static_cast<long long>(which) * parts + part) * channels + channel;
    }

    // A part's mean, and its sum of squares about that mean, from a Spread's sums.
    DEVICE void put_moments(int part, int channel, int pixels, float origin, float sum, float square_sum) const {
        const float distance = sum / pixels;
        *at(0, part, channel) = origin + distance;
        *at(1, part, channel) = fmaf(-distance, sum, square_sum);
    }

    // The rest is stage two's.
    DEVICE Pack pack(int which, int part) const { return load(at(which, part, blockIdx.x * PACK)); }
    static DEVICE bool has_total() { return threadIdx.x < PACK; }
    static DEVICE int channel() { return blockIdx.x * PACK + threadIdx.x; }

    template <typename Visit>
    DEVICE void for_each_part(Visit visit) const {
#pragma unroll 4
        for (int part = threadIdx.x; part < parts; part += threads) visit(part);
    }

    // All threads call this, with their own sums over their parts.
    DEVICE float total(int slot, const Pack& own) const {
        const float* staged = stage(slot, own);
        float sum = 0.0f;
        if (has_total()) {
#pragma unroll 8
            for (int thread = 0; thread < threads; ++thread) sum += staged[thread * PACK + threadIdx.x];
        }
        return sum;
    }

    DEVICE float total_of(int slot, int which) const {
        Pack own = {};
        for_each_part([&](int part) { own += pack(which, part); });
        return total(slot, own);
    }
};

// A block is `lanes` threads across, each on one Pack of channels, and BLOCK / lanes down. blockIdx.y picks the
// channels, and blockIdx.x the part. So a thread keeps its channels' constants in registers.
struct Columns {
    int pixels, channels, lanes, part_pixels;

    DEVICE int lane() const { return threadIdx.x % lanes; }
    DEVICE int channel() const { return (blockIdx.y * lanes + lane()) * PACK; }
    DEVICE bool has_channel() const { return channel() < channels; }
    DEVICE int first_pixel() const { return blockIdx.x * part_pixels; }
    DEVICE int own_pixels() const { return min(part_pixels, pixels - first_pixel()); }

    // Calls visit(pixel, offset) for each of this thread's Packs.
    template <typename Visit>
    DEVICE void for_each_pack(Visit visit) const {
        const int down = BLOCK / lanes, own_channel = channel(), end = first_pixel() + own_pixels();
        for (int pixel = first_pixel() + threadIdx.x / lanes; pixel < end; pixel += down) {
            visit(pixel, pixel * channels + own_channel);
        }
    }

    // Calls use(offset, fetch(offset)) for each of this thread's Packs. The compiler may not move a load above a store,
    // so this fetches AHEAD of them first: with fewer in flight, a multiprocessor would wait on memory's latency.
    template <int AHEAD, typename Fetch, typename Use>
    DEVICE void stream_packs(Fetch fetch, Use use) const {
        const int down = BLOCK / lanes, own_channel = channel(), end = first_pixel() + own_pixels();
#pragma unroll 1
        for (int first = first_pixel() + threadIdx.x / lanes; first < end; first += AHEAD * down) {
            const auto offset = [&](int i) { return min(first + i * down, end - 1) * channels + own_channel; };
            decltype(fetch(0)) fetched[AHEAD];
#pragma unroll
            for (int i = 0; i < AHEAD; ++i) fetched[i] = fetch(offset(i));
#pragma unroll
            for (int i = 0; i < AHEAD; ++i) {
                if (first + i * down < end) use(offset(i), fetched[i]);
            }
        }
    }

    DEVICE int summed_channel() const { return blockIdx.y * lanes * PACK + threadIdx.x; }
    DEVICE bool has_total() const { return threadIdx.x < lanes * PACK && summed_channel() < channels; }

    // All threads call this, with their own sums over their pixels.
    DEVICE float total(int slot, const Pack& own) const {
        const float* staged = stage(slot, own);
        float sum = 0.0f;
        if (has_total()) {
            for (int place = threadIdx.x; place < BLOCK * PACK; place += lanes * PACK) sum += staged[place];
        }
        return sum;
    }

    DEVICE void put_total(const Partials& partials, int which, int slot, const Pack& own) const {
        const float sum = total(slot, own);
        if (has_total()) *partials.at(which, blockIdx.x, summed_channel()) = sum;
    }
};
