// Runs a grid of a kernel that ptx.py has decoded: one block at a time, and each warp from one barrier to the next.
#include "arithmetic.h"
#include "collectives.h"
#include "memory.h"

namespace {

// As SPECIAL_REGISTERS in ptx.py.
enum SpecialRegister { THREAD_X, BLOCK_X, BLOCK_Y, BLOCK_Z, GRID_X, GRID_Y, GRID_Z, THREADS, SPECIAL_REGISTER_COUNT };

constexpr int HOST_ROUNDING[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
constexpr int EXITED = -1;
// NaN in both float formats, so that reading what nobody wrote shows in the result.
constexpr uint8_t POISON = 0xff;

thread_local const Instruction* current_instruction;

Mask guarded(const Warp& warp, const Instruction& instruction, Mask lanes) {
    if (instruction.guard < 0) return lanes;
    Mask holds = 0;
    FOR_EACH_LANE(lane) holds |= warp.low[instruction.guard][lane] & 1u << lane;
    return lanes & (instruction.guard_is_negated ? ~holds : holds);
}

void execute(Warp& warp, const Instruction& instruction, Mask active) {
    current_instruction = &instruction;
    if (instruction.rounding != NEAREST) std::fesetround(HOST_ROUNDING[instruction.rounding]);
    instruction.operation(warp, instruction, active);
    if (instruction.rounding != NEAREST) std::fesetround(FE_TONEAREST);
}

// Keeps the paths in the order of the code, and joins those that meet.
void add_path(Warp& warp, Path path) {
    if (!path.lanes) return;
    const auto place = std::ranges::lower_bound(warp.paths, path.next, {}, &Path::next);
    if (place != warp.paths.end() && place->next == path.next) {
        place->lanes |= path.lanes;
    } else {
        warp.paths.insert(place, path);
    }
}

// Runs a path until it branches, exits, must wait for other lanes, or comes to where other lanes are.
void follow(Warp& warp, Path path) {
    const auto ahead = std::ranges::upper_bound(warp.paths, path.next, {}, &Path::next);
    for (const int meeting = ahead == warp.paths.end() ? -1 : ahead->next; path.next != meeting; ++path.next) {
        const Instruction& instruction = warp.launch->code[path.next];
        if (instruction.flow == BARRIER || (instruction.flow == COLLECTIVE && path.lanes != ALL_LANES)) break;
        const Mask active = guarded(warp, instruction, path.lanes);
        if (instruction.flow == BRANCH || instruction.flow == EXIT) {
            if (instruction.flow == BRANCH) add_path(warp, {static_cast<int>(instruction.offset), active});
            return add_path(warp, {path.next + 1, path.lanes & ~active});
        }
        if (active) execute(warp, instruction, active);
    }
    add_path(warp, path);
}

// Returns the barrier that the warp has come to, or EXITED. The earliest path goes first, so that lanes meet again.
int run_to_barrier(Warp& warp) {
    const auto flow_of = [&](Path path) { return warp.launch->code[path.next].flow; };
    const auto can_go_on = [&](Path path) {
        return flow_of(path) != BARRIER && (flow_of(path) != COLLECTIVE || path.lanes == ALL_LANES);
    };
    for (auto found = warp.paths.end(); (found = std::ranges::find_if(warp.paths, can_go_on)) != warp.paths.end();) {
        const Path path = *found;
        warp.paths.erase(found);
        follow(warp, path);
    }
    if (warp.paths.empty() && warp.wgmma != Warp::IDLE) fail("a wgmma that is never waited for");
    if (warp.paths.empty()) return EXITED;
    current_instruction = &warp.launch->code[warp.paths[0].next];
    if (warp.paths.size() > 1 || flow_of(warp.paths[0]) != BARRIER) fail("a warp that diverges");
    return warp.paths[0].next++;
}

void run_block(std::vector<Warp>& warps, int count) {
    for (int barrier = 0; barrier != EXITED;) {
        barrier = EXITED;
        for (int index = 0; index < count; ++index) {
            const int reached = run_to_barrier(warps[index]);
            if (reached == EXITED) continue;
            if (barrier != EXITED && reached != barrier) fail("warps that wait at different barriers");
            barrier = reached;
        }
    }
}

void prepare(Warp& warp, int index, const Launch& launch, uint8_t* shared) {
    warp.launch = &launch, warp.shared = shared;
    warp.low.resize(std::max<size_t>(warp.low.size(), launch.register_count));
    warp.high.resize(warp.low.size());
    FOR_EACH_LANE(lane) warp.low[THREAD_X][lane] = index * LANES + lane;
    for (int axis = 0; axis < 3; ++axis) warp.low[GRID_X + axis].fill(launch.grid[axis]);
    warp.low[THREADS].fill(launch.threads);
    for (int i = 0; i < launch.constant_count; ++i) {
        warp.low[SPECIAL_REGISTER_COUNT + i].fill(launch.constants[i]);
        warp.high[SPECIAL_REGISTER_COUNT + i].fill(launch.constants[i] >> 32);
    }
}

void start(Warp& warp, const std::array<uint32_t, 3>& block) {
    for (int axis = 0; axis < 3; ++axis) warp.low[BLOCK_X + axis].fill(block[axis]);
    warp.paths = {{0, ALL_LANES}};
    warp.committed_groups.fill(0);
    warp.wgmma = Warp::IDLE, warp.has_unfenced_copies = false;
    for (auto& own : warp.copies) own.clear();
}

void run_grid(const Launch& launch) {
    thread_local std::vector<Warp> warps(1024 / LANES);  // kept, as the registers take megabytes
    std::vector<uint8_t> shared(launch.shared_bytes);
    const int count = launch.threads / LANES;
    for (int index = 0; index < count; ++index) prepare(warps[index], index, launch, shared.data());
    for (uint32_t z = 0; z < launch.grid[2]; ++z) {
        for (uint32_t y = 0; y < launch.grid[1]; ++y) {
            for (uint32_t x = 0; x < launch.grid[0]; ++x) {
                std::ranges::fill(shared, POISON);
                for (int index = 0; index < count; ++index) start(warps[index], {x, y, z});
                run_block(warps, count);
            }
        }
    }
}

}  // namespace

// Null for a name that is not known.
extern "C" Operation find_operation(const char* name) {
    static const Operations table = [] {
        Operations all;
        define_arithmetic(all), define_memory(all), define_collectives(all);
        return all;
    }();
    return table.contains(name) ? table.at(name) : nullptr;
}

// Returns null, or what went wrong and at which instruction.
extern "C" const char* run_kernel(const Launch* launch, int* failed_instruction) {
    thread_local std::string problem;
    try {
        run_grid(*launch);
        return nullptr;
    } catch (const std::runtime_error& error) {
        *failed_instruction = current_instruction - launch->code;
        return (problem = error.what()).c_str();
    }
}
