/* The primitives of cuda/kernels/warp.cuh on the CPU, from the PTX manual's descriptions. */
#ifndef TESTS_WARP_MODEL_H
#define TESTS_WARP_MODEL_H

#include <string.h>

extern "C" {
#include "block.h"
#include "instructions.h"
}

/* A reference is passed as a pointer, so one function type serves every kernel. */
#define KERNEL(blocks) void
#define ARGUMENT(type) const type &
#define DEVICE inline
#define UNROLLED_FOR for
#define ROLLED_FOR for

inline int thread_number() { return model_place.thread; }
inline int block_number() { return model_place.block; }
inline int block_count() { return model_place.blocks; }
inline char *shared_memory() { return model_place.shared; }
inline void barrier() { model_barrier(); }
inline int count_bits(unsigned x) { return __builtin_popcount(x); }
inline bool any_lane(bool condition) { return model_any(condition); }

template <typename T> T exchange(T x, int bit) {
    static_assert(sizeof x == sizeof(uint32_t), "shfl moves 32 bits");
    model_exchange(&x, bit);
    return x;
}

template <wh_type TYPE> void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    model_mma(TYPE, c, a, b0, b1);
}

inline void load_matrices(uint32_t (&r)[4], const char *row) { model_load_matrices(r, row, false); }
inline void load_transposed(uint32_t (&r)[4], const char *row) {
    model_load_matrices(r, row, true);
}

inline void copy_async(char *to, const char *from, int bytes) { model_copy(to, from, bytes); }
inline void commit_copies() { model_commit(); }
template <int N> void await_copies() { model_await(N); }

template <wh_type TYPE> uint32_t pack(float low, float high) { return model_pack(TYPE, low, high); }
template <wh_type TYPE> float widen(uint16_t bits) { return model_widen(TYPE, bits); }
inline float exp2_of(float x) { return x < -126 ? 0 : exp2f(x); }

#endif
