// Prepares the first layer's operands: mixup and cutmix, normalisation of the images, and space-to-depth of both the
// images and the weights (space_to_depth.cuh).
//
// Images come as N,H,W,C bytes or floats with no padding, and are read one value at a time. Each kernel is a
// grid-stride loop over its output y, which it overwrites.
#include "mixup.cuh"
#include "space_to_depth.cuh"

// A value for each colour. The lookup is a select, because dynamic indexing would move an array out of registers.
struct ByColour {
    float red, green, blue;

    DEVICE float operator[](int colour) const { return colour == 0 ? red : colour == 1 ? green : blue; }
};

// y = x * scale + shift, folded. Each iteration writes one Vec of y.
template <typename Input>
DEVICE void normalize_images(const Input* x, Operand* y, int vecs, const SpaceToDepth& space_to_depth, ByColour scale,
                             ByColour shift) {
    GRID_STRIDE_LOOP(vec, vecs) {
        const SpaceToDepth::Position at = space_to_depth.locate(vec * VEC_SIZE);
        Vec value;
        FOR_EACH_IN_VEC(i) {
            const int source = space_to_depth.source_at(at, at.channel + i), colour = (at.channel + i) % COLOURS;
            value[i] = source == SpaceToDepth::OUTSIDE ? 0.0f : x[source] * scale[colour] + shift[colour];
        }
        store(y + vec * VEC_SIZE, value);
    }
}

KERNEL(BLOCK) normalize_bytes(const unsigned char* x, Operand* y, int vecs, SpaceToDepth space_to_depth, ByColour scale,
                              ByColour shift) {
    normalize_images(x, y, vecs, space_to_depth, scale, shift);
}

KERNEL(BLOCK) normalize_reals(const float* x, Operand* y, int vecs, SpaceToDepth space_to_depth, ByColour scale,
                              ByColour shift) {
    normalize_images(x, y, vecs, space_to_depth, scale, shift);
}

KERNEL(BLOCK) fold_weights(const Operand* x, Operand* y, int size, SpaceToDepth space_to_depth) {
    GRID_STRIDE_LOOP(element, size) {
        const int source = space_to_depth.source_of(element);
        store_scalar(y + element, source == SpaceToDepth::OUTSIDE ? 0.0f : load_scalar(x + source));
    }
}

// Mixup and cutmix of uint8 images, rounded to the nearest byte. Each iteration writes one pixel.
KERNEL(BLOCK) mix_images(const unsigned char* x, const float* mixup_params, unsigned char* y, int images,
                         FastDivmod height, FastDivmod width, int colours) {
    const int area = height.value * width.value;
    GRID_STRIDE_LOOP(pixel, images * area) {
        const auto [line, column] = width.divmod(pixel);
        const auto [image, row] = height.divmod(line);
        const float* params = mixup_params + image * MIXUP_FLOATS;
        const bool is_in_box = row >= params[BOX_TOP] && row < params[BOX_BOTTOM] && column >= params[BOX_LEFT] &&
                               column < params[BOX_RIGHT];
        // The image's own weight. Inside the cutmix box, the pixel is all its partner's.
        const float share = is_in_box ? 0.0f : params[PIXEL_SHARE];
        const int partner = pixel + (partner_of(image, images) - image) * area;
        for (int c = 0; c < colours; ++c) {
            const float mixed = share * x[pixel * colours + c] + (1.0f - share) * x[partner * colours + c];
            y[pixel * colours + c] = static_cast<unsigned char>(rintf(mixed));
        }
    }
}
