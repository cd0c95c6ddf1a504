/* SplitMix64: unlike libc's generators, it gives unrelated streams for neighbouring seeds. */
#ifndef WH_ENGINE_RANDOM_H
#define WH_ENGINE_RANDOM_H

#include <stdint.h>

/* Scatters the bits, and leaves 0 as it is. */
static inline uint64_t wh_random_mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
}

static inline uint64_t wh_random_bits(uint64_t *state) {
    return wh_random_mix(*state += 0x9e3779b97f4a7c15);
}

/* From 0 up to, but not including, 1. */
static inline double wh_random_fraction(uint64_t *state) {
    return (double)(wh_random_bits(state) >> 11) * 0x1p-53;
}

#endif
