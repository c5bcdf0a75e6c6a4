// Losses and top-k. A warp takes one image, and its lanes take the classes in turn.
// x and dx have padded rows, and `scores` does not. `totals` is added to; every other output is overwritten.
#include "sums.cuh"

constexpr int TOP_K = 5;

struct Logits {
    int images, classes, stored_classes;
};

struct Objective {
    int softmax;  // cross-entropy if set, and squared error otherwise
    float smoothing, gradient_scale;
};

DEVICE float log_sum_exp(const Operand* row, int classes) {
    float largest = negative_infinity(), sum = 0.0f;
    for (int c = lane_index(); c < classes; c += WARP) largest = fmaxf(largest, load_one(row + c));
    largest = warp_max(largest);
    for (int c = lane_index(); c < classes; c += WARP) sum += expf(load_one(row + c) - largest);
    return largest + logf(warp_sum(sum));
}

// `dx` may be null. It is where 1/batch enters, as gradient_scale.
KERNEL(BLOCK) loss(const Operand* x, const int* labels, float* scores, float* losses, Operand* dx, Logits logits,
                   Objective objective) {
    const int image = warp_in_grid();
    if (image >= logits.images) return;
    const int first = image * logits.stored_classes, label = labels[image];
    const float normalizer = objective.softmax ? log_sum_exp(x + first, logits.classes) : 0.0f;
    float sum = 0.0f;
    for (int c = lane_index(); c < logits.stored_classes; c += WARP) {
        float gradient = 0.0f;
        if (c < logits.classes) {
            const float value = load_one(x + first + c) - normalizer;
            const float target = objective.smoothing / logits.classes + (c == label ? 1.0f - objective.smoothing : 0.0f);
            const float score = objective.softmax ? expf(value) : value, miss = score - target;
            scores[image * logits.classes + c] = score;
            sum += objective.softmax ? -target * value : miss * miss;
            gradient = objective.softmax ? miss : 2.0f * miss;
        }
        if (dx) store_one(dx + first + c, gradient * objective.gradient_scale);
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) losses[image] = sum;
}

// How many classes beat the label. Ties go to the lower index, and NaN comes last.
KERNEL(BLOCK) label_place(const Operand* x, const int* labels, int* places, Logits logits) {
    const int image = warp_in_grid();
    if (image >= logits.images) return;
    const Operand* row = x + image * logits.stored_classes;
    const int label = labels[image];
    const float own = load_one(row + label);
    float ahead = 0.0f;  // exact: there are fewer than 2^24 classes
    for (int c = lane_index(); c < logits.classes; c += WARP) {
        const float value = load_one(row + c);
        if (value > own || (value == own && c < label)) ahead += 1.0f;
    }
    ahead = warp_sum(ahead);
    if (lane_index() == 0) places[image] = own == own ? static_cast<int>(ahead) : max(logits.classes, TOP_K);
}

// One warp in all.
KERNEL(WARP) tally(const float* losses, const int* places, Sum* totals, int images, float scale, Adder add_to_sums) {
    float sums[3] = {};
    for (int image = lane_index(); image < images; image += WARP) {
        sums[0] += losses[image];
        sums[1] += places[image] < 1;
        sums[2] += places[image] < TOP_K;
    }
#pragma unroll
    for (int which = 0; which < 3; ++which) {
        const float total = warp_sum(sums[which]);
        if (lane_index() == 0) add_to_sums(totals + which, total * scale);
    }
}
