// What a convolution's forward kernel does with each Vec of sums: y = epilogue(activation(sums + bias)).
#include "activation.cuh"
#include "fused_pointwise.cuh"

struct ConvOutput {
    Operand* y;               // null with an epilogue, which stores its own outputs
    Operand* pre_activation;  // may be null, and is with no activation
    const float* bias;        // null unless BIAS
    FusedPointwise epilogue;

    DEVICE Vec bias_at(int channel) const { return BIAS ? load(bias + channel) : Vec{}; }

    static DEVICE RawVec activated(Vec sums, const Vec& biases, Operand* pre_activation = nullptr, int offset = 0) {
        if (BIAS) sums += biases;
        return RawVec::of(activate(sums, HAS_ACTIVATION ? pre_activation : nullptr, offset));
    }

    // As `activated`, for one channel.
    DEVICE float activated_at(int channel, float sum) const {
        return activated({{sum}}, {{BIAS ? bias[channel] : 0.0f}}).unpack()[0];
    }

    // Returns the value before the epilogue, which batch norm's statistics are taken of. Stores it only if it `exists`.
    DEVICE RawVec write(const Vec& sums, const Vec& biases, const FusedPointwise::Fetched& fetched, int offset,
                        bool exists = true) const {
        const RawVec value = activated(sums, biases, exists ? pre_activation : nullptr, offset);
        if constexpr (HAS_FUSED_POINTWISE) {
            if (exists) epilogue.apply(value.unpack(), fetched, offset);
        } else {
            if (exists) store_raw(y + offset, value);
        }
        return value;
    }
};
