// The state that PTX instructions act on. An instruction runs for all 32 lanes of a warp at once.
#pragma once
#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

constexpr int LANES = 32;
using Mask = uint32_t;  // a bit for each lane
constexpr Mask ALL_LANES = ~Mask{0};

template <typename T>
using Lanes = std::array<T, LANES>;

#define FOR_EACH_LANE(lane) for (int lane = 0; lane < LANES; ++lane)
#define FOR_EACH_LANE_IN(lane, mask) \
    for (Mask rest = (mask), lane; rest && (lane = std::countr_zero(rest), true); rest &= rest - 1)

[[noreturn, gnu::cold]] inline void fail(const char* problem) { throw std::runtime_error(problem); }

struct Warp;
struct Instruction;
using Operation = void (*)(Warp&, const Instruction&, Mask active);
using Operations = std::map<std::string, Operation>;

// As in ptx.py. A COLLECTIVE needs the whole warp, and a BARRIER the whole block.
enum Flow : int32_t { NEXT, BRANCH, EXIT, COLLECTIVE, BARRIER };
enum Rounding : int32_t { NEAREST, TOWARD_ZERO, DOWN, UP };

// As INSTRUCTION in ptx.py.
struct Instruction {
    Operation operation;
    int64_t offset;  // added to an address, or where a branch leads
    Flow flow;
    int32_t guard, guard_is_negated;  // the predicate's register, or -1
    int32_t flushes;                  // .ftz
    Rounding rounding;
    int32_t operands[15];  // registers, in PTX's order; immediates have registers too
};

struct Allocation {
    uint64_t start, end;
};

// As Launch in kernels.py.
struct Launch {
    const Instruction* code;
    const uint64_t* constants;  // the first values of the registers after the special ones
    const Allocation* allocations;
    uint8_t* parameters;
    int32_t register_count, constant_count, allocation_count, parameter_bytes;
    uint32_t grid[3], threads, shared_bytes;
};

// A cp.async that has started and not landed.
struct PendingCopy {
    uint8_t* target;
    const uint8_t* source;
    uint32_t bytes, source_bytes, group;
};

// Lanes that are at the same instruction.
struct Path {
    int next;
    Mask lanes;
};

// A register's bits in each lane, taken as a T.
template <typename T>
struct Register {
    const uint32_t *low, *high;

    T operator[](int lane) const {
        if constexpr (sizeof(T) == 8) {
            return std::bit_cast<T>(uint64_t{high[lane]} << 32 | low[lane]);
        } else if constexpr (std::is_floating_point_v<T>) {
            return std::bit_cast<T>(low[lane]);
        } else {
            return static_cast<T>(low[lane]);
        }
    }
};

struct Warp {
    const Launch* launch;
    uint8_t* shared;
    // A register's two halves are kept apart, as few have a high one.
    std::vector<Lanes<uint32_t>> low, high;
    std::vector<Path> paths;  // empty once all lanes have exited
    Lanes<std::vector<PendingCopy>> copies;
    Lanes<uint32_t> committed_groups;
    // A wgmma is computed at once, so these check that what would order it on a GPU is there.
    enum { IDLE, FENCED, STARTED, COMMITTED } wgmma;
    bool has_unfenced_copies;

    template <typename T>
    Register<T> read(int index) const {
        return {low[index].data(), high[index].data()};
    }

    // Gives each active lane value_of(lane). Narrow integers are extended to 32 bits.
    template <typename ValueOf>
    [[gnu::always_inline]] void write(int index, Mask active, ValueOf value_of) {
        uint32_t *own_low = low[index].data(), *own_high = high[index].data();
        const auto put = [&](int lane) {
            const auto value = value_of(lane);
            if constexpr (sizeof(value) == 8) {
                const uint64_t bits = std::bit_cast<uint64_t>(value);
                own_low[lane] = bits, own_high[lane] = bits >> 32;
            } else if constexpr (std::is_floating_point_v<decltype(value)>) {
                own_low[lane] = std::bit_cast<uint32_t>(value);
            } else {
                own_low[lane] = static_cast<uint32_t>(value);
            }
        };
        if (active == ALL_LANES) {
#pragma GCC ivdep  // a lane reads no other's registers, so the loop may be vectorised
            FOR_EACH_LANE(lane) put(lane);
        } else {
            FOR_EACH_LANE_IN(lane, active) put(lane);
        }
    }
};

// PTX's name for a type. The bit types, and predicates, go by their unsigned twins.
template <typename T>
std::string suffix() {
    return (std::is_floating_point_v<T> ? ".f" : std::is_signed_v<T> ? ".s" : ".u") + std::to_string(8 * sizeof(T));
}
