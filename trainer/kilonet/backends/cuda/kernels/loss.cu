// Losses and top-k. A warp takes one image, and its lanes take the classes in turn.
// x and dx have padded rows, and `scores` does not. `totals` is added to; every other output is overwritten.
#include "sums.cuh"

constexpr int TOP_K = 5;

struct Logits {
    int images, classes, stored_classes;
};

struct Objective {
    int softmax;  // cross-entropy if set, and squared error otherwise
    int groups;
    float inverse_temperature, smoothing, gradient_scale;
};

DEVICE float log_sum_exp(const Operand* row, int classes, float scale) {
    float largest = negative_infinity(), sum = 0.0f;
    for (int c = lane_index(); c < classes; c += WARP) largest = fmaxf(largest, scale * load_one(row + c));
    largest = warp_max(largest);
    for (int c = lane_index(); c < classes; c += WARP) sum += expf(scale * load_one(row + c) - largest);
    return largest + logf(warp_sum(sum));
}

// `dx` may be null. It is where 1/batch enters, as gradient_scale.
KERNEL(BLOCK) loss(const Operand* x, const int* labels, float* scores, float* losses, Operand* dx, Logits logits,
                   Objective objective) {
    const int image = warp_in_grid();
    if (image >= logits.images) return;
    const int first = image * logits.stored_classes, label = labels[image], width = logits.classes / objective.groups;
    const float scale = objective.inverse_temperature, smoothing = objective.smoothing;
    float sum = 0.0f;
    for (int start = 0; start < logits.classes; start += width) {
        const float normalizer = objective.softmax ? log_sum_exp(x + first + start, width, scale) : 0.0f;
        const float spread = smoothing / objective.groups;
        const float group_target = label >= start && label < start + width ? 1.0f - (smoothing - spread) : spread;
        for (int c = start + lane_index(); c < start + width; c += WARP) {
            const float value = scale * load_one(x + first + c) - normalizer;
            const float target = smoothing / logits.classes + (c == label ? 1.0f - smoothing : 0.0f);
            const float score = objective.softmax ? expf(value) : value, miss = score * group_target - target;
            scores[image * logits.classes + c] = score;
            sum += objective.softmax ? -target * value : miss * miss;
            if (dx) store_one(dx + first + c, (objective.softmax ? scale : 2.0f) * miss * objective.gradient_scale);
        }
    }
    if (const int c = logits.classes + lane_index(); dx && c < logits.stored_classes) store_one(dx + first + c, 0.0f);
    sum = warp_sum(sum);
    if (lane_index() == 0) losses[image] = sum;
}

// How many classes beat the label. Ties go to the lower index, and NaN comes last.
template <typename Score>
DEVICE void find_places(const Score* x, const int* labels, int* places, Logits logits) {
    const int image = warp_in_grid();
    if (image >= logits.images) return;
    const Score* row = x + image * logits.stored_classes;
    const int label = labels[image];
    const float own = load<1>(row + label)[0];
    float ahead = 0.0f;  // exact: there are fewer than 2^24 classes
    for (int c = lane_index(); c < logits.classes; c += WARP) {
        const float value = load<1>(row + c)[0];
        if (value > own || (value == own && c < label)) ahead += 1.0f;
    }
    ahead = warp_sum(ahead);
    if (lane_index() == 0) places[image] = own == own ? static_cast<int>(ahead) : max(logits.classes, TOP_K);
}

KERNEL(BLOCK) label_place(const Operand* x, const int* labels, int* places, Logits logits) {
    find_places(x, labels, places, logits);
}

KERNEL(BLOCK) label_place_by_scores(const float* x, const int* labels, int* places, Logits logits) {
    find_places(x, labels, places, logits);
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
