// A kernel of pure arithmetic, with no memory traffic, that measures the peak FLOP/s of the GEMMs' instructions.
#include "common.cuh"

constexpr int DOWN = 4, ACROSS = 4;

// With tensor cores, each warp does DOWN * ACROSS m16n8k16 mma instructions per iteration. Without, each thread does
// DOWN * ACROSS * 4 FMAs. Each thread overwrites one float of `totals`, so that the compiler cannot drop the work.
KERNEL(BLOCK) peak_flops(float* totals, int iterations, float factor) {
    float acc[DOWN][ACROSS][4];
    unsigned a[DOWN][4], b[ACROSS][2];
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS * 4; ++i) {
        acc[i / 4 / ACROSS][i / 4 % ACROSS][i % 4] = i;
        a[i / 4 % DOWN][i % 4] = b[i / 2 % ACROSS][i % 2] = __float_as_uint(factor);
    }
#pragma unroll 4
    for (int iteration = 0; iteration < iterations; ++iteration) {
#if TENSOR_CORES
        mma_sync(acc, a, b);
#else
#pragma unroll
        for (int i = 0; i < DOWN * ACROSS * 4; ++i) {
            float& sum = acc[i / 4 / ACROSS][i / 4 % ACROSS][i % 4];
            sum = fmaf(sum, factor, __uint_as_float(a[0][0] | b[0][0]));
        }
#endif
    }
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < DOWN * ACROSS * 4; ++i) total += acc[i / 4 / ACROSS][i / 4 % ACROSS][i % 4];
    totals[blockIdx.x * BLOCK + threadIdx.x] = total;
}
