// The losses with their gradients, and the top-1 and top-5 metrics.
//
// One warp takes one image, with its lanes striding over the classes, and sums in float32. The logits x and their
// gradient dx are rows of Operands with channel padding; `scores` is float32 without padding. `totals` is accumulated
// into, and every other output is overwritten.
#include "mixup.cuh"
#include "gradient_buffer.cuh"

constexpr int TOP_K = 5;

struct Logits {
    int images, classes, stored_classes;
};

DEVICE float log_sum_exp(const Operand* row, int classes, float scale) {
    float largest = negative_infinity(), sum = 0.0f;
    for (int c = lane_index(); c < classes; c += WARP) largest = fmaxf(largest, scale * load_scalar(row + c));
    largest = team_max<WARP>(largest);
    for (int c = lane_index(); c < classes; c += WARP) sum += expf(scale * load_scalar(row + c) - largest);
    return largest + logf(team_sum<WARP>(sum));
}

// One image's target probabilities, after mixup and label smoothing.
struct Targets {
    int label, partner;
    float share, smoothing;

    // Returns the total target of the `width` classes from `start` on.
    DEVICE float of(int start, int width, int classes) const {
        const auto is_among = [&](int c) { return c >= start && c < start + width; };
        const float labelled = (is_among(label) ? share : 0.0f) + (is_among(partner) ? 1.0f - share : 0.0f);
        return width == classes ? 1.0f : smoothing * width / classes + (1.0f - smoothing) * labelled;
    }
};

// The part of a loss kernel that does not depend on the loss: one image's rows of the arguments, and its targets.
struct ImageLoss {
    const Operand* x;
    float *scores, *loss;
    Operand* dx;  // null outside training
    Logits logits;
    Targets targets;
    float gradient_scale;  // where 1/batch enters

    DEVICE float target(int c) const { return targets.of(c, 1, logits.classes); }

    DEVICE void write(int c, float score, float gradient) const {
        scores[c] = score;
        if (dx) store_scalar(dx + c, gradient * gradient_scale);
    }

    // Zeroes the padding of dx, and stores the sum of the lanes' terms as the image's loss.
    DEVICE void finish(float sum) const {
        if (const int c = logits.classes + lane_index(); dx && c < logits.stored_classes) store_scalar(dx + c, 0.0f);
        sum = team_sum<WARP>(sum);
        if (lane_index() == 0) *loss = sum;
    }
};

// Returns the ImageLoss of this warp's image. `mixup_params` and `dx` may be null.
DEVICE ImageLoss image_loss(const Operand* x, const int* labels, const float* mixup_params, float* scores,
                            float* losses, Operand* dx, Logits logits, float smoothing, float gradient_scale) {
    const int image = warp_in_grid(), first = image * logits.stored_classes;
    const float share = mixup_params ? mixup_params[image * MIXUP_FLOATS + LABEL_SHARE] : 1.0f;
    const Targets targets = {labels[image], labels[partner_of(image, logits.images)], share, smoothing};
    Operand* dx_row = dx ? dx + first : nullptr;
    return {x + first, scores + image * logits.classes, losses + image, dx_row, logits, targets, gradient_scale};
}

KERNEL(BLOCK) softmax_cross_entropy(const Operand* x, const int* labels, const float* mixup_params, float* scores,
                                    float* losses, Operand* dx, Logits logits, float smoothing, float gradient_scale,
                                    int groups, float inverse_temperature) {
    if (warp_in_grid() >= logits.images) return;
    const ImageLoss image = image_loss(x, labels, mixup_params, scores, losses, dx, logits, smoothing, gradient_scale);
    const int width = logits.classes / groups;
    float sum = 0.0f;
    for (int start = 0; start < logits.classes; start += width) {
        const float normalizer = log_sum_exp(image.x + start, width, inverse_temperature);
        const float group_target = image.targets.of(start, width, logits.classes);
        for (int c = start + lane_index(); c < start + width; c += WARP) {
            const float log_score = inverse_temperature * load_scalar(image.x + c) - normalizer;
            const float score = expf(log_score), target = image.target(c);
            image.write(c, score, inverse_temperature * (score * group_target - target));
            sum -= target * log_score;
        }
    }
    image.finish(sum);
}

// A negative `threshold` stands for none.
KERNEL(BLOCK) binary_cross_entropy(const Operand* x, const int* labels, const float* mixup_params, float* scores,
                                   float* losses, Operand* dx, Logits logits, float smoothing, float gradient_scale,
                                   float threshold) {
    if (warp_in_grid() >= logits.images) return;
    const ImageLoss image = image_loss(x, labels, mixup_params, scores, losses, dx, logits, smoothing, gradient_scale);
    float sum = 0.0f;
    for (int c = lane_index(); c < logits.classes; c += WARP) {
        const float value = load_scalar(image.x + c), score = 1.0f / (1.0f + expf(-value));
        float target = image.target(c);
        if (threshold >= 0.0f) target = target > threshold ? 1.0f : 0.0f;
        image.write(c, score, (score - target) / logits.classes);
        sum += (fmaxf(value, 0.0f) + log1pf(expf(-fabsf(value))) - target * value) / logits.classes;
    }
    image.finish(sum);
}

KERNEL(BLOCK) squared_error(const Operand* x, const int* labels, const float* mixup_params, float* scores,
                            float* losses, Operand* dx, Logits logits, float smoothing, float gradient_scale) {
    if (warp_in_grid() >= logits.images) return;
    const ImageLoss image = image_loss(x, labels, mixup_params, scores, losses, dx, logits, smoothing, gradient_scale);
    float sum = 0.0f;
    for (int c = lane_index(); c < logits.classes; c += WARP) {
        const float value = load_scalar(image.x + c), error = value - image.target(c);
        image.write(c, value, 2.0f * error);
        sum += error * error;
    }
    image.finish(sum);
}

// Ends a loss that other kernels have computed. x and dx have one float for each image, padded to a Vec.
KERNEL(BLOCK) formula_loss(const float* x, float* losses, float* dx, int images, float gradient_scale) {
    GRID_STRIDE_LOOP(image, images) {
        losses[image] = x[image * VEC_SIZE];
        store(dx + image * VEC_SIZE, Vec{{gradient_scale}});
    }
}

// A label's rank is the number of classes that score higher. Ties go to the lower index, and NaN comes last.
template <typename Score>
DEVICE void find_label_ranks(const Score* x, const int* labels, int* label_ranks, Logits logits) {
    const int image = warp_in_grid();
    if (image >= logits.images) return;
    const Score* row = x + image * logits.stored_classes;
    const int label = labels[image];
    const float label_score = load<1>(row + label)[0];
    float ahead = 0.0f;  // exact: there are fewer than 2^24 classes
    for (int c = lane_index(); c < logits.classes; c += WARP) {
        const float value = load<1>(row + c)[0];
        if (value > label_score || (value == label_score && c < label)) ahead += 1.0f;
    }
    ahead = team_sum<WARP>(ahead);
    if (lane_index() == 0) {
        label_ranks[image] = label_score == label_score ? static_cast<int>(ahead) : max(logits.classes, TOP_K);
    }
}

KERNEL(BLOCK) label_rank(const Operand* x, const int* labels, int* label_ranks, Logits logits) {
    find_label_ranks(x, labels, label_ranks, logits);
}

KERNEL(BLOCK) label_rank_by_scores(const float* x, const int* labels, int* label_ranks, Logits logits) {
    find_label_ranks(x, labels, label_ranks, logits);
}

// Accumulates the micro-batch's loss, top-1 hits and top-5 hits into `totals`. Launched as a single warp.
KERNEL(WARP) accumulate_metrics(const float* losses, const int* label_ranks, Gradient totals, int images, float scale,
                                GradAccumulator accumulate) {
    float sums[3] = {};
    for (int image = lane_index(); image < images; image += WARP) {
        sums[0] += losses[image];
        sums[1] += label_ranks[image] < 1;
        sums[2] += label_ranks[image] < TOP_K;
    }
#pragma unroll
    for (int which = 0; which < 3; ++which) {
        const float total = team_sum<WARP>(sums[which]);
        if (lane_index() == 0) accumulate(totals, which, total * scale);
    }
}
