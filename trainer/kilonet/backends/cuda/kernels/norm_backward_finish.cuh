// Stage two of batch norm's backward sums (channel_reduce.cuh), for one batch norm or for two that have the same g.
#include "channel_reduce.cuh"
#include "gradient_buffer.cuh"

// `means` is overwritten. dscale and dbias are accumulated into, unless they are null.
struct NormBackwardTotals {
    int which;  // of the partial sums is this batch norm's of g (x - mean). Sum 0 is of g
    const float* moments;
    float* means;
    Gradient dscale, dbias;
    float pixels;
    GradAccumulator accumulate;

    DEVICE void put(int channel, int channels, float sum_g, float sum_gx) const {
        const float sum_g_xhat = sum_gx * moments[channels + channel];
        means[channel] = sum_g / pixels;
        means[channels + channel] = sum_g_xhat / pixels;
        if (dbias) accumulate(dbias, channel, sum_g);
        if (dscale) accumulate(dscale, channel, sum_g_xhat);
    }
};

struct NormBackwardFinish {
    Partials partials;
    int blocks;  // one for each Vec of channels of each batch norm
    NormBackwardTotals norm, shortcut;

    // All threads of a block must call this. It needs two slots of shared memory.
    DEVICE void run(int block) const {
        if (block >= blocks) return;
        const int vecs = partials.channels / VEC_SIZE;
        const bool is_shortcut = block >= vecs;
        const StageTwo stage{partials, is_shortcut ? block - vecs : block};
        const int which = is_shortcut ? shortcut.which : norm.which;
        Vec thread_g = {}, thread_gx = {};
        stage.for_each_part([&](int part) {
            thread_g += stage.vec(0, part), thread_gx += stage.vec(which, part);
        });
        const float sum_g = stage.total(0, thread_g), sum_gx = stage.total(1, thread_gx);
        if (!stage.has_total()) return;
        if (is_shortcut) {
            shortcut.put(stage.channel(), partials.channels, sum_g, sum_gx);
        } else {
            norm.put(stage.channel(), partials.channels, sum_g, sum_gx);
        }
    }
};
