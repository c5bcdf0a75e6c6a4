// Work by channel over a matrix of pixels by stored channels, and sums over its pixels in two stages.
//
// A block is `lanes` threads across, each on one Pack of channels, and BLOCK / lanes down. blockIdx.y picks the
// channels, and the gridDim.x blocks take the pixels in turn. So a thread keeps its channels' constants in registers.
// Stage one leaves partial[channel][block], and stage two gives each channel a warp. Shape alone fixes the order.
#include "common.cuh"

struct Columns {
    int pixels, channels, lanes;

    DEVICE int channel() const { return (blockIdx.y * lanes + threadIdx.x % lanes) * PACK; }
    DEVICE bool has_channel() const { return channel() < channels; }

    // Calls visit(offset) for each of this thread's Packs.
    template <typename Visit>
    DEVICE void for_each_pack(Visit visit) const {
        const int down = BLOCK / lanes, own_channel = channel();
        for (int pixel = blockIdx.x * down + threadIdx.x / lanes; pixel < pixels; pixel += gridDim.x * down) {
            visit(pixel * channels + own_channel);
        }
    }

    // All threads call this. Sum number `which` needs BLOCK Packs of shared memory of its own.
    DEVICE void write_partial(float* partial, int which, const Pack& own) const {
        float* staged = shared_memory<float>() + which * BLOCK * PACK;
        store(staged + threadIdx.x * PACK, own);
        __syncthreads();
        const int width = lanes * PACK, column = threadIdx.x, summed_channel = blockIdx.y * width + column;
        if (column < width && summed_channel < channels) {
            float sum = 0.0f;
            for (int place = column; place < BLOCK * PACK; place += width) sum += staged[place];
            partial[(which * channels + summed_channel) * gridDim.x + blockIdx.x] = sum;
        }
    }
};

struct Partials {
    int channels, blocks;

    // A whole warp calls this.
    DEVICE float total(const float* partial, int which, int channel) const {
        float sum = 0.0f;
        for (int block = lane_index(); block < blocks; block += WARP) {
            sum += partial[(which * channels + channel) * blocks + block];
        }
        return warp_sum(sum);
    }
};
