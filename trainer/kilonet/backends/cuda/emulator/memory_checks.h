// Checks every access that a kernel makes.
//
// Global: it must be aligned and lie inside one of the launch's arrays. A launch may write a byte once and may not
// read it afterwards, which is stricter than CUDA and rules out races between blocks.
// Shared: it must be aligned, inside the launch's size, written before it is read, and ordered by a barrier against
// every other thread's conflicting access. That holds whichever thread happens to run first. Words are 4 bytes.
#pragma once
#include "scheduler.h"

namespace emulator {

constexpr size_t MAX_SHARED_BYTES = 163 * 1024;  // what sm_80 allows a block
constexpr short SEVERAL_THREADS = -1, COPY_IN_FLIGHT = -2;

struct Array {
    uintptr_t start, bytes;
};

struct SharedWord {
    int64_t write_epoch, read_epoch;
    short writer, reader;
};

alignas(128) inline unsigned char shared[MAX_SHARED_BYTES];
inline SharedWord shared_words[MAX_SHARED_BYTES / 4];
inline size_t shared_bytes;
inline std::vector<Array> arrays;
inline std::vector<std::vector<uint16_t>> written, read;  // for each array, a bit for each byte

inline size_t shared_offset(const void* address, size_t bytes) {
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared);
    if (offset >= shared_bytes || offset + bytes > shared_bytes) {
        fail("out of bounds: byte %zd of %zu bytes of shared memory", static_cast<ssize_t>(offset), shared_bytes);
    }
    if (offset % bytes) fail("misaligned access of %zu bytes at shared byte %zu", bytes, offset);
    return offset;
}

inline void read_shared(const void* address, size_t bytes, short reader) {
    const size_t offset = shared_offset(address, bytes);
    for (size_t index = offset / 4; 4 * index < offset + bytes; ++index) {
        SharedWord& word = shared_words[index];
        if (word.write_epoch < block_start_epoch) fail("reads shared byte %zu, which was never written", 4 * index);
        if (word.writer == COPY_IN_FLIGHT) {
            fail("race: reads shared byte %zu while a cp.async to it is in flight", 4 * index);
        }
        if (word.write_epoch == epoch && word.writer != reader) {
            fail("race: reads shared byte %zu with no barrier since thread %d wrote it", 4 * index, word.writer);
        }
        word.reader = word.read_epoch == epoch && word.reader != reader ? SEVERAL_THREADS : reader;
        word.read_epoch = epoch;
    }
}

inline void mark_shared_written(size_t offset, size_t bytes, short writer) {
    for (size_t index = offset / 4; 4 * index < offset + bytes; ++index) {
        shared_words[index].write_epoch = epoch;
        shared_words[index].writer = writer;
    }
}

inline void write_shared(const void* address, size_t bytes, short writer) {
    const size_t offset = shared_offset(address, bytes);
    for (size_t index = offset / 4; 4 * index < offset + bytes; ++index) {
        const SharedWord& word = shared_words[index];
        if (word.write_epoch >= block_start_epoch && word.writer == COPY_IN_FLIGHT) {
            fail("race: writes shared byte %zu while a cp.async to it is in flight", 4 * index);
        }
        if ((word.read_epoch == epoch && word.reader != current) ||
            (word.write_epoch == epoch && word.writer != current)) {
            fail("race: writes shared byte %zu with no barrier since another thread used it", 4 * index);
        }
    }
    mark_shared_written(offset, bytes, writer);
}

inline void access_global(const void* pointer, size_t bytes, bool is_write) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
    for (size_t index = 0; index < arrays.size(); ++index) {
        const uintptr_t offset = address - arrays[index].start;
        if (offset >= arrays[index].bytes || offset + bytes > arrays[index].bytes) continue;
        if (address % bytes) fail("misaligned access of %zu bytes at byte %zu of array %zu", bytes, offset, index);
        const size_t line = address / 16 - arrays[index].start / 16;
        const uint16_t mask = ((1u << bytes) - 1) << address % 16;
        if (!written[index].empty() && written[index][line] & mask) {
            fail("race: byte %zu of array %zu was already written in this launch", offset, index);
        }
        if (is_write || counting) {
            std::vector<uint16_t>& bits = (is_write ? written : read)[index];
            if (bits.empty()) bits.resize(arrays[index].bytes / 16 + 2);
            bits[line] |= mask;
        }
        return;
    }
    fail("out of bounds: %s of %zu bytes outside the launch's arrays", is_write ? "a write" : "a read", bytes);
}

inline bool is_on_own_stack(const void* address) {
    const uintptr_t stack = reinterpret_cast<uintptr_t>(stacks + current * STACK_BYTES);
    return reinterpret_cast<uintptr_t>(address) - stack < STACK_BYTES;
}

inline void note_banks(const void* code, const void* address, size_t bytes) {
    if (counting) banks.note(code, current % WARP, shared_offset(address, bytes), bytes);
}

// `code` is where the kernel makes the access.
[[gnu::noinline]] inline void access_memory(const void* address, size_t bytes, bool is_write, const void* code) {
    if (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared) >= MAX_SHARED_BYTES) {
        return access_global(address, bytes, is_write);
    }
    (is_write ? write_shared : read_shared)(address, bytes, current);
    note_banks(code, address, bytes);
}

// Most accesses are to the stack, so that case must cost no more than its test.
inline void access(const void* address, size_t bytes, bool is_write, const void* code) {
    if (!is_on_own_stack(address)) access_memory(address, bytes, is_write, code);
}

inline void access_range(const char* address, size_t bytes, bool is_write, const void* code) {
    if (is_on_own_stack(address)) return;
    for (size_t byte = 0; byte < bytes; ++byte) access(address + byte, 1, is_write, code);
}

}  // namespace emulator

// Kernels are compiled with -fsanitize=thread for its calls before each access, and linked to these, not to libtsan.
#define CALLER __builtin_return_address(0)
#define ACCESS_HOOKS(bytes)                                                                      \
    void __tsan_read##bytes(void* address) { emulator::access(address, bytes, false, CALLER); }  \
    void __tsan_write##bytes(void* address) { emulator::access(address, bytes, true, CALLER); }

#pragma GCC visibility push(default)
extern "C" {
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)
void __tsan_read_range(char* address, size_t bytes) { emulator::access_range(address, bytes, false, CALLER); }
void __tsan_write_range(char* address, size_t bytes) { emulator::access_range(address, bytes, true, CALLER); }
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_init() {}
}
#pragma GCC visibility pop
