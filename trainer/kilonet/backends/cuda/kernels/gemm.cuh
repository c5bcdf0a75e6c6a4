// Convolution as three implicit GEMMs. With P(t) the patch matrix of a tensor t:
//
//   conv_forward.cu           y  = P(x) W^T     pixels  x filters,  summed over taps and channels
//   conv_backward_input.cu    dx = P(dy) W      pixels  x channels, summed over taps and filters
//   conv_backward_weights.cu  dW = dy^T P(x)    filters x taps and channels, summed over pixels
//
// Weights are K,R,S,C. blockIdx.x is the output tile, columns first so that neighbours share rows in L2;
// blockIdx.y is the group. The launcher sets the tile's shape, and whether it runs on tensor cores, by defines.
// A header is pasted where it is first named, whatever the #if says, so those that both tiles need come first.
#include "matrices.cuh"
#include "result_tile.cuh"
#if TENSOR_CORES
#include "gemm_tensor_core.cuh"
#else
#include "gemm_simt.cuh"
#endif

// Only the plain tile is given groups that are not whole Vecs wide. No fusion applies to groups.
DEVICE bool uses_scalar_epilogue() { return !TENSOR_CORES && gridDim.y > 1; }

// The channels of an activation, shared between the groups.
struct Channels {
    int per_group, stored;

    DEVICE int first() const { return blockIdx.y * per_group; }

    // The last group also writes the padding. Its sums there are zero, as they lie outside the weights.
    DEVICE int to_write() const { return blockIdx.y + 1 == gridDim.y ? stored - first() : per_group; }
};
