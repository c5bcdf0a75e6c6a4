// Reshaping, which copies x to y, padding included. Both are Operands, covered by a grid-stride loop over Vecs.
#include "common.cuh"

KERNEL(BLOCK) reshape(const Operand* x, Operand* y, int vecs) {
    GRID_STRIDE_LOOP(vec, vecs) store(y + vec * VEC_SIZE, load(x + vec * VEC_SIZE));
}
