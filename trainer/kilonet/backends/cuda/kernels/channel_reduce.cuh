// Per-channel work on a matrix of pixels by stored channels, and deterministic two-stage reductions over the pixels.
//
// Stage one divides the pixels into parts, and writes each part's float32 sums to Partials. It is either a
// convolution's epilogue or a kernel that uses ChannelTiling. Stage two (reductions.cu) adds the parts, with one block
// for each Vec of channels. There are no atomics, and the order of both stages depends only on the shape.
#include "common.cuh"

// The sums of (value - origin) and of its square, from which a variance can be computed stably.
struct ShiftedSums {
    Vec sum, square_sum;

    static DEVICE ShiftedSums of(Vec value, const Vec& origin) {
        Vec square;
        FOR_EACH_IN_VEC(i) value[i] -= origin[i], square[i] = value[i] * value[i];
        return {value, square};
    }

    DEVICE void add(const Vec& value, const Vec& origin) {
        FOR_EACH_IN_VEC(i) {
            const float distance = value[i] - origin[i];
            sum[i] += distance;
            square_sum[i] = fmaf(distance, distance, square_sum[i]);
        }
    }
};

// Turns variances into the second row of a batch norm's moments.
struct InverseStd {
    float epsilon;
    int channels;  // without the padding, which gets zero, as with no epsilon its 1 / 0 would spread NaN

    DEVICE float operator()(float variance, int channel) const {
        return channel < channels ? 1.0f / sqrtf(variance + epsilon) : 0.0f;
    }
};

// Writes each thread's Vec to shared memory and synchronises the block. A slot holds BLOCK Vecs.
DEVICE const float* stage_in_shared(int slot, const Vec& value) {
    float* staged = shared_memory<float>() + slot * BLOCK * VEC_SIZE;
    store(staged + threadIdx.x * VEC_SIZE, value);
    __syncthreads();
    return staged;
}

// The partial sums between the two stages. A Vec's parts are contiguous, so that stage two's loads coalesce.
struct Partials {
    float* values;  // [which sum][Vec of channels][part][channel in the Vec]
    int parts, channels;
    int part_pixels;  // the last part may have fewer. If they vary otherwise, it is 0, and they follow the two sums
    int threads;      // that work in a block of stage two, which may have more

    DEVICE float* at(int which, int part, unsigned channel) const {
        const long long first_channel = static_cast<long long>(which) * channels + channel / VEC_SIZE * VEC_SIZE;
        return values + first_channel * parts + (part * VEC_SIZE + channel % VEC_SIZE);
    }

    DEVICE float* pixel_count(int part) const { return at(2, 0, 0) + part; }

    DEVICE float pixels_of(int part, int all_pixels) const {
        return part_pixels ? min(part_pixels, all_pixels - part * part_pixels) : *pixel_count(part);
    }

    // Stores a part's mean, and its sum of squares about that mean, given its ShiftedSums.
    DEVICE void put_moments(int part, int channel, int pixels, float origin, float sum, float square_sum) const {
        const float distance = sum / pixels;
        *at(0, part, channel) = origin + distance;
        *at(1, part, channel) = fmaf(-distance, sum, square_sum);
    }
};

// A block of stage two, which adds the parts of one Vec of channels. Thread t < VEC_SIZE gets channel t's total.
struct StageTwo {
    const Partials& partials;
    int vec_index = blockIdx.x;

    DEVICE Vec vec(int which, int part) const { return load(partials.at(which, part, vec_index * VEC_SIZE)); }
    static DEVICE bool has_total() { return threadIdx.x < VEC_SIZE; }
    DEVICE int channel() const { return vec_index * VEC_SIZE + threadIdx.x; }

    template <typename Visit>
    DEVICE void for_each_part(Visit visit) const {
        if (threadIdx.x >= partials.threads) return;
#pragma unroll 4
        for (int part = threadIdx.x; part < partials.parts; part += partials.threads) visit(part);
    }

    // A block-wide sum. All threads must call it, each with the sum over its own parts. The first warp's lanes each add
    // a quarter of one channel's values.
    DEVICE float total(int slot, const Vec& value) const {
        const float* staged = stage_in_shared(slot, value);
        if (threadIdx.x >= WARP) return 0.0f;
        float sum = 0.0f;
#pragma unroll 1
        for (int warp = 0; warp < partials.threads / WARP; ++warp) {
            FOR_EACH_IN_VEC(i) sum += staged[(warp * VEC_SIZE + i) * WARP + threadIdx.x];
        }
        sum += shuffle_xor(sum, VEC_SIZE);
        return sum + shuffle_xor(sum, 2 * VEC_SIZE);
    }

    DEVICE float total_of(int slot, int which) const {
        Vec value = {};
        for_each_part([&](int part) { value += vec(which, part); });
        return total(slot, value);
    }
};

// Maps threads to a matrix of pixels by channels. A block is `lanes` threads wide, each on one Vec of channels, and
// BLOCK / lanes threads tall. blockIdx.y selects the channels, and blockIdx.x the part of the pixels. A thread stays on
// the same channels, so it keeps their constants in registers.
struct ChannelTiling {
    int pixels, channels, lanes, part_pixels;

    DEVICE int lane() const { return threadIdx.x % lanes; }
    DEVICE int channel() const { return (blockIdx.y * lanes + lane()) * VEC_SIZE; }
    DEVICE bool has_channel() const { return channel() < channels; }
    DEVICE int first_pixel() const { return blockIdx.x * part_pixels; }
    DEVICE int block_pixels() const { return min(part_pixels, pixels - first_pixel()); }

    // Calls visit(pixel, offset) for each of this thread's Vecs.
    template <typename Visit>
    DEVICE void for_each_vec(Visit visit) const {
        const int thread_rows = BLOCK / lanes, thread_channel = channel(), end = first_pixel() + block_pixels();
        for (int pixel = first_pixel() + threadIdx.x / lanes; pixel < end; pixel += thread_rows) {
            visit(pixel, pixel * channels + thread_channel);
        }
    }

    // Calls use(offset, fetch(offset)) for each of this thread's Vecs, fetching PREFETCH of them at a time. The
    // compiler cannot move a load above a store, and with fewer loads in flight the kernel would be latency-bound.
    template <int PREFETCH, typename Fetch, typename Use>
    DEVICE void for_each_vec_prefetched(Fetch fetch, Use use) const {
        const int thread_rows = BLOCK / lanes, thread_channel = channel(), end = first_pixel() + block_pixels();
#pragma unroll 1
        for (int first = first_pixel() + threadIdx.x / lanes; first < end; first += PREFETCH * thread_rows) {
            const auto offset = [&](int i) {
                return min(first + i * thread_rows, end - 1) * channels + thread_channel;
            };
            decltype(fetch(0)) fetched[PREFETCH];
#pragma unroll
            for (int i = 0; i < PREFETCH; ++i) fetched[i] = fetch(offset(i));
#pragma unroll
            for (int i = 0; i < PREFETCH; ++i) {
                if (first + i * thread_rows < end) use(offset(i), fetched[i]);
            }
        }
    }

    // The channel whose total this thread gets from `total`, if has_total().
    DEVICE int summed_channel() const { return blockIdx.y * lanes * VEC_SIZE + threadIdx.x; }
    DEVICE bool has_total() const { return threadIdx.x < lanes * VEC_SIZE && summed_channel() < channels; }

    // A block-wide sum for each channel. All threads must call it, each with the sum over its own pixels.
    DEVICE float total(int slot, const Vec& value) const {
        const float* staged = stage_in_shared(slot, value);
        float sum = 0.0f;
        if (has_total()) {
            for (int index = threadIdx.x; index < BLOCK * VEC_SIZE; index += lanes * VEC_SIZE) sum += staged[index];
        }
        return sum;
    }

    DEVICE void put_total(const Partials& partials, int which, int slot, const Vec& value) const {
        const float sum = total(slot, value);
        if (has_total()) *partials.at(which, blockIdx.x, summed_channel()) = sum;
    }
};
