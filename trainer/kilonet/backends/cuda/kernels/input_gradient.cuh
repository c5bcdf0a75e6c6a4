// What a convolution's input-gradient kernel does with each Vec of sums: dx = (sums + addend) * the activation's slope,
// and batch norm's backward sums of that. Or else dx = epilogue(sums + addend).
#include "activation_gradient.cuh"
#include "channel_reduce.cuh"
#include "fused_pointwise.cuh"

// An offset that stays negative when a channel is added to it.
constexpr int NOWHERE = -0x7fffffff;

// The input of a batch norm whose backward sums the kernel computes. x is null if there is no such batch norm.
struct NormInput {
    const Operand* x;
    const float* moments;

    // The sum of g (x - mean). Unlike a variance taken this way, it loses no more than the rounding of x itself has.
    DEVICE float centered(float sum_gx, float sum_g, int channel) const {
        return fmaf(-moments[channel], sum_g, sum_gx);
    }
};

// With g the rounded dx times the image's scale: the sums of g, and of g x for each batch norm. An epilogue's channel
// sum takes the place of g's.
struct NormSums {
    Vec g, gx, shortcut_gx;
};

struct InputGradient {
    Operand* dx;            // null with an epilogue, which stores its own outputs
    const Operand* addend;  // may be null
    ActivationGradient activation_gradient;
    ImageScale image_scale;  // of the sums, and not of dx
    NormInput norm, shortcut;
    FusedPointwise epilogue;

    // Defines say which of the optional inputs there are, so that the compiler drops the others' code and registers.
    DEVICE void drop_absent_inputs() {
        if (!WITH_SAVED) activation_gradient.saved = nullptr;
        if (!WITH_SIGNS) activation_gradient.signs = nullptr;
        if (WITH_SAVED || WITH_SIGNS) activation_gradient.norm = {};
        if (!WITH_IMAGE_SCALE) image_scale.factors = nullptr;
    }

    DEVICE bool has_norm() const { return WITH_SHORTCUT || norm.x; }

    // How many of the NormSums it takes.
    DEVICE int sum_count() const { return HAS_FUSED_POINTWISE ? FUSED_SUMS : WITH_SHORTCUT ? 3 : has_norm() ? 2 : 0; }

    struct Fetched {
        int offset;
        RawVec addend, saved, x, shortcut_x;
        FusedPointwise::Fetched epilogue;
    };

    // Either offset may be NOWHERE. The addend is then zero, and the rest is fetched from the start, to save a branch.
    DEVICE Fetched fetch(int offset, int addend_offset) const {
        Fetched found = {offset};
        if (addend && addend_offset >= 0) found.addend = load_raw(addend + addend_offset);
        offset = max(offset, 0);
        if constexpr (HAS_FUSED_POINTWISE) {
            found.epilogue = epilogue.fetch(offset);
        } else {
            found.saved = activation_gradient.fetch(offset);
            if (has_norm()) found.x = load_raw(norm.x + offset);
            if (WITH_SHORTCUT) found.shortcut_x = load_raw(shortcut.x + offset);
        }
        return found;
    }

    // `affine` is the activation gradient's batch norm at these channels.
    DEVICE void write(Vec g, const Fetched& inputs, const Affine& affine, NormSums& sums) const {
        if (addend) g += inputs.addend.unpack();
        if constexpr (HAS_FUSED_POINTWISE) {
            epilogue.apply(round_to_operand(g), inputs.epilogue, inputs.offset, &sums.g);
        } else {
            const Vec x = inputs.x.unpack();
            const RawVec rounded = RawVec::of(activation_gradient.apply(g, inputs.saved, affine, x));
            store_raw(dx + inputs.offset, rounded);
            if (!has_norm()) return;
            g = image_scale(rounded.unpack(), inputs.offset);
            sums.g += g;
            FOR_EACH_IN_VEC(c) sums.gx[c] = fmaf(g[c], x[c], sums.gx[c]);
            if (!WITH_SHORTCUT) return;
            const Vec other = inputs.shortcut_x.unpack();
            FOR_EACH_IN_VEC(c) sums.shortcut_gx[c] = fmaf(g[c], other[c], sums.shortcut_gx[c]);
        }
    }

    // Stores a part's sums of g and of g (x - mean). total(which) is the channel's total of one of the NormSums.
    template <typename Total>
    DEVICE void put_totals(const Partials& partials, int part, int channel, Total total) const {
        const float sum_g = total(0);
        *partials.at(0, part, channel) = sum_g;
        if (sum_count() > 1) *partials.at(1, part, channel) = norm.centered(total(1), sum_g, channel);
        if (sum_count() > 2) *partials.at(2, part, channel) = shortcut.centered(total(2), sum_g, channel);
    }
};
