// The update of the flat buffers, in place. An item is one Pack, and each CHUNK of elements has one role.
#include "common.cuh"

enum Role : unsigned char { UNDECAYED, DECAYED, STATISTIC };

struct Sgd {
    float momentum, weight_decay, statistics_momentum;
    int nesterov;
};

// `settings` is the learning rate and 1 / micro-batches. They change between updates, so they come in device memory
// and the launch stays the same. `operands` gets the new weights as Operands, and is null where those are float.
KERNEL(BLOCK) sgd_update(float* weights, Operand* operands, float* velocity, float* sums, const Role* roles,
                         const float* settings, int packs, Sgd sgd) {
    const float lr = settings[0], mean_scale = settings[1];
    FOR_EACH_ITEM(pack, packs) {
        const int offset = pack * PACK;
        const Role role = roles[offset / CHUNK];
        const Pack sum = load(sums + offset);
        Pack weight = load(weights + offset);
        if (role == STATISTIC) {
            FOR_EACH_IN_PACK(i) weight[i] += sgd.statistics_momentum * (sum[i] * mean_scale - weight[i]);
        } else {
            const float decay = role == DECAYED ? sgd.weight_decay : 0.0f;
            Pack moving = load(velocity + offset);
            FOR_EACH_IN_PACK(i) {
                const float gradient = sum[i] + decay * weight[i];
                moving[i] = sgd.momentum * moving[i] + gradient;
                weight[i] -= lr * (sgd.nesterov ? gradient + sgd.momentum * moving[i] : moving[i]);
            }
            store(velocity + offset, moving);
        }
        store(weights + offset, weight);
        if (operands) store(operands + offset, weight);
        store(sums + offset, Pack{});
    }
}

// One thread's work. `counts` is the updates so far, and those before the first loss that was not finite.
KERNEL(WARP) record_totals(float* totals, float* latest, int* counts) {
    if (threadIdx.x != 0) return;
    const int updates = counts[0];
    if (counts[1] == updates && isfinite(totals[0])) counts[1] = updates + 1;
    counts[0] = updates + 1;
    for (int which = 0; which < 3; ++which) {
        latest[which] = totals[which];
        totals[which] = 0.0f;
    }
}
