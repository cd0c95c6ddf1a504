/* XXH64, as its specification defines it: libwritehead builds with a C compiler alone. */
#include "base/hash.h"

#include <endian.h>
#include <string.h>

enum { LANES = 4, STRIPE = LANES * 8 };

static const uint64_t P1 = 0x9e3779b185ebca87, P2 = 0xc2b2ae3d27d4eb4f, P3 = 0x165667b19e3779f9,
                      P4 = 0x85ebca77c2b2ae63, P5 = 0x27d4eb2f165667c5;

static uint64_t rotate(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

static uint64_t word_at(const unsigned char *at, size_t bytes) {
    uint64_t word = 0;
    memcpy(&word, at, bytes);
    return le64toh(word);
}

static uint64_t absorb(uint64_t lane, uint64_t word) { return rotate(lane + word * P2, 31) * P1; }

static uint64_t hash_stripes(const unsigned char *at, size_t stripes, uint64_t seed) {
    uint64_t lanes[LANES] = {seed + P1 + P2, seed + P2, seed, seed - P1};
    for (; stripes; stripes--, at += STRIPE)
        for (int i = 0; i < LANES; i++) lanes[i] = absorb(lanes[i], word_at(at + 8 * i, 8));
    uint64_t hash =
        rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (int i = 0; i < LANES; i++) hash = (hash ^ absorb(0, lanes[i])) * P1 + P4;
    return hash;
}

uint64_t wh_hash(const void *data, size_t bytes, uint64_t seed) {
    const unsigned char *from = data;
    uint64_t hash = (bytes < STRIPE ? seed + P5 : hash_stripes(from, bytes / STRIPE, seed)) + bytes;
    size_t at = bytes - bytes % STRIPE;
    for (; at + 8 <= bytes; at += 8)
        hash = rotate(hash ^ absorb(0, word_at(from + at, 8)), 27) * P1 + P4;
    for (; at + 4 <= bytes; at += 4) hash = rotate(hash ^ word_at(from + at, 4) * P1, 23) * P2 + P3;
    for (; at < bytes; at++) hash = rotate(hash ^ from[at] * P5, 11) * P1;
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
}
