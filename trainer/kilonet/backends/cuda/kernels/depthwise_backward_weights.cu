// Stage one of a depthwise convolution's weight and bias gradients. See depthwise.cuh.
//
// A block copies each of its tiles of dy, and the window of prologue(x) under it, to shared memory. A team of
// PAIR_LANES threads sums one row of the filter. SIZE teams make a crew, and the crews take turns at the tile's runs of
// pixels.
#include "depthwise.cuh"

constexpr int CREWS = BLOCK / PAIR_LANES / SIZE;

// Adds the products of a run of dy and the row of x that this thread's row of taps sees.
DEVICE void accumulate_run(Pair (&sums)[SIZE], Pair& bias_sum, const Operand* x, const Operand* dy) {
    Pair values[(PATCH_COLUMNS - 1) * STRIDE + SIZE];
#pragma unroll
    for (int j = 0; j < (PATCH_COLUMNS - 1) * STRIDE + SIZE; ++j) values[j] = load_pair(x + j * TILE_CHANNELS);
#pragma unroll
    for (int j = 0; j < PATCH_COLUMNS; ++j) {
        const Pair gradient = load_pair(dy + j * TILE_CHANNELS);
        if (BIAS) bias_sum += gradient;
#pragma unroll
        for (int s = 0; s < SIZE; ++s) multiply_add(sums[s], gradient, values[j * STRIDE + s]);
    }
}

// Overwrites `partials`, with a sum for each tap and with BIAS one more. A part is `part_tiles` tiles.
KERNEL(BLOCK) depthwise_backward_weights(const Operand* x, Normalization norm, const Operand* dy, Partials partials,
                                         Tiling tiling, Box runs, int part_tiles) {
    Operand *gradients = shared_memory<Operand>(), *window = gradients + tiling.tile.count * TILE_CHANNELS;
    const int crew = threadIdx.x / PAIR_LANES / SIZE, r = threadIdx.x / PAIR_LANES % SIZE;
    const int first_tile = tiling.part() * part_tiles;
    Pair sums[SIZE] = {}, bias_sum = {};
#pragma unroll 1
    for (int tile = first_tile; tile < min(first_tile + part_tiles, tiling.tiles.count); ++tile) {
        const Position corner = tiling.corner(tile);
        tiling.copy_window<PROLOGUE, STRIDE, 1>(window, x, corner, norm);
        tiling.copy_to_shared<false, 1>(gradients, dy, tiling.output, tiling.tile, corner, {});
        __syncthreads();  // both are complete
#pragma unroll 1
        for (int run = crew < CREWS ? crew : runs.count; run < runs.count; run += CREWS) {
            const Position at = runs.locate(run);
            const int under = tiling.window.index({at.image, at.y * STRIDE + r, at.x * PATCH_COLUMNS * STRIDE});
            accumulate_run(sums, bias_sum, window + under * TILE_CHANNELS + pair_offset(),
                           gradients + run * PATCH_COLUMNS * TILE_CHANNELS + pair_offset());
        }
        __syncthreads();  // the next tile, or the crews' sums, overwrite them
    }

    constexpr int CREW_SUMS = (TAPS + BIAS) * TILE_CHANNELS;
    float* staged = shared_memory<float>();
    if (crew < CREWS) {
        float* own = staged + crew * CREW_SUMS + pair_offset();
#pragma unroll
        for (int s = 0; s < SIZE; ++s) store_pair(own + (r * SIZE + s) * TILE_CHANNELS, sums[s]);
        if (BIAS && r == 0) store_pair(own + TAPS * TILE_CHANNELS, bias_sum);
    }
    __syncthreads();
    const int channel = tiling.first_channel() + lane_index();
    if (channel >= tiling.stored_channels) return;
    for (int index = threadIdx.x; index < CREW_SUMS; index += BLOCK) {
        float total = 0.0f;
#pragma unroll
        for (int other = 0; other < CREWS; ++other) total += staged[other * CREW_SUMS + index];
        *partials.at(index / TILE_CHANNELS, tiling.part(), channel) = total;
    }
}
