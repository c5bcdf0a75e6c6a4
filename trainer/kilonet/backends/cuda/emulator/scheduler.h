// Runs a grid one block at a time, with one fiber for each CUDA thread.
//
// A fiber runs until it ends or parks: at a barrier, or at a warp collective (shuffle, ldmatrix or mma), which the
// scheduler then computes once for all 32 lanes. Each warp runs as far as it can before the next starts.
#pragma once
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "banks.h"
#include "runtime.h"

namespace emulator {

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;
// Not a power of two, or the tops of all stacks would share their cache sets.
constexpr size_t STACK_BYTES = 64 * 1024 + 448;

struct Thread;
using Collective = void (*)(Thread* lanes);
using Context = void* [5];

enum class State { READY, AT_BARRIER, AT_COLLECTIVE, DONE };

struct PendingCopy {
    void* target;
    unsigned char bytes[16];
    int group;
};

struct PendingWgmma {
    float* acc;
    int across;
    uint64_t a, b;
    bool transpose_a, transpose_b, is_committed;
};

struct Thread {
    Context context;
    State state;
    int barrier_line;
    Collective collective;
    void* operands;  // of the collective, on this thread's stack
    std::vector<PendingCopy> copies;
    int open_group;
    std::vector<PendingWgmma> wgmmas;
};

inline char* const stacks = static_cast<char*>(mmap(nullptr, MAX_THREADS* STACK_BYTES, PROT_READ | PROT_WRITE,
                                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
inline Thread threads[MAX_THREADS];
inline int current;
inline uint3 block, grid;
inline Context scheduler_context, abort_context;
inline char failure[400];
// Counts barriers and block starts. Accesses by two threads are ordered only if their epochs differ.
inline int64_t epoch, block_start_epoch;

// GCC's builtins save three registers and make no system call, where swapcontext makes one at every switch.
[[noreturn]] __attribute__((noinline)) inline void jump_to(Context context) { __builtin_longjmp(context, 1); }

__attribute__((noinline)) inline void switch_context(Context from, Context to) {
    if (!__builtin_setjmp(from)) jump_to(to);
}

// Ends the launch. The fibers are abandoned, and own nothing.
[[noreturn]] __attribute__((format(printf, 1, 2))) inline void fail(const char* format, ...) {
    const int used =
        snprintf(failure, sizeof failure, "block (%u, %u, %u), thread %d: ", block.x, block.y, block.z, current);
    va_list values;
    va_start(values, format);
    vsnprintf(failure + used, sizeof failure - used, format, values);
    va_end(values);
    jump_to(abort_context);
}

inline void park(State state) {
    threads[current].state = state;
    switch_context(threads[current].context, scheduler_context);
}

inline void join_collective(Collective collective, void* operands) {
    threads[current].collective = collective;
    threads[current].operands = operands;
    park(State::AT_COLLECTIVE);
}

inline const Kernel* kernel;
inline void* const* kernel_arguments;

inline void fiber_main() {
    for (;;) {
        park(State::DONE);
        kernel->call(kernel_arguments);
        if (!threads[current].copies.empty()) fail("ended with cp.async copies in flight");
        if (!threads[current].wgmmas.empty()) fail("ended with wgmma in flight");
    }
}

__attribute__((noinline)) inline void start_fiber(int index) {
    ucontext_t entry;
    getcontext(&entry);
    entry.uc_stack = {stacks + index * STACK_BYTES, 0, STACK_BYTES};
    entry.uc_link = nullptr;
    makecontext(&entry, fiber_main, 0);
    current = index;
    threads[index].copies.clear(), threads[index].wgmmas.clear();
    if (!__builtin_setjmp(scheduler_context)) setcontext(&entry);
}

// Returns when every lane has ended or waits at a barrier.
inline void run_warp(int first, bool reverse) {
    Thread* lanes = threads + first;
    for (;;) {
        int joined = 0;
        for (int step = 0; step < WARP; ++step) {
            current = first + (reverse ? WARP - 1 - step : step);
            if (threads[current].state == State::READY) switch_context(scheduler_context, threads[current].context);
            joined += threads[current].state == State::AT_COLLECTIVE;
        }
        if (counting) banks.warp_converges();
        if (joined == 0) return;
        for (int lane = 0; lane < WARP; ++lane) {
            current = first + lane;
            if (lanes[lane].state != State::AT_COLLECTIVE || lanes[lane].collective != lanes[0].collective) {
                fail("the lanes of a warp diverge at a warp-wide instruction");
            }
            lanes[lane].state = State::READY;
        }
        current = first;
        lanes[0].collective(lanes);
    }
}

inline void run_block(int thread_count, bool reverse) {
    block_start_epoch = ++epoch;
    do {
        for (int index = 0; index < thread_count; ++index) threads[index].state = State::READY;
        for (int first = 0; first < thread_count; first += WARP) {
            run_warp(reverse ? thread_count - WARP - first : first, reverse);
        }
        for (current = 0; current < thread_count; ++current) {
            const Thread& thread = threads[current];
            if (thread.state != threads[0].state ||
                (thread.state == State::AT_BARRIER && thread.barrier_line != threads[0].barrier_line)) {
                fail("the threads of a block do not all reach the same __syncthreads");
            }
        }
        ++epoch;
    } while (threads[0].state != State::DONE);
}

}  // namespace emulator
