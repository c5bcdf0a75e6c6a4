// Counts the extra turns that shared memory would take for a warp's accesses.
//
// Lanes run one after another here. So between two points where the warp meets, the n'th access that each lane makes
// from one place in the code is taken to be one instruction. It is served 128 bytes' worth of lanes at a time, and
// takes as many turns as any of the 32 banks has different words to give.
#pragma once
#include <algorithm>
#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace emulator {

struct BankCounter {
    static constexpr int LANES = 32, BANKS = 32;

    struct Site {
        int bytes;
        std::array<std::vector<int>, LANES> offsets;
    };

    std::unordered_map<const void*, Site> sites;
    int64_t conflicts = 0;

    void note(const void* code, int lane, int offset, int bytes) {
        Site& site = sites[code];
        site.bytes = std::max(bytes, 4);
        site.offsets[lane].push_back(offset);
    }

    // `offsets` are of accesses that are served together. Each is aligned to its size, so its first word stands for it.
    void count(const int* offsets, int count) {
        int words[BANKS] = {}, passes = 1;
        for (int i = 0; i < count; ++i) {
            const auto is_same_word = [&](int other) { return other / 4 == offsets[i] / 4; };
            if (std::none_of(offsets, offsets + i, is_same_word)) {
                passes = std::max(passes, ++words[offsets[i] / 4 % BANKS]);
            }
        }
        conflicts += passes - 1;
    }

    void warp_converges() {
        for (auto& [code, site] : sites) {
            const int together = 4 * BANKS / site.bytes;
            for (int first = 0; first < LANES; first += together) {
                for (size_t nth = 0;; ++nth) {
                    int offsets[LANES], active = 0;
                    for (int lane = first; lane < first + together; ++lane) {
                        if (nth < site.offsets[lane].size()) offsets[active++] = site.offsets[lane][nth];
                    }
                    if (!active) break;
                    count(offsets, active);
                }
            }
        }
        sites.clear();
    }
};

inline BankCounter banks;
inline bool counting;

}  // namespace emulator
