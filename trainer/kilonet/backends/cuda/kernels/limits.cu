// Arithmetic that touches no memory, to measure the most that a convolution's instructions can give.
#include "common.cuh"

constexpr int DOWN = 4, ACROSS = 4;

// Each turn is DOWN * ACROSS products of 16x16 by 16x8 in each warp on tensor cores, and otherwise DOWN * ACROSS * 4
// multiply-adds in each thread. Overwrites `totals`, which keeps the compiler from dropping the work.
KERNEL(BLOCK) multiply_only(float* totals, int turns, float factor) {
    float sums[DOWN][ACROSS][4];
    unsigned a[DOWN][4], b[ACROSS][2];
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS * 4; ++i) {
        sums[i / 4 / ACROSS][i / 4 % ACROSS][i % 4] = i;
        a[i / 4 % DOWN][i % 4] = b[i / 2 % ACROSS][i % 2] = __float_as_uint(factor);
    }
#pragma unroll 4
    for (int turn = 0; turn < turns; ++turn) {
#if TENSOR_CORES
        multiply_fragments(sums, a, b);
#else
#pragma unroll
        for (int i = 0; i < DOWN * ACROSS * 4; ++i) {
            float& sum = sums[i / 4 / ACROSS][i / 4 % ACROSS][i % 4];
            sum = fmaf(sum, factor, __uint_as_float(a[0][0] | b[0][0]));
        }
#endif
    }
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS * 4; ++i) total += sums[i / 4 / ACROSS][i / 4 % ACROSS][i % 4];
    totals[blockIdx.x * BLOCK + threadIdx.x] = total;
}
