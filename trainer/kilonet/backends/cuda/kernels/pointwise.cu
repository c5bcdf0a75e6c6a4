// y = expression(inputs), as a grid-stride loop over the Vecs of y, which it overwrites. See pointwise.cuh.
#include "pointwise.cuh"

KERNEL(BLOCK) pointwise(Expression expression, Output y, Extents extents) {
    GRID_STRIDE_LOOP(item, extents.count) y.put(item * VEC_SIZE, expression.at(extents.locate(item)));
}
