// The runtime functions that an emulated kernel calls, and the description that it exports.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

namespace emulator {

#pragma GCC visibility push(default)

// Constant for as long as one thread of one block runs.
__attribute__((const)) unsigned thread_index();
__attribute__((const)) uint3 block_index();
__attribute__((const)) uint3 grid_size();
__attribute__((const)) void* shared_base();

void barrier(int line);
void raise_flag(long long* flag);
float shuffle_xor(float value, int lane_mask);
void cp_async(void* shared, const void* global, bool inside);
void cp_async_commit();
void cp_async_wait(int pending);
void ldmatrix(unsigned* fragment, const void* row, bool transpose);
void mma_sync(float* acc, const unsigned* a, const unsigned* b, int down, int across);
void wgmma(float* acc, int across, unsigned long long a, unsigned long long b, bool transpose_a, bool transpose_b);
void wgmma_commit();
void wgmma_wait();

#pragma GCC visibility pop

constexpr int MAX_FRAGMENTS = 8;

struct Kernel {
    void (*call)(void* const* arguments);
    int max_threads, parameter_count;
    const char* const* parameters;  // each one's type, as export.h spells it
};

}  // namespace emulator
