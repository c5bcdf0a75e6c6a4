// Overwrites `bundled` with a grouped convolution's weights in the layout of bundles.cuh, a value to a thread.
#include "bundles.cuh"

KERNEL(BLOCK) bundle_weights(const Operand* weight, Operand* bundled, int size, Bundles bundles) {
    GRID_STRIDE_LOOP(element, size) {
        const int source = bundles.source_of(element);
        store_scalar(bundled + element, source < 0 ? 0.0f : load_scalar(weight + source));
    }
}
