// Implements the instructions behind the kernels' PTX wrappers, and the entry point of a launch.
// In fragment layouts, lane l has g = l / 4 and c = 2 (l % 4).
#include <cstring>

#include "memory_checks.h"

namespace emulator {

unsigned thread_index() { return current; }
uint3 block_index() { return block; }
uint3 grid_size() { return grid; }
void* shared_base() { return shared; }

void barrier(int line) {
    threads[current].barrier_line = line;
    park(State::AT_BARRIER);
}

// Checked as a read, because this is the one write that a launch may repeat.
void raise_flag(long long* flag) {
    access_global(flag, sizeof *flag, false);
    *flag = 1;
}

struct Shuffle {
    float value, result;
    int lane_mask;
};

static void shuffle_warp(Thread* lanes) {
    for (int lane = 0; lane < WARP; ++lane) {
        auto* own = static_cast<Shuffle*>(lanes[lane].operands);
        own->result = static_cast<Shuffle*>(lanes[(lane ^ own->lane_mask) % WARP].operands)->value;
    }
}

float shuffle_xor(float value, int lane_mask) {
    Shuffle operands{value, 0, lane_mask};
    join_collective(shuffle_warp, &operands);
    return operands.result;
}

// A copy completes as late as the hardware allows: at the wait that covers it.
void cp_async(void* target, const void* source, bool inside) {
    PendingCopy copy{target, {}, threads[current].open_group};
    if (inside) {
        access_global(source, sizeof copy.bytes, false);
        memcpy(copy.bytes, source, sizeof copy.bytes);
    }
    write_shared(target, sizeof copy.bytes, COPY_IN_FLIGHT);
    note_banks(CALLER, target, sizeof copy.bytes);
    threads[current].copies.push_back(copy);
}

void cp_async_commit() { ++threads[current].open_group; }

void cp_async_wait(int pending) {
    std::vector<PendingCopy>& copies = threads[current].copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group < threads[current].open_group - pending; ++copy) {
        memcpy(copy->target, copy->bytes, sizeof copy->bytes);
        mark_shared_written(shared_offset(copy->target, sizeof copy->bytes), sizeof copy->bytes, current);
    }
    copies.erase(copies.begin(), copy);
}

struct MatrixLoad {
    unsigned* fragment;
    const uint16_t* row;
};

template <bool TRANSPOSE>
static void ldmatrix_warp(Thread* lanes) {
    for (int matrix = 0; matrix < 4; ++matrix) {
        const uint16_t* rows[8];
        int offsets[8];
        for (int row = 0; row < 8; ++row) {
            rows[row] = static_cast<MatrixLoad*>(lanes[8 * matrix + row].operands)->row;
            read_shared(rows[row], 16, SEVERAL_THREADS);
            offsets[row] = reinterpret_cast<const unsigned char*>(rows[row]) - shared;
        }
        if (counting) banks.count(offsets, 8);
        for (int lane = 0; lane < WARP; ++lane) {
            const int g = lane / 4, c = 2 * (lane % 4);
            const unsigned low = TRANSPOSE ? rows[c][g] : rows[g][c];
            const unsigned high = TRANSPOSE ? rows[c + 1][g] : rows[g][c + 1];
            static_cast<MatrixLoad*>(lanes[lane].operands)->fragment[matrix] = low | high << 16;
        }
    }
}

void ldmatrix(unsigned* fragment, const void* row, bool transpose) {
    MatrixLoad operands{fragment, static_cast<const uint16_t*>(row)};
    join_collective(transpose ? ldmatrix_warp<true> : ldmatrix_warp<false>, &operands);
}

struct Multiplication {
    float* acc;
    const unsigned *a, *b;
    int down, across;
};

// A lane's four accumulators: rows g, g, g + 8, g + 8 and columns c, c + 1, c, c + 1.
typedef float Quad __attribute__((vector_size(16), aligned(4)));

static float half_of(unsigned pair, int half) { return __builtin_bit_cast(float, pair >> 16 * half << 16); }

// Register i of A holds row g + 8 (i % 2), at k = c + 8 (i / 2) and the next.
// Register i of B holds column g, at k = c + 8 i and the next.
static void mma_sync_warp(Thread* lanes) {
    const auto of = [&](int lane) { return static_cast<Multiplication*>(lanes[lane].operands); };
    const int down = of(0)->down, across = of(0)->across;
    static Quad left[MAX_FRAGMENTS][8][16], right[MAX_FRAGMENTS][4][16];
    for (int k = 0; k < 16; ++k) {
        const int holder = k % 8 / 2, far = k / 8, half = k % 2;
        for (int m = 0; m < down; ++m) {
            for (int g = 0; g < 8; ++g) {
                const unsigned* a = of(4 * g + holder)->a + 4 * m + 2 * far;
                const float upper = half_of(a[0], half), lower = half_of(a[1], half);
                left[m][g][k] = Quad{upper, upper, lower, lower};
            }
        }
        for (int n = 0; n < across; ++n) {
            for (int c = 0; c < 8; c += 2) {
                const float even = half_of(of(4 * c + holder)->b[2 * n + far], half);
                const float odd = half_of(of(4 * (c + 1) + holder)->b[2 * n + far], half);
                right[n][c / 2][k] = Quad{even, odd, even, odd};
            }
        }
    }
    for (int lane = 0; lane < WARP; ++lane) {
        Quad* acc = reinterpret_cast<Quad*>(of(lane)->acc);
        for (int m = 0; m < down; ++m) {
            for (int n = 0; n < across; ++n) {
                Quad sum = {};
                for (int k = 0; k < 16; ++k) sum += left[m][lane / 4][k] * right[n][lane % 4][k];
                acc[m * across + n] += sum;
            }
        }
    }
}

void mma_sync(float* acc, const unsigned* a, const unsigned* b, int down, int across) {
    Multiplication operands{acc, a, b, down, across};
    join_collective(mma_sync_warp, &operands);
}

// Reads rows `first` on of an operand, counted in M or N, by its descriptor. The swizzle is of the address's own bits.
static void read_operand(float (*target)[16], int first, int count, uint64_t descriptor, bool is_transposed) {
    const auto bytes_at = [&](int bit) { return (descriptor >> bit & 0x3fff) * 16; };
    if (descriptor >> 62 != 1) fail("a wgmma descriptor without the 128-byte swizzle");
    for (int chunk = 0; chunk < 2 * count; ++chunk) {
        const int index = is_transposed ? chunk / 16 * 8 : chunk / 2, k = is_transposed ? chunk % 16 : chunk % 2 * 8;
        const int row = is_transposed ? k : first + index, column = is_transposed ? first + index : k;
        const uint64_t plain =
            bytes_at(0) + column / 64 * bytes_at(16) + row / 8 * bytes_at(32) + row % 8 * 128 + column % 64 * 2;
        const uint16_t* values = reinterpret_cast<const uint16_t*>(shared + (plain ^ (plain >> 7 & 7) << 4));
        read_shared(values, 16, SEVERAL_THREADS);
        for (int i = 0; i < 8; ++i) {
            (is_transposed ? target[index + i][k] : target[index][k + i]) = half_of(values[i], 0);
        }
    }
}

// Each warp of a warpgroup computes its own 16 rows, in the same order as mma_sync_warp.
static void wgmma_warp(Thread* lanes) {
    static float left[16][16], right[128][16];
    const PendingWgmma& shape = *static_cast<PendingWgmma*>(lanes[0].operands);
    read_operand(left, current / WARP % 4 * 16, 16, shape.a, shape.transpose_a);
    read_operand(right, 0, 8 * shape.across, shape.b, shape.transpose_b);
    for (int lane = 0; lane < WARP; ++lane) {
        Quad* acc = reinterpret_cast<Quad*>(static_cast<PendingWgmma*>(lanes[lane].operands)->acc);
        const float *upper = left[lane / 4], *lower = left[lane / 4 + 8];
        for (int n = 0; n < shape.across; ++n) {
            const float *even = right[8 * n + 2 * (lane % 4)], *odd = right[8 * n + 2 * (lane % 4) + 1];
            Quad sum = {};
            for (int k = 0; k < 16; ++k) {
                sum += Quad{upper[k], upper[k], lower[k], lower[k]} * Quad{even[k], odd[k], even[k], odd[k]};
            }
            acc[n] += sum;
        }
    }
}

// A wgmma reads its operands as late as the hardware allows: at the wait that covers it.
void wgmma(float* acc, int across, unsigned long long a, unsigned long long b, bool transpose_a, bool transpose_b) {
    threads[current].wgmmas.push_back({acc, across, a, b, transpose_a, transpose_b, false});
}

void wgmma_commit() {
    for (PendingWgmma& pending : threads[current].wgmmas) pending.is_committed = true;
}

void wgmma_wait() {
    for (PendingWgmma& pending : threads[current].wgmmas) {
        if (!pending.is_committed) fail("waits for a wgmma that was never committed");
        join_collective(wgmma_warp, &pending);
    }
    threads[current].wgmmas.clear();
}

struct Launch {
    const Kernel* kernel;
    void* const* arguments;
    const Array* arrays;
    int array_count;
    uint3 grid;
    int threads, shared_bytes, reverse, counting;
};

struct Counts {
    int64_t bytes_moved, bank_conflicts;
};

static int64_t bits_set(const std::vector<std::vector<uint16_t>>& maps) {
    int64_t count = 0;
    for (const std::vector<uint16_t>& map : maps) {
        for (const uint16_t line : map) count += __builtin_popcount(line);
    }
    return count;
}

__attribute__((noinline)) static void run_grid(const Launch& launch) {
    for (int index = 0; index < launch.threads; ++index) start_fiber(index);
    const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
    for (uint64_t step = 0; step < blocks; ++step) {
        const uint64_t index = launch.reverse ? blocks - 1 - step : step;
        block = {unsigned(index % grid.x), unsigned(index / grid.x % grid.y), unsigned(index / grid.x / grid.y)};
        run_block(launch.threads, launch.reverse);
    }
}

// Runs one launch, and returns an error message or null. Not reentrant.
extern "C" __attribute__((visibility("default"))) const char* run_launch(const Launch* launch, Counts* counts) {
    kernel = launch->kernel;
    kernel_arguments = launch->arguments;
    grid = launch->grid;
    shared_bytes = launch->shared_bytes;
    arrays.assign(launch->arrays, launch->arrays + launch->array_count);
    written.assign(arrays.size(), {});
    read.assign(arrays.size(), {});
    counting = launch->counting;
    banks = {};
    if (__builtin_setjmp(abort_context)) return failure;
    run_grid(*launch);
    if (counting) *counts = {bits_set(read) + bits_set(written), banks.conflicts};
    written.clear();
    read.clear();
    return nullptr;
}

}  // namespace emulator
