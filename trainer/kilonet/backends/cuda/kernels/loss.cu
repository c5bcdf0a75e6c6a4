// Losses and top-k. A warp takes one image, and its lanes take the classes in turn.
// x and dx have padded rows, and `scores` does not. `totals` is added to; every other output is overwritten.
#include "mixup.cuh"
#include "sums.cuh"

constexpr int TOP_K = 5;

struct Logits {
    int images, classes, stored_classes;
};

enum LossKind : int { SQUARED_ERROR, CROSS_ENTROPY, BINARY };

struct Objective {
    LossKind kind;
    int groups;
    float inverse_temperature, smoothing, gradient_scale;
    float threshold;  // negative for none
};

DEVICE float log_sum_exp(const Operand* row, int classes, float scale) {
    float largest = negative_infinity(), sum = 0.0f;
    for (int c = lane_index(); c < classes; c += WARP) largest = fmaxf(largest, scale * load_one(row + c));
    largest = warp_max(largest);
    for (int c = lane_index(); c < classes; c += WARP) sum += expf(scale * load_one(row + c) - largest);
    return largest + logf(warp_sum(sum));
}

// One image's smoothed labels.
struct Targets {
    int label, partner;
    float share, smoothing;

    // The target of `width` classes together, of which the first is `start`.
    DEVICE float of(int start, int width, int classes) const {
        const auto is_among = [&](int c) { return c >= start && c < start + width; };
        const float labelled = (is_among(label) ? share : 0.0f) + (is_among(partner) ? 1.0f - share : 0.0f);
        return width == classes ? 1.0f : smoothing * width / classes + (1.0f - smoothing) * labelled;
    }
};

// `mixup_params` and `dx` may be null. dx is where 1/batch enters, as gradient_scale.
KERNEL(BLOCK) loss(const Operand* x, const int* labels, const float* mixup_params, float* scores, float* losses, Operand* dx,
                   Logits logits, Objective objective) {
    const int image = warp_in_grid();
    if (image >= logits.images) return;
    const int first = image * logits.stored_classes, width = logits.classes / objective.groups;
    const float share = mixup_params ? mixup_params[image * BLEND_FLOATS + LABEL_SHARE] : 1.0f, scale = objective.inverse_temperature;
    const Targets targets = {labels[image], labels[partner_of(image, logits.images)], share, objective.smoothing};
    float sum = 0.0f;
    for (int start = 0; start < logits.classes; start += width) {
        const float normalizer = objective.kind == CROSS_ENTROPY ? log_sum_exp(x + first + start, width, scale) : 0.0f;
        const float group_target = targets.of(start, width, logits.classes);
        for (int c = start + lane_index(); c < start + width; c += WARP) {
            const float value = load_one(x + first + c), target = targets.of(c, 1, logits.classes);
            float score = value, gradient;
            if (objective.kind == CROSS_ENTROPY) {
                const float log_score = scale * value - normalizer;
                score = expf(log_score), gradient = scale * (score * group_target - target);
                sum -= target * log_score;
            } else if (objective.kind == BINARY) {
                const float wanted = objective.threshold < 0.0f ? target : target > objective.threshold ? 1.0f : 0.0f;
                score = 1.0f / (1.0f + expf(-value)), gradient = (score - wanted) / logits.classes;
                sum += (fmaxf(value, 0.0f) + log1pf(expf(-fabsf(value))) - wanted * value) / logits.classes;
            } else {
                gradient = 2.0f * (value - target);
                sum += (value - target) * (value - target);
            }
            scores[image * logits.classes + c] = score;
            if (dx) store_one(dx + first + c, gradient * objective.gradient_scale);
        }
    }
    if (const int c = logits.classes + lane_index(); dx && c < logits.stored_classes) store_one(dx + first + c, 0.0f);
    sum = warp_sum(sum);
    if (lane_index() == 0) losses[image] = sum;
}

// How many classes beat the label. Ties go to the lower index, and NaN comes last.
template <typename Score>
DEVICE void find_label_ranks(const Score* x, const int* labels, int* label_ranks, Logits logits) {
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
    if (lane_index() == 0) label_ranks[image] = own == own ? static_cast<int>(ahead) : max(logits.classes, TOP_K);
}

KERNEL(BLOCK) label_rank(const Operand* x, const int* labels, int* label_ranks, Logits logits) {
    find_label_ranks(x, labels, label_ranks, logits);
}

KERNEL(BLOCK) label_rank_by_scores(const float* x, const int* labels, int* label_ranks, Logits logits) {
    find_label_ranks(x, labels, label_ranks, logits);
}

// One warp in all.
KERNEL(WARP) accumulate_metrics(const float* losses, const int* label_ranks, Sum* totals, int images, float scale, Adder add_to_sums) {
    float sums[3] = {};
    for (int image = lane_index(); image < images; image += WARP) {
        sums[0] += losses[image];
        sums[1] += label_ranks[image] < 1;
        sums[2] += label_ranks[image] < TOP_K;
    }
#pragma unroll
    for (int which = 0; which < 3; ++which) {
        const float total = warp_sum(sums[which]);
        if (lane_index() == 0) add_to_sums(totals + which, total * scale);
    }
}
