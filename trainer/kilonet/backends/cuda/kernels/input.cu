// Makes the first layer's operands: the images mixed, normalised and folded, and its weights folded. Overwrites y.
#include "mixup.cuh"
#include "folding.cuh"

// x * scale + shift. Selected and not indexed, which would move the array out of registers.
struct ByColour {
    float red, green, blue;

    DEVICE float operator[](int colour) const { return colour == 0 ? red : colour == 1 ? green : blue; }
};

// An item is one Pack of y.
template <typename Input>
DEVICE void normalize_images(const Input* x, Operand* y, int packs, const Folding& folding, ByColour scale, ByColour shift) {
    FOR_EACH_ITEM(pack, packs) {
        const Folding::CopySlice at = folding.locate(pack * PACK);
        Pack value;
        FOR_EACH_IN_PACK(i) {
            const int source = folding.source_at(at, at.channel + i), colour = (at.channel + i) % COLOURS;
            value[i] = source == Folding::OUTSIDE ? 0.0f : x[source] * scale[colour] + shift[colour];
        }
        store(y + pack * PACK, value);
    }
}

KERNEL(BLOCK) normalize_bytes(const unsigned char* x, Operand* y, int packs, Folding folding, ByColour scale, ByColour shift) {
    normalize_images(x, y, packs, folding, scale, shift);
}

KERNEL(BLOCK) normalize_reals(const float* x, Operand* y, int packs, Folding folding, ByColour scale, ByColour shift) {
    normalize_images(x, y, packs, folding, scale, shift);
}

KERNEL(BLOCK) fold_weights(const Operand* x, Operand* y, int size, Folding folding) {
    FOR_EACH_ITEM(element, size) {
        const int source = folding.source_of(element);
        store_one(y + element, source == Folding::OUTSIDE ? 0.0f : load_one(x + source));
    }
}

// An item is one pixel.
KERNEL(BLOCK) mix_images(const unsigned char* x, const float* mixup_params, unsigned char* y, int images, Divisor height,
                         Divisor width, int colours) {
    const int area = height.value * width.value;
    FOR_EACH_ITEM(pixel, images * area) {
        const auto [line, column] = width.divide(pixel);
        const auto [image, row] = height.divide(line);
        const float* blend = mixup_params + image * BLEND_FLOATS;
        const bool is_in_box = row >= blend[BOX_TOP] && row < blend[BOX_BOTTOM] && column >= blend[BOX_LEFT] && column < blend[BOX_RIGHT];
        const float share = is_in_box ? 0.0f : blend[PIXEL_SHARE];
        const int partner = pixel + (partner_of(image, images) - image) * area;
        for (int c = 0; c < colours; ++c) {
            const float mixed = share * x[pixel * colours + c] + (1.0f - share) * x[partner * colours + c];
            y[pixel * colours + c] = static_cast<unsigned char>(rintf(mixed));
        }
    }
}
