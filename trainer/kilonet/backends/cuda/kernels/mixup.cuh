// The layout of one image's row of `mixup_params`, as MixupParams in graph/ops/input.py. The cutmix box's bounds are
// whole numbers stored as floats.
#include "common.cuh"

constexpr int MIXUP_FLOATS = 6;
enum MixupField : int { LABEL_SHARE, PIXEL_SHARE, BOX_TOP, BOX_LEFT, BOX_BOTTOM, BOX_RIGHT };

// Each image is mixed with the one before it in the micro-batch, and the first with the last.
DEVICE int partner_of(int image, int images) { return (image == 0 ? images : image) - 1; }
