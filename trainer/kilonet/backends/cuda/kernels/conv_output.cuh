// What a convolution's forward kernel does with each Vec of sums: y = epilogue(activation(sums + bias)).
#include "activation.cuh"
#include "fused_pointwise.cuh"

struct ConvOutput {
    Operand* y;               // null with an epilogue, which stores its own outputs
    Operand* pre_activation;  // may be null
    const float* bias;        // may be null
    FusedPointwise epilogue;

    DEVICE Vec bias_at(int channel) const { return bias ? load(bias + channel) : Vec{}; }

    static DEVICE Vec activated(Vec sums, const Vec& biases, Operand* pre_activation = nullptr, int offset = 0) {
        sums += biases;
        return round_to_operand(activate(sums, pre_activation, offset));
    }

    // As `activated`, for one channel.
    DEVICE float activated_at(int channel, float sum) const {
        return activated({{sum}}, {{bias ? bias[channel] : 0.0f}})[0];
    }

    // Returns the value before the epilogue, which batch norm's statistics are taken of.
    DEVICE Vec write(const Vec& sums, const Vec& biases, const FusedPointwise::Fetched& fetched, int offset) const {
        const Vec value = activated(sums, biases, pre_activation, offset);
        if constexpr (HAS_FUSED_POINTWISE) {
            epilogue.apply(value, fetched, offset);
        } else {
            store(y + offset, value);
        }
        return value;
    }
};
