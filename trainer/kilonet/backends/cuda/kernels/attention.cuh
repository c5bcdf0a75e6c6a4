// What the attention kernels share: y = softmax(scale * q k^T) v for each image and head, and its gradients.
//
// qkv is [image][token][q, k or v][head][channel] and y is [image][token][head][channel], of Operands, with each
// token's channels padded at their end. As in FlashAttention (Dao 2023), a block owns some rows of one head, and
// streams tiles of the other side past them in order, so the scores stay on the chip. Backward has blocks of two kinds:
// those that own queries sum dq, and those that own keys sum dk and dv. So no two blocks add to one value, and there
// are no atomics.
#include "common.cuh"

enum Section { QUERIES, KEYS, VALUES };

// One head's rows of a tensor.
template <typename T>
struct Rows {
    T* data;
    int stride;
};

// What backward needs of each query.
struct QueryTerms {
    float log2_sum_exp;
    float delta;  // the sum of dy * y over the head's channels
};

// Consecutive blocks take the tiles of one head, and so share it in L2.
struct AttentionShape {
    int tokens, head_width;
    int stored_qkv, stored_y;  // channels of a token
    int padded_tokens;         // of a head's QueryTerms
    float scale;
    FastDivmod heads, head_blocks;

    // Counted over all images.
    DEVICE int head() const { return head_blocks.divmod(blockIdx.x).quotient; }
    DEVICE int block_in_head() const { return head_blocks.divmod(blockIdx.x).remainder; }

    template <typename T>
    DEVICE Rows<T> rows_at(T* tensor, int stride, int first_head) const {
        const auto [image, own] = heads.divmod(head());
        return {tensor + image * tokens * stride + (first_head + own) * head_width, stride};
    }

    template <typename T>
    DEVICE Rows<T> of_qkv(T* qkv, Section section) const {
        return rows_at(qkv, stored_qkv, section * heads.value);
    }

    template <typename T>
    DEVICE Rows<T> of_y(T* y) const {
        return rows_at(y, stored_y, 0);
    }
};
