// Loads, stores and asynchronous copies. Every access must be aligned, and lie within memory that exists.
#pragma once
#include <algorithm>
#include <cstring>

#include "warp.h"

enum class Space { GLOBAL, SHARED, PARAM };

// As in ptx.py. Not zero, so that a null pointer is no address in shared memory.
constexpr uint32_t SHARED_BASE = 1024;

// Only global addresses are sure to have a high half.
template <Space SPACE>
struct Addresses {
    using Word = std::conditional_t<SPACE == Space::GLOBAL, uint64_t, uint32_t>;
    Register<Word> base;
    Word offset;

    Addresses(const Warp& warp, int index, int64_t offset) : base(warp.read<Word>(index)), offset(offset) {}
    Word operator[](int lane) const { return base[lane] + offset; }
};

inline Allocation allocation_around(const Launch& launch, uint64_t address, uint32_t bytes) {
    const Allocation *first = launch.allocations, *last = first + launch.allocation_count;
    const Allocation* found = std::partition_point(first, last, [&](Allocation own) { return own.end <= address; });
    if (found == last || address < found->start || address + bytes > found->end) {
        fail("an illegal address in global memory");
    }
    return *found;
}

// Checks one instruction's accesses to a state space, and finds them in the host's memory.
template <Space SPACE>
class Locator {
public:
    explicit Locator(const Warp& warp) : launch_(*warp.launch) {
        if constexpr (SPACE == Space::SHARED) {
            bounds_ = {SHARED_BASE, SHARED_BASE + launch_.shared_bytes};
            origin_ = reinterpret_cast<uintptr_t>(warp.shared) - SHARED_BASE;
        } else if constexpr (SPACE == Space::PARAM) {
            bounds_ = {0, static_cast<uint64_t>(launch_.parameter_bytes)};
            origin_ = reinterpret_cast<uintptr_t>(launch_.parameters);
        }
    }

    [[gnu::always_inline]] uint8_t* operator()(uint64_t address, uint32_t bytes) {
        if (address & (bytes - 1)) fail("a misaligned address");
        if (address < bounds_.start || address + bytes > bounds_.end) [[unlikely]] {
            if (SPACE == Space::SHARED) fail("an illegal address in shared memory");
            if (SPACE == Space::PARAM) fail("a read past the parameters");
            bounds_ = allocation_around(launch_, address, bytes);
        }
        return reinterpret_cast<uint8_t*>(origin_ + address);
    }

private:
    const Launch& launch_;
    Allocation bounds_ = {};  // in global memory, the last one that a lane was in
    uintptr_t origin_ = 0;
};

// ld {values}, [address]
template <Space SPACE, typename T, int COUNT>
void load(Warp& warp, const Instruction& instruction, Mask active) {
    const Addresses<SPACE> addresses(warp, instruction.operands[COUNT], instruction.offset);
    Locator<SPACE> locate(warp);
    T values[LANES][COUNT];
    FOR_EACH_LANE_IN(lane, active) {
        std::memcpy(values[lane], locate(addresses[lane], sizeof(T[COUNT])), sizeof(T[COUNT]));
    }
    for (int i = 0; i < COUNT; ++i) {
        warp.write(instruction.operands[i], active, [&](int lane) { return values[lane][i]; });
    }
}

// st [address], {values}
template <Space SPACE, typename T, int COUNT>
void store(Warp& warp, const Instruction& instruction, Mask active) {
    const Addresses<SPACE> addresses(warp, instruction.operands[0], instruction.offset);
    Locator<SPACE> locate(warp);
    Register<T> values[COUNT];
    for (int i = 0; i < COUNT; ++i) values[i] = warp.read<T>(instruction.operands[i + 1]);
    FOR_EACH_LANE_IN(lane, active) {
        T* target = reinterpret_cast<T*>(locate(addresses[lane], sizeof(T[COUNT])));
        for (int i = 0; i < COUNT; ++i) target[i] = values[i][lane];
    }
}

// cp.async [shared], [global], bytes, source bytes. It lands as late as PTX allows: at the wait that covers its group.
inline void start_copy(Warp& warp, const Instruction& instruction, Mask active) {
    const Addresses<Space::SHARED> targets(warp, instruction.operands[0], instruction.offset);
    const Addresses<Space::GLOBAL> sources(warp, instruction.operands[1], 0);
    Locator<Space::SHARED> locate_target(warp);
    Locator<Space::GLOBAL> locate_source(warp);
    const auto &sizes = warp.low[instruction.operands[2]], &source_sizes = warp.low[instruction.operands[3]];
    FOR_EACH_LANE_IN(lane, active) {
        if (source_sizes[lane] > sizes[lane]) fail("a copy whose source is larger than its target");
        uint8_t* target = locate_target(targets[lane], sizes[lane]);
        const uint8_t* source = source_sizes[lane] ? locate_source(sources[lane], sizes[lane]) : target;
        warp.copies[lane].push_back({target, source, sizes[lane], source_sizes[lane], warp.committed_groups[lane]});
    }
}

inline void commit_group(Warp& warp, const Instruction&, Mask active) {
    FOR_EACH_LANE_IN(lane, active) ++warp.committed_groups[lane];
}

// Only the latest groups, as many as the operand says, may still be pending afterwards.
inline void wait_group(Warp& warp, const Instruction& instruction, Mask active) {
    warp.has_unfenced_copies = true;
    FOR_EACH_LANE_IN(lane, active) {
        const uint32_t pending = warp.low[instruction.operands[0]][lane];
        std::erase_if(warp.copies[lane], [&](const PendingCopy& copy) {
            if (copy.group + pending >= warp.committed_groups[lane]) return false;
            std::memcpy(copy.target, copy.source, copy.source_bytes);
            std::memset(copy.target + copy.source_bytes, 0, copy.bytes - copy.source_bytes);
            return true;
        });
    }
}

template <Space SPACE, typename T, int COUNT>
void define_access(Operations& table, const std::string& space) {
    const std::string rest = space + (COUNT > 1 ? ".v" + std::to_string(COUNT) : "") + suffix<T>();
    table["ld" + rest] = load<SPACE, T, COUNT>;
    if constexpr (SPACE != Space::PARAM) table["st" + rest] = store<SPACE, T, COUNT>;
}

template <Space SPACE>
void define_space(Operations& table, const std::string& space) {
    [&]<typename... T>(T...) {
        (define_access<SPACE, T, 1>(table, space), ...);
    }(int8_t{}, uint8_t{}, int16_t{}, uint16_t{}, int32_t{}, uint32_t{}, uint64_t{});
    define_access<SPACE, uint32_t, 2>(table, space);
    define_access<SPACE, uint32_t, 4>(table, space);
    define_access<SPACE, uint64_t, 2>(table, space);
}

inline void define_memory(Operations& table) {
    define_space<Space::GLOBAL>(table, ".global");
    define_space<Space::SHARED>(table, ".shared");
    define_space<Space::PARAM>(table, ".param");
    table["cp.async.cg.shared.global"] = start_copy;
    table["cp.async.commit_group"] = commit_group;
    table["cp.async.wait_group"] = wait_group;
}
