// Instructions in which the lanes of a warp exchange values.
//
// The layouts are those of NVIDIA's PTX ISA, under "Matrix Fragments for mma.m16n8k16 with floating point type" and
// "Warp-level matrix load instruction: ldmatrix". `group` and `thread` are its groupID and threadID_in_group.
#pragma once
#include "memory.h"

struct Position {
    int row, column;
};

// Of a lane's elements a0 to a7, b0 to b3 and c0 to c3.
constexpr Position position_in_a(int group, int thread, int i) {
    return {i < 2 || (i >= 4 && i < 6) ? group : group + 8, thread * 2 + (i & 1) + (i < 4 ? 0 : 8)};
}

constexpr Position position_in_b(int group, int thread, int i) {
    return {thread * 2 + (i & 1) + (i < 2 ? 0 : 8), group};
}

constexpr Position position_in_c(int group, int thread, int i) {
    return {i < 2 ? group : group + 8, thread * 2 + (i & 1)};
}

// Calls visit(element, lane, i) for each element of the matrix, where i counts within the lane's fragment.
template <auto POSITION, int ROWS, int COLUMNS, typename Visit>
void for_each_element(float (&matrix)[ROWS][COLUMNS], Visit visit) {
#pragma GCC unroll 8
    for (int i = 0; i < ROWS * COLUMNS / LANES; ++i) {
#pragma GCC unroll 32
        FOR_EACH_LANE(lane) {
            const Position at = POSITION(lane >> 2, lane % 4, i);
            visit(matrix[at.row][at.column], lane, i);
        }
    }
}

inline float bf16_in(uint32_t pair, bool upper) {
    return std::bit_cast<float>(upper ? pair & 0xffff0000u : pair << 16);
}

// Tensor cores add in an order of their own, which NVIDIA does not publish.
inline void add_product(float (&c)[16][8], const float (&a)[16][16], float (&b)[16][8]) {
    typedef float Row __attribute__((vector_size(sizeof(float[8])), aligned(alignof(float))));
    Row *sums = reinterpret_cast<Row*>(c), *b_rows = reinterpret_cast<Row*>(b);
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 16
        for (int row = 0; row < 16; ++row) sums[row] += a[row][k] * b_rows[k];
    }
}

// mma {d}, {a}, {b}, {c}
[[gnu::flatten]] inline void multiply_accumulate(Warp& warp, const Instruction& instruction, Mask) {
    uint32_t* registers[14];
    for (int i = 0; i < 14; ++i) registers[i] = warp.low[instruction.operands[i]].data();
    const auto d_in = registers, a_in = registers + 4, b_in = registers + 8, c_in = registers + 10;
    float a[16][16], b[16][8], c[16][8];
    for_each_element<position_in_a>(a, [&](float& own, int lane, int i) { own = bf16_in(a_in[i / 2][lane], i % 2); });
    for_each_element<position_in_b>(b, [&](float& own, int lane, int i) { own = bf16_in(b_in[i / 2][lane], i % 2); });
    for_each_element<position_in_c>(c, [&](float& own, int lane, int i) { own = std::bit_cast<float>(c_in[i][lane]); });
    add_product(c, a, b);
    for_each_element<position_in_c>(c, [&](float& own, int lane, int i) {
        d_in[i][lane] = std::bit_cast<uint32_t>(own);
    });
}

// Calls put(index, k, value) for `count` indices in M or N, from `first` on, of a wgmma's operand. The descriptor and
// the layouts are the PTX ISA's, under "Shared Memory Matrix Layout". Only the 128-byte swizzle is known.
template <typename Put>
void read_by_descriptor(const Warp& warp, uint64_t descriptor, bool is_mn_major, int first, int count, Put put) {
    if (descriptor >> 46 != 1 << 16) fail("a wgmma descriptor with another swizzle, or with a base offset");
    const auto field = [&](int bit) { return static_cast<uint32_t>(descriptor >> bit & 0x3fff) << 4; };
    const uint32_t start = field(0), leading = field(16), stride = field(32);
    Locator<Space::SHARED> locate(warp);
    for (int index = 0; index < count; index += is_mn_major ? 8 : 1) {
        for (int k = 0; k < 16; k += is_mn_major ? 1 : 8) {
            const int mn = first + index;
            const uint32_t address =
                start + (is_mn_major ? mn / 64 * leading + mn % 64 * 2 + k / 8 * stride + k % 8 * 128
                                     : mn / 8 * stride + mn % 8 * 128 + k * 2);
            uint16_t values[8];
            std::memcpy(values, locate(address ^ (address & 0x380) >> 3, 16), 16);
            for (int i = 0; i < 8; ++i) put(index + i * is_mn_major, k + i * !is_mn_major, bf16_in(values[i], false));
        }
    }
}

// One warp's 16 rows of 8 columns of a wgmma: {d}, a's descriptor, b's, whether each is transposed, the first column.
[[gnu::flatten]] inline void warpgroup_multiply_accumulate(Warp& warp, const Instruction& instruction, Mask) {
    const auto operand = [&](int index) { return warp.read<uint64_t>(instruction.operands[index])[0]; };
    const auto d = [&](int i) { return warp.low[instruction.operands[i]].data(); };
    if (warp.wgmma == Warp::IDLE) fail("a wgmma with no wgmma.fence before it");
    if (warp.has_unfenced_copies) fail("a wgmma with no fence.proxy.async after the copies to shared memory");
    warp.wgmma = Warp::STARTED;
    const int first_row = warp.low[0][0] / LANES % 4 * 16;  // register 0 is %tid.x
    float a[16][16], b[16][8], c[16][8];
    read_by_descriptor(warp, operand(4), operand(6), first_row, 16, [&](int m, int k, float v) { a[m][k] = v; });
    read_by_descriptor(warp, operand(5), operand(7), operand(8), 8, [&](int n, int k, float v) { b[k][n] = v; });
    for_each_element<position_in_c>(c, [&](float& own, int lane, int i) { own = std::bit_cast<float>(d(i)[lane]); });
    add_product(c, a, b);
    for_each_element<position_in_c>(c, [&](float& own, int lane, int i) { d(i)[lane] = std::bit_cast<uint32_t>(own); });
}

// ldmatrix {r}, [row]. Each eight lanes give the rows of one 8x8 matrix, and each group of four lanes gets one row.
template <int MATRICES, bool TRANSPOSED>
void load_matrices(Warp& warp, const Instruction& instruction, Mask) {
    const Addresses<Space::SHARED> addresses(warp, instruction.operands[MATRICES], instruction.offset);
    Locator<Space::SHARED> locate(warp);
    uint16_t rows[8 * MATRICES][8];
    for (int lane = 0; lane < 8 * MATRICES; ++lane) std::memcpy(rows[lane], locate(addresses[lane], 16), 16);
    for (int index = 0; index < MATRICES; ++index) {
        const auto matrix = rows + 8 * index;
        const auto at = [&](int row, int column) -> uint32_t {
            return TRANSPOSED ? matrix[column][row] : matrix[row][column];
        };
        Lanes<uint32_t>& target = warp.low[instruction.operands[index]];
#pragma GCC unroll 32
        FOR_EACH_LANE(lane) target[lane] = at(lane >> 2, lane % 4 * 2) | at(lane >> 2, lane % 4 * 2 + 1) << 16;
    }
}

// shfl.sync.bfly d|in_range, a, lane mask, clamp and segment mask, member mask
inline void shuffle_butterfly(Warp& warp, const Instruction& instruction, Mask active) {
    const auto operand = [&](int index) { return warp.read<uint32_t>(instruction.operands[index]); };
    const auto values = operand(2), flips = operand(3), bounds = operand(4), members = operand(5);
    Lanes<uint32_t> results, in_range;
    FOR_EACH_LANE(lane) {
        if (members[lane] != active) fail("a shuffle whose member mask is not the lanes that run it");
        const uint32_t segment = bounds[lane] >> 8 & 31, last = (lane & segment) | (bounds[lane] & 31 & ~segment);
        const uint32_t other = lane ^ (flips[lane] & 31);
        in_range[lane] = other <= last ? ~0u : 0u;
        results[lane] = values[in_range[lane] ? other : lane];
    }
    warp.write(instruction.operands[0], active, [&](int lane) { return results[lane]; });
    warp.write(instruction.operands[1], active, [&](int lane) { return in_range[lane]; });
}

inline void define_collectives(Operations& table) {
    table["mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"] = multiply_accumulate;
    table["wgmma.8.columns"] = warpgroup_multiply_accumulate;
    table["fence.proxy.async.shared::cta"] = [](Warp& warp, const Instruction&, Mask) {
        warp.has_unfenced_copies = false;
    };
    table["wgmma.fence.sync.aligned"] = [](Warp& warp, const Instruction&, Mask) { warp.wgmma = Warp::FENCED; };
    table["wgmma.commit_group.sync.aligned"] = [](Warp& warp, const Instruction&, Mask) {
        warp.wgmma = Warp::COMMITTED;
    };
    table["wgmma.wait_group.sync.aligned"] = [](Warp& warp, const Instruction& instruction, Mask) {
        if (warp.wgmma == Warp::STARTED) fail("a wait for a wgmma that was never committed");
        if (warp.low[instruction.operands[0]][0] == 0) warp.wgmma = Warp::IDLE;
    };
    table["ldmatrix.sync.aligned.m8n8.x4.shared.u16"] = load_matrices<4, false>;
    table["ldmatrix.sync.aligned.m8n8.x4.trans.shared.u16"] = load_matrices<4, true>;
    table["shfl.sync.bfly.u32"] = shuffle_butterfly;
}
