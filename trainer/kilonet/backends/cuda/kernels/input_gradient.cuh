// What a convolution's input-gradient kernel does with each Vec of sums: dx = (sums + addend) * the activation's slope,
// and batch norm's backward sums of that. Or else dx = epilogue(sums + addend).
#include "activation_gradient.cuh"
#include "fused_pointwise.cuh"

constexpr int NOWHERE = -1;

// The input of a batch norm whose backward sums the kernel computes. x is null if there is no such batch norm.
struct NormInput {
    const Operand* x;
    const float* moments;

    DEVICE Vec mean(int channel) const { return x ? load(moments + channel) : Vec{}; }
    DEVICE RawVec fetch(int offset) const { return x ? load_raw(x + offset) : RawVec{}; }
};

// With g the rounded dx times the image's scale: the sums of g, and of g (x - mean) for each batch norm. An epilogue's
// channel sum takes the place of g's.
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

    // How many of the NormSums it takes.
    DEVICE int sum_count() const { return HAS_FUSED_POINTWISE ? FUSED_SUMS : shortcut.x ? 3 : norm.x ? 2 : 0; }

    // What stays the same for a thread's Vec of channels.
    struct Constants {
        Affine affine;
        Vec mean, shortcut_mean;
    };

    DEVICE Constants at(int channel) const {
        return {activation_gradient.norm.at(channel), norm.mean(channel), shortcut.mean(channel)};
    }

    struct Fetched {
        int offset;
        RawVec addend, saved, x, shortcut_x;
        FusedPointwise::Fetched epilogue;
    };

    // Either offset may be NOWHERE.
    DEVICE Fetched fetch(int offset, int addend_offset) const {
        Fetched found = {offset};
        if (addend && addend_offset != NOWHERE) found.addend = load_raw(addend + addend_offset);
        if (offset == NOWHERE) return found;
        if constexpr (HAS_FUSED_POINTWISE) {
            found.epilogue = epilogue.fetch(offset);
        } else {
            found.saved = activation_gradient.fetch(offset);
            found.x = norm.fetch(offset);
            found.shortcut_x = shortcut.fetch(offset);
        }
        return found;
    }

    DEVICE void write(Vec g, const Fetched& inputs, const Constants& constants, NormSums& sums) const {
        g += inputs.addend.unpack();
        if constexpr (HAS_FUSED_POINTWISE) {
            epilogue.apply(round_to_operand(g), inputs.epilogue, inputs.offset, &sums.g);
        } else {
            const Vec x = inputs.x.unpack();
            g = round_to_operand(activation_gradient.apply(g, inputs.saved, constants.affine, x));
            store(dx + inputs.offset, g);
            if (!norm.x) return;
            g = image_scale(g, inputs.offset);
            sums.g += g;
            FOR_EACH_IN_VEC(c) sums.gx[c] = fmaf(g[c], x[c] - constants.mean[c], sums.gx[c]);
            if (!shortcut.x) return;
            const Vec other = inputs.shortcut_x.unpack();
            FOR_EACH_IN_VEC(c) {
                sums.shortcut_gx[c] = fmaf(g[c], other[c] - constants.shortcut_mean[c], sums.shortcut_gx[c]);
            }
        }
    }
};
