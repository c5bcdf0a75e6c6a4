// Counter-based random numbers: SplitMix64, bitwise identical to graph/rng.py.
#include "common.cuh"

DEVICE unsigned long long derive(unsigned long long key, unsigned long long counter) {
    unsigned long long bits = key + (counter + 1) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    return bits ^ (bits >> 31);
}
