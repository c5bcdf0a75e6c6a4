// The update of the flat buffers, in place. An item is one Pack, and each CHUNK of elements has one role.
#include "sums.cuh"

enum Role : unsigned char { UNDECAYED, DECAYED, STATISTIC };

struct Sgd {
    float momentum, weight_decay, statistics_momentum;
    int nesterov;
    float gradient_unit, statistic_unit;  // what a sum of 1 stands for
};

// `settings` is the learning rate and 1 / micro-batches. They change between updates, so they come in device memory
// and the launch stays the same. `operands` gets the new weights as Operands, and is null where those are float.
// `counts` is record_totals's: from the update that diverged on, the sums are cleared and nothing else changes.
// `rates` has a factor for each CHUNK, and is null where all are 1.
KERNEL(BLOCK) sgd_update(float* weights, Operand* operands, float* velocity, Sum* sums, const Role* roles, const float* rates,
                         const float* settings, const int* counts, int packs, Sgd sgd) {
    const float scheduled_lr = settings[0], mean_scale = settings[1];
    const bool has_diverged = counts[0] != counts[1];
    FOR_EACH_ITEM(pack, packs) {
        const int offset = pack * PACK;
        const Pack sum = take(sums + offset);
        if (has_diverged) continue;
        const Role role = roles[offset / CHUNK];
        const float rate = rates ? rates[offset / CHUNK] : 1.0f, lr = scheduled_lr * rate;
        Pack weight = load(weights + offset);
        if (role == STATISTIC) {
            const float share = sgd.statistics_momentum * rate;
            FOR_EACH_IN_PACK(i) weight[i] += share * (sum[i] * sgd.statistic_unit * mean_scale - weight[i]);
        } else {
            const float decay = role == DECAYED ? sgd.weight_decay : 0.0f;
            Pack moving = load(velocity + offset);
            FOR_EACH_IN_PACK(i) {
                const float gradient = sum[i] * sgd.gradient_unit + decay * weight[i];
                moving[i] = sgd.momentum * moving[i] + gradient;
                weight[i] -= lr * (sgd.nesterov ? gradient + sgd.momentum * moving[i] : moving[i]);
            }
            store(velocity + offset, moving);
        }
        store(weights + offset, weight);
        if (operands) store(operands + offset, weight);
    }
}

// One thread's work. `counts` is the updates so far, and those before the first that diverged. `overflow` may be null.
KERNEL(WARP) record_totals(Sum* totals, Fixed* overflow, float* latest, int* counts, float unit) {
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

// To the nearest bf16, ties to even. Not by pack_bf16, which GPUs before sm_80 lack.
DEVICE unsigned bf16_bits(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// These two overwrite y.
KERNEL(BLOCK) narrow_to_bf16(const float* x, bf16* y, int packs) {
    FOR_EACH_ITEM(pack, packs) {
        const Pack v = load(x + pack * PACK);
        const auto pair = [&](int i) { return bf16_bits(v[i]) | bf16_bits(v[i + 1]) << 16; };
        *reinterpret_cast<uint4*>(y + pack * PACK) = uint4{pair(0), pair(2), pair(4), pair(6)};
    }
}

KERNEL(BLOCK) widen_from_bf16(const bf16* x, float* y, int packs) {
    FOR_EACH_ITEM(pack, packs) store(y + pack * PACK, load(x + pack * PACK));
}
