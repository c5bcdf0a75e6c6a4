// Depthwise convolution with a square filter of SIZE, in tiles. Each channel has one filter, and there is no dilation.
//
// Activations are N,H,W,C Operands, weights are [channel][r][s] with no padding channels, and sums are float32. A block
// takes TILE_CHANNELS channels of a tile of output pixels, which may span several small images. It first copies the
// input under that tile, its window, to shared memory, applying the prologue once to each value. A thread then takes
// two channels and keeps a run of PATCH_COLUMNS pixels in registers, so that each value it loads serves up to SIZE
// taps.
#include "channel_reduce.cuh"
#include "normalization.cuh"

constexpr int TILE_CHANNELS = 32;
constexpr int TAPS = SIZE * SIZE;
// ImageNet's feature maps are multiples of 7 wide.
constexpr int PATCH_ROWS = 2, PATCH_COLUMNS = 7;
// The threads that share a pixel: while computing, and while copying Vecs.
constexpr int PAIR_LANES = TILE_CHANNELS / 2, VEC_LANES = TILE_CHANNELS / VEC_SIZE;

using Pair = Floats<2>;

DEVICE Pair load_pair(const float* source) {
    const float2 pair = *reinterpret_cast<const float2*>(source);
    return {{pair.x, pair.y}};
}

DEVICE Pair load_pair(const bf16* source) {
    const unsigned pair = *reinterpret_cast<const unsigned*>(source);
    return {{low_bf16(pair), high_bf16(pair)}};
}

DEVICE void store_pair(float* target, const Pair& pair) {
    *reinterpret_cast<float2*>(target) = float2{pair[0], pair[1]};
}

DEVICE void multiply_add(Pair& sum, const Pair& a, const Pair& b) {
    sum = {{fmaf(a[0], b[0], sum[0]), fmaf(a[1], b[1], sum[1])}};
}

// The offset of this thread's two channels in a pixel of shared memory.
DEVICE int pair_offset() { return threadIdx.x % PAIR_LANES * 2; }

struct Position {
    int image, y, x;
};

// Numbers the positions of images x rows x columns in memory order.
struct Box {
    int count, images;
    FastDivmod rows, columns;

    DEVICE Position locate(int index) const {
        const auto [line, x] = columns.divmod(index);
        const auto [image, y] = rows.divmod(line);
        return {image, y, x};
    }

    DEVICE int index(const Position& at) const { return (at.image * rows.value + at.y) * columns.value + at.x; }

    DEVICE bool contains(const Position& at) const {
        return at.image < images && static_cast<unsigned>(at.y) < static_cast<unsigned>(rows.value) &&
               static_cast<unsigned>(at.x) < static_cast<unsigned>(columns.value);
    }
};

// blockIdx.x selects the part, which is one tile or a run of them, and the channels. Those vary fastest, so that
// neighbouring blocks read the same cache lines.
struct Tiling {
    Box input, output;  // the pixels of the whole tensors
    Box tiles;          // in the output
    Box tile, window;   // the pixels of one
    Box patches;        // in a tile
    int pad_y, pad_x;
    int channels, stored_channels;
    FastDivmod channel_blocks;

    DEVICE int part() const { return channel_blocks.divmod(blockIdx.x).quotient; }
    DEVICE int first_channel() const { return channel_blocks.divmod(blockIdx.x).remainder * TILE_CHANNELS; }
    DEVICE int vec_channel() const { return first_channel() + threadIdx.x % VEC_LANES * VEC_SIZE; }
    DEVICE bool has_vec() const { return vec_channel() < stored_channels; }

    DEVICE Position corner(int tile_index) const {
        const Position at = tiles.locate(tile_index);
        return {at.image * tile.images, at.y * tile.rows.value, at.x * tile.columns.value};
    }

    // Copies the `box` at `origin` of a tensor of that `shape` to shared memory, as [pixel][TILE_CHANNELS], with zeros
    // for what lies outside. With a SPREAD of 2, the tensor is seen with a zero after each pixel, in both directions.
    template <bool HAS_PROLOGUE, int SPREAD>
    DEVICE void copy_to_shared(Operand* smem, const Operand* tensor, const Box& shape, const Box& box, Position origin,
                               const Normalization& norm) const {
        constexpr int PREFETCH = IS_BF16 ? 4 : 2, STEP = BLOCK / VEC_LANES;
        const Affine affine = HAS_PROLOGUE && has_vec() ? norm.at(vec_channel()) : Affine{};
#pragma unroll 1
        for (int first = threadIdx.x / VEC_LANES; first < box.count; first += PREFETCH * STEP) {
            RawVec values[PREFETCH] = {};
            bool inside[PREFETCH];
#pragma unroll
            for (int i = 0; i < PREFETCH; ++i) {
                const Position within = box.locate(first + i * STEP);
                const int y = origin.y + within.y, x = origin.x + within.x;
                const Position at = {origin.image + within.image, y >> (SPREAD - 1), x >> (SPREAD - 1)};
                const bool is_pixel = shape.contains(at) && !((y | x) & (SPREAD - 1));
                inside[i] = is_pixel && has_vec() && first + i * STEP < box.count;
                if (inside[i]) values[i] = load_raw(tensor + shape.index(at) * stored_channels + vec_channel());
            }
#pragma unroll
            for (int i = 0; i < PREFETCH; ++i) {
                Operand* target = smem + (first + i * STEP) * TILE_CHANNELS + threadIdx.x % VEC_LANES * VEC_SIZE;
                if (HAS_PROLOGUE && inside[i]) {
                    store(target, affine.prologue(values[i].unpack()));
                } else if (first + i * STEP < box.count) {
                    store_raw(target, values[i]);
                }
            }
        }
    }

    // Copies the input under the tile at `corner`.
    template <bool HAS_PROLOGUE, int STEP, int SPREAD>
    DEVICE void copy_window(Operand* smem, const Operand* x, Position corner, const Normalization& norm) const {
        const Position origin = {corner.image, corner.y * STEP - pad_y, corner.x * STEP - pad_x};
        copy_to_shared<HAS_PROLOGUE, SPREAD>(smem, x, input, window, origin, norm);
    }
};

// One block's tile of a convolution with the stride STEP. Shared memory holds the weights, as float32
// [tap][TILE_CHANNELS], and then the window, which the float32 result replaces.
struct DepthwiseTile {
    const Tiling& tiling;
    const Position corner = tiling.corner(tiling.part());

    static DEVICE float* result() { return shared_memory<float>() + TAPS * TILE_CHANNELS; }

    // With `flips`, the filters are turned by half a turn.
    DEVICE void copy_weights(const Operand* weight, bool flips) const {
        const int channel = tiling.first_channel() + lane_index();
#pragma unroll
        for (int first = 0; first < TAPS; first += BLOCK / WARP) {
            const int tap = first + threadIdx.x / WARP;
            if (tap >= TAPS) continue;
            const float value = channel < tiling.channels ? load_scalar(weight + channel * TAPS + tap) : 0.0f;
            shared_memory<float>()[(flips ? TAPS - 1 - tap : tap) * TILE_CHANNELS + lane_index()] = value;
        }
    }

    // Adds the products of a patch of pixels. Each row of the window is loaded once, for all the patch's rows.
    template <int STEP>
    DEVICE void accumulate(Pair (&sums)[PATCH_ROWS][PATCH_COLUMNS], const Operand* window) const {
        constexpr int ROWS = (PATCH_ROWS - 1) * STEP + SIZE, COLUMNS = (PATCH_COLUMNS - 1) * STEP + SIZE;
        const float* weights = shared_memory<float>() + pair_offset();
#pragma unroll
        for (int y = 0; y < ROWS; ++y) {
            const Operand* line = window + y * tiling.window.columns.value * TILE_CHANNELS;
            Pair values[COLUMNS];
#pragma unroll
            for (int x = 0; x < COLUMNS; ++x) values[x] = load_pair(line + x * TILE_CHANNELS);
#pragma unroll
            for (int i = 0; i < PATCH_ROWS; ++i) {
                const int r = y - i * STEP;
                if (r < 0 || r >= SIZE) continue;
#pragma unroll
                for (int s = 0; s < SIZE; ++s) {
                    const Pair weight = load_pair(weights + (r * SIZE + s) * TILE_CHANNELS);
#pragma unroll
                    for (int j = 0; j < PATCH_COLUMNS; ++j) multiply_add(sums[i][j], weight, values[j * STEP + s]);
                }
            }
        }
    }

    // Computes the tile, and leaves it in shared memory. A SPREAD makes it a transposed convolution with that stride.
    template <bool HAS_PROLOGUE, int STEP, int SPREAD>
    DEVICE void compute(const Operand* x, const Normalization& norm, const Operand* weight, bool flips) const {
        Operand* window = reinterpret_cast<Operand*>(result());
        copy_weights(weight, flips);
        tiling.copy_window<HAS_PROLOGUE, STEP, SPREAD>(window, x, corner, norm);
        __syncthreads();  // the window and the weights are complete

        const bool has_patch = threadIdx.x / PAIR_LANES < tiling.patches.count;
        const Position patch = tiling.patches.locate(threadIdx.x / PAIR_LANES);
        const Position at = {patch.image, patch.y * PATCH_ROWS, patch.x * PATCH_COLUMNS};
        const int start = tiling.window.index({at.image, at.y * STEP, at.x * STEP}) * TILE_CHANNELS + pair_offset();
        Pair sums[PATCH_ROWS][PATCH_COLUMNS] = {};
        if (has_patch) accumulate<STEP>(sums, window + start);
        __syncthreads();  // the result overwrites the window

        if (has_patch) {
#pragma unroll
            for (int i = 0; i < PATCH_ROWS; ++i) {
                float* line = result() + tiling.tile.index({at.image, at.y + i, at.x}) * TILE_CHANNELS + pair_offset();
#pragma unroll
                for (int j = 0; j < PATCH_COLUMNS; ++j) store_pair(line + j * TILE_CHANNELS, sums[i][j]);
            }
        }
        __syncthreads();  // threads now read what others wrote
    }

    // This thread's Vec of a pixel of the result.
    static DEVICE Vec vec(int pixel) {
        return load(result() + pixel * TILE_CHANNELS + threadIdx.x % VEC_LANES * VEC_SIZE);
    }

    // Calls use(the Vec of sums, fetch(offset), offset) for each of this thread's Vecs that lies in the output.
    template <int PREFETCH, typename Fetch, typename Use>
    DEVICE void for_each_vec(Fetch fetch, Use use) const {
        constexpr int STEP = BLOCK / VEC_LANES;
#pragma unroll 1
        for (int first = threadIdx.x / VEC_LANES; first < tiling.tile.count; first += PREFETCH * STEP) {
            int offsets[PREFETCH];
            decltype(fetch(0)) fetched[PREFETCH] = {};
#pragma unroll
            for (int i = 0; i < PREFETCH; ++i) {
                const Position within = tiling.tile.locate(first + i * STEP);
                const Position at = {corner.image + within.image, corner.y + within.y, corner.x + within.x};
                const bool exists = first + i * STEP < tiling.tile.count && tiling.output.contains(at);
                offsets[i] = exists ? tiling.output.index(at) * tiling.stored_channels + tiling.vec_channel() : -1;
                if (exists) fetched[i] = fetch(offsets[i]);
            }
#pragma unroll
            for (int i = 0; i < PREFETCH; ++i) {
                if (offsets[i] >= 0) use(vec(first + i * STEP), fetched[i], offsets[i]);
            }
        }
    }

    DEVICE int pixels() const {
        const Box &tile = tiling.tile, &all = tiling.output;
        return min(tile.images, all.images - corner.image) * min(tile.rows.value, all.rows.value - corner.y) *
               min(tile.columns.value, all.columns.value - corner.x);
    }

    // The channel whose totals this thread gets, if has_totals().
    DEVICE int summed_channel() const { return tiling.first_channel() + threadIdx.x; }
    DEVICE bool has_totals() const { return threadIdx.x < TILE_CHANNELS && summed_channel() < tiling.stored_channels; }

    // Two block-wide sums for each channel. All threads must call it, each with the sums over its own Vecs.
    static DEVICE Pair totals(const Vec& first, const Vec& second) {
        constexpr int WARPS = BLOCK / WARP, SLOT = BLOCK * VEC_SIZE;
        float *staged = shared_memory<float>(), *by_warp = staged + 2 * SLOT;
        __syncthreads();  // these overwrite the result
        store(staged + threadIdx.x * VEC_SIZE, first), store(staged + SLOT + threadIdx.x * VEC_SIZE, second);
        __syncthreads();
        Pair sums = {};
#pragma unroll
        for (int index = 0; index < SLOT; index += BLOCK) {
            sums += {{staged[index + threadIdx.x], staged[SLOT + index + threadIdx.x]}};
        }
        store_pair(by_warp + 2 * threadIdx.x, sums);
        __syncthreads();
        sums = {};
        if (threadIdx.x < TILE_CHANNELS) {
#pragma unroll
            for (int warp = 0; warp < WARPS; ++warp) sums += load_pair(by_warp + 2 * (warp * WARP + threadIdx.x));
        }
        return sums;
    }
};

static_assert(TILE_CHANNELS == WARP, "a warp copies one tap's weights, and totals one row of channels");
