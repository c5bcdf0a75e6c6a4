// Convolution as three implicit GEMMs, which never store the im2col matrix:
//
//   conv_forward.cu           y  = im2col(x) W^T     M = pixels,  N = filters,          K = taps * channels
//   conv_backward_input.cu    dx = im2col(dy) W      M = pixels,  N = channels,         K = taps * filters
//   conv_backward_weights.cu  dW = dy^T im2col(x)    M = filters, N = taps * channels,  K = pixels
//
// A tap is one position (r, s) of the filter. Activations are N,H,W,C and weights are [filter][r][s][channel] (KRSC),
// both of Operands, and the accumulators are float32. A prologue is a batch norm and activation applied to x as it is
// loaded.
//
// A block computes one TILE_ROWS x TILE_COLUMNS tile of the M x N output. blockIdx.x selects the tile, with N varying
// fastest so that consecutive blocks share rows in L2, and blockIdx.y selects the group. A group's channels and filters
// are multiples of 8, because the launcher bundles other groups (bundles.cuh). Its defines set the tile's shape and
// select the main loop: gemm_tensor_core.cuh for bf16, or gemm_simt.cuh for float32. Both leave the tile in shared
// memory for the epilogue (result_tile.cuh).
//
// sources.py pastes a header at its first #include, ignoring #if, so the headers that both main loops need come first.
#include "fused_pointwise.cuh"
#include "matrices.cuh"
#include "result_tile.cuh"
#if TENSOR_CORES
#include "gemm_tensor_core.cuh"
#else
#include "gemm_simt.cuh"
#endif

// An epilogue prefetches its inputs for as many rows as the registers can hold.
constexpr int PREFETCH = !TENSOR_CORES || FUSED_INPUTS > 3 ? 1 : THREADS * RESIDENT_BLOCKS > 384 ? 2 : RUN_ROWS;

// The channels of an activation, and this block's group of them.
struct Channels {
    int per_group, stored;

    DEVICE int first() const { return DENSE ? 0 : blockIdx.y * per_group; }

    // The last bundle of groups may be cut short.
    DEVICE int count() const { return min(per_group, stored - first()); }
};
