// The split-K reduction of a weight gradient: adds the splits in order, in float32, and accumulates the result.
#include "gradient_buffer.cuh"

// Each of the `count` splits has `weights` values, and then `biases` for the bias's gradient.
struct SplitK {
    const float* splits;
    int count, weights, biases;
    Gradient dweight, dbias;
    GradAccumulator accumulate;

    template <int N>
    DEVICE Floats<N> total(int element) const {
        Floats<N> sum = {};
#pragma unroll(N == 1 ? 16 : 8)
        for (int split = 0; split < count; ++split) sum += load<N>(splits + split * (weights + biases) + element);
        return sum;
    }

    // For a kernel with a one- or two-dimensional grid of BLOCK-thread blocks, which all must call it. A thread takes N
    // values at a time. `layout.source_of` maps a weight of a split to its offset in dweight, or to a negative one if
    // it has none.
    template <int N, typename Layout>
    DEVICE void reduce(const Layout& layout) const {
        const int thread = (blockIdx.y * gridDim.x + blockIdx.x) * BLOCK + threadIdx.x;
#pragma unroll 1
        for (int element = thread * N; element < weights + biases; element += gridDim.x * gridDim.y * BLOCK * N) {
            const int offset = element < weights ? layout.source_of(element) : element - weights;
            if (offset >= 0) accumulate(either(element < weights, dweight, dbias), offset, total<N>(element));
        }
    }
};

struct SameLayout {
    DEVICE int source_of(int element) const { return element; }
};
