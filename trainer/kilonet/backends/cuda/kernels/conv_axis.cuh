// A convolution along one axis: tap r of output i reads the input i * stride - pad + r * dilation.
#include "common.cuh"

struct ConvAxis {
    int kernel, stride, pad;
    FastDivmod common;  // the greatest common divisor of the stride and the dilation
    FastDivmod period;  // stride / common
    int output_step;    // dilation / common
    int inverse;        // of output_step, modulo the period

    // Tap first + k * period belongs to the output `output` - k * output_step, for k < count. That may not exist.
    struct Taps {
        int first, count, output;
    };

    // The taps that reach an input, which solve r * dilation = input + pad modulo the stride.
    DEVICE Taps reaching(int input) const {
        const auto [reduced, between] = common.divmod(input + pad);
        const auto [periods, phase] = period.divmod(reduced);
        const int first = period.divmod(phase * inverse).remainder;
        const int count = between ? 0 : period.divmod(kernel - first + period.value - 1).quotient;
        return {first, count, periods - period.divmod(first * output_step).quotient};
    }
};
