// The optimiser step, the weights' EMA and the bf16 conversions of the allreduce, all on the flat buffers.
//
// Weights and optimiser state are float32, and are updated in place. Each CHUNK of elements belongs to one tensor, and
// has one Role. Unless it says otherwise, each kernel is a grid-stride loop over Vecs.
#include "gradient_buffer.cuh"

using GradValue = GRAD_TYPE;  // float or Fixed

enum Role : unsigned char { UNDECAYED, DECAYED, STATISTIC };

// Indices into `settings`. These values change at every update, so they are in device memory and the CUDA graph stays
// the same.
enum Setting : int { LR, MEAN_SCALE, FIRST_CORRECTION, SECOND_CORRECTION, AVERAGE_SHARE, MOMENTUM_LR };

// `counts` comes from record_totals. From the update that diverged on, gradients are cleared and nothing else changes.
DEVICE bool has_diverged(const int* counts) { return counts[0] != counts[1]; }

struct Sgd {
    float momentum, weight_decay, statistics_momentum;
    int nesterov;
    float gradient_unit, statistic_unit;  // the value of a 1 in the gradient buffer
};

// The optional inputs of ops.Update in graph/ops/update.py. Each may be null.
struct Extras {
    const float *lr_scales, *clip, *direction, *trusts;
    const int* owners;
};

// Applies SGD, or a step along `extras.direction`, updates the running statistics, and zeroes the gradient buffer.
// `operands` gets a bf16 copy of the new weights, and is null in fp32.
KERNEL(BLOCK) update(float* weights, Operand* operands, float* velocity, GradValue* gradients, const Role* roles,
                     const float* settings, const int* counts, int vecs, Sgd sgd, Extras extras) {
    const float scheduled_lr = settings[LR], mean_scale = settings[MEAN_SCALE];
    const float unit = sgd.gradient_unit * (extras.clip ? *extras.clip : 1.0f);
    const bool is_idle = has_diverged(counts);
    GRID_STRIDE_LOOP(vec, vecs) {
        const int offset = vec * VEC_SIZE, chunk = offset / CHUNK;
        const Vec accumulated = read_and_clear(gradients + offset);
        if (is_idle) continue;
        const Role role = roles[chunk];
        const float lr_scale = extras.lr_scales ? extras.lr_scales[chunk] : 1.0f, lr = scheduled_lr * lr_scale;
        const float trust = extras.trusts && role == DECAYED ? extras.trusts[extras.owners[chunk]] : 1.0f;
        Vec weight = load(weights + offset);
        if (role == STATISTIC) {
            const float share = sgd.statistics_momentum * lr_scale;
            FOR_EACH_IN_VEC(i) weight[i] += share * (accumulated[i] * sgd.statistic_unit * mean_scale - weight[i]);
        } else if (extras.direction) {
            const Vec direction = load(extras.direction + offset);
            FOR_EACH_IN_VEC(i) weight[i] -= lr * trust * direction[i];
        } else {
            const float decay = role == DECAYED ? sgd.weight_decay : 0.0f;
            Vec new_velocity = load(velocity + offset);
            FOR_EACH_IN_VEC(i) {
                const float gradient = trust * (accumulated[i] * unit + decay * weight[i]);
                new_velocity[i] = sgd.momentum * new_velocity[i] + gradient;
                weight[i] -= lr * (sgd.nesterov ? gradient + sgd.momentum * new_velocity[i] : new_velocity[i]);
            }
            store(velocity + offset, new_velocity);
        }
        store(weights + offset, weight);
        if (operands) store(operands + offset, weight);
    }
}

struct Adam {
    float first_share, second_share, epsilon, weight_decay, l2, gradient_unit;  // a share is 1 - beta
};

// Updates Adam's two moments, and overwrites `direction`. Each iteration takes one element. `clip` may be null.
KERNEL(BLOCK) adam_direction(const float* weights, float* first, float* second, float* direction,
                             const GradValue* gradients, const Role* roles, const float* settings, const int* counts,
                             const float* clip, int size, Adam adam) {
    if (has_diverged(counts)) return;
    const float unit = adam.gradient_unit * (clip ? *clip : 1.0f);
    const float first_correction = settings[FIRST_CORRECTION], second_correction = settings[SECOND_CORRECTION];
    GRID_STRIDE_LOOP(i, size) {
        const Role role = roles[i / CHUNK];
        if (role == STATISTIC) continue;
        float gradient = static_cast<float>(gradients[i]) * unit;
        if (adam.l2 != 0.0f && role == DECAYED) gradient += adam.l2 * weights[i];
        const float mean = first[i] + adam.first_share * (gradient - first[i]);
        const float square = second[i] + adam.second_share * (gradient * gradient - second[i]);
        first[i] = mean, second[i] = square;
        const float scaled = mean * first_correction / (sqrtf(square * second_correction) + adam.epsilon);
        direction[i] = scaled + (role == DECAYED ? adam.weight_decay * weights[i] : 0.0f);
    }
}

struct RmsProp {
    float momentum, square_share, epsilon, l2, gradient_unit;  // the share is 1 - alpha
};

// Updates the mean squares and the velocity of TensorFlow's RMSProp. Each iteration takes one element. `clip` may be
// null.
KERNEL(BLOCK) rmsprop_momentum(const float* weights, float* velocity, float* squares, const GradValue* gradients,
                               const Role* roles, const float* settings, const int* counts, const float* clip, int size,
                               RmsProp rule) {
    if (has_diverged(counts)) return;
    const float unit = rule.gradient_unit * (clip ? *clip : 1.0f), lr = settings[MOMENTUM_LR];
    GRID_STRIDE_LOOP(i, size) {
        const Role role = roles[i / CHUNK];
        if (role == STATISTIC) continue;
        float gradient = static_cast<float>(gradients[i]) * unit;
        if (role == DECAYED) gradient += rule.l2 * weights[i];
        const float square = squares[i] + rule.square_share * (gradient * gradient - squares[i]);
        squares[i] = square;
        velocity[i] = rule.momentum * velocity[i] + lr * (gradient / sqrtf(square + rule.epsilon));
    }
}

KERNEL(BLOCK) update_average(const float* weights, float* average, const float* settings, const int* counts, int vecs) {
    if (has_diverged(counts)) return;
    const float share = settings[AVERAGE_SHARE];
    GRID_STRIDE_LOOP(vec, vecs) {
        const Vec weight = load(weights + vec * VEC_SIZE);
        Vec mean = load(average + vec * VEC_SIZE);
        FOR_EACH_IN_VEC(i) mean[i] = share == 1.0f ? weight[i] : mean[i] + share * (weight[i] - mean[i]);
        store(average + vec * VEC_SIZE, mean);
    }
}

KERNEL(BLOCK) swap_average(float* weights, Operand* operands, float* average, int vecs) {
    GRID_STRIDE_LOOP(vec, vecs) {
        const Vec weight = load(weights + vec * VEC_SIZE), mean = load(average + vec * VEC_SIZE);
        store(weights + vec * VEC_SIZE, mean);
        store(average + vec * VEC_SIZE, weight);
        if (operands) store(operands + vec * VEC_SIZE, mean);
    }
}

// Moves the loss and hit counts from `totals` to `latest`, on one thread. `counts` holds the number of updates so far,
// and the number before the first that diverged. `overflow` may be null.
KERNEL(WARP) record_totals(GradValue* totals, Fixed* overflow, float* latest, int* counts, float unit) {
    if (threadIdx.x != 0) return;
    const float loss = overflow && *overflow ? not_a_number() : totals[0] * unit;
    const int updates = counts[0];
    if (counts[1] == updates && isfinite(loss)) counts[1] = updates + 1;
    counts[0] = updates + 1;
    for (int which = 0; which < 3; ++which) {
        latest[which] = which == 0 ? loss : totals[which] * unit;
        totals[which] = 0;
    }
    if (overflow) *overflow = 0;
}

// Rounds to the nearest bf16, ties to even. pack_bf16 would need sm_80.
DEVICE unsigned bf16_bits(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// These two overwrite y.
KERNEL(BLOCK) narrow_to_bf16(const float* x, bf16* y, int vecs) {
    GRID_STRIDE_LOOP(vec, vecs) {
        const Vec v = load(x + vec * VEC_SIZE);
        const auto pair = [&](int i) { return bf16_bits(v[i]) | bf16_bits(v[i + 1]) << 16; };
        *reinterpret_cast<uint4*>(y + vec * VEC_SIZE) = uint4{pair(0), pair(2), pair(4), pair(6)};
    }
}

KERNEL(BLOCK) widen_from_bf16(const bf16* x, float* y, int vecs) {
    GRID_STRIDE_LOOP(vec, vecs) store(y + vec * VEC_SIZE, load(x + vec * VEC_SIZE));
}
