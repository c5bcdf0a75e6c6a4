// Counts shared-memory bank conflicts: the extra passes that a warp's accesses would need.
//
// Lanes run one after another in the emulator. So between two points where the warp converges, the n'th access that
// each lane makes from one code address is taken to be one instruction. An instruction is served 128 bytes' worth of
// lanes at a time, and needs as many passes as the most distinct words that it asks of any of the 32 banks.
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

    // Counts the conflicts among accesses that are served together. Each is aligned to its size, so only its first word
    // need be compared.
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
