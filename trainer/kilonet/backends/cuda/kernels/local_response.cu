// Local response normalisation: y[c] = x[c] * base[c]^-beta, where base[c] = kappa + alpha * (sum of x^2 over channels
// c - before to c + after).
//
// Tensors are N,H,W,C Operands. Each kernel is a grid-stride loop over single elements, and relies on the cache for the
// neighbouring channels. Outputs are overwritten.
#include "common.cuh"

struct ResponseNorm {
    int before, after;
    float alpha, beta, kappa;

    DEVICE float base(const Operand* pixel, int channel, int channels) const {
        float sum = 0.0f;
        for (int c = max(channel - before, 0); c <= min(channel + after, channels - 1); ++c) {
            const float value = load_scalar(pixel + c);
            sum += value * value;
        }
        return kappa + alpha * sum;
    }
};

// The padding needs no special case: its zeros add nothing to a sum, and give zeros.
KERNEL(BLOCK) local_response_forward(const Operand* x, Operand* y, int elements, int channels, ResponseNorm norm) {
    GRID_STRIDE_LOOP(element, elements) {
        const int channel = element % channels;
        const float base = norm.base(x + element - channel, channel, channels);
        store_scalar(y + element, load_scalar(x + element) * powf(base, -norm.beta));
    }
}

KERNEL(BLOCK) local_response_backward(const Operand* x, const Operand* dy, Operand* dx, int elements, int channels,
                                      ResponseNorm norm) {
    GRID_STRIDE_LOOP(element, elements) {
        const int channel = element % channels, pixel = element - channel;
        float direct = 0.0f, through_sums = 0.0f;
        // This channel lies in the windows of channels c - after to c + before.
        for (int c = max(channel - norm.after, 0); c <= min(channel + norm.before, channels - 1); ++c) {
            const float base = norm.base(x + pixel, c, channels);
            const float scaled = load_scalar(dy + pixel + c) * powf(base, -norm.beta);
            if (c == channel) direct = scaled;
            through_sums += scaled * load_scalar(x + pixel + c) / base;
        }
        store_scalar(dx + element, direct - 2.0f * norm.alpha * norm.beta * load_scalar(x + element) * through_sums);
    }
}
