// How an image is mixed with its partner, as in graph/mixing.py. The box's bounds are whole numbers.
#include "common.cuh"

constexpr int MIXUP_FLOATS = 6;
enum MixupField : int { LABEL_SHARE, PIXEL_SHARE, BOX_TOP, BOX_LEFT, BOX_BOTTOM, BOX_RIGHT };

DEVICE int partner_of(int image, int images) { return (image == 0 ? images : image) - 1; }
