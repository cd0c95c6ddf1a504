/* The primitives of warp.cuh and group.cuh on the CPU, from the PTX manual's descriptions. */
#ifndef TESTS_WARP_MODEL_H
#define TESTS_WARP_MODEL_H

#include <string.h>

extern "C" {
#include "block.h"
#include "instructions.h"
}

/* A reference is passed as a pointer, so one function type serves every kernel. */
#define KERNEL(threads) void
#define HAS_CODE(for_hopper) true
#define ARGUMENT(type) const type &
#define DEVICE inline
#define UNROLLED_FOR for
#define ROLLED_FOR for

inline unsigned thread_number() { return model_place.thread; }
inline int block_number() { return model_place.block; }
inline int block_count() { return model_place.blocks; }
inline char *shared_memory() { return model_place.shared; }
inline uint32_t shared_address(const char *pointer) { return pointer - model_place.shared; }
inline void barrier() { model_barrier(false); }
inline bool barrier_any(bool condition) { return model_barrier(condition); }
inline void warp_barrier() { model_any(false); }
inline int count_up(int *counter) { return (*counter)++; }

/* The model runs one kernel at a time. */
inline void allow_later_kernels() {}
inline void await_earlier_kernels() {}

inline int count_bits(unsigned x) { return __builtin_popcount(x); }
inline bool any_lane(bool condition) { return model_any(condition); }

template <typename T> T exchange(T x, int bit) {
    static_assert(sizeof x == sizeof(uint32_t), "shfl moves 32 bits");
    model_shuffle(&x, model_place.thread % MODEL_WARP ^ bit);
    return x;
}

inline uint32_t from_lane(uint32_t x, int lane) {
    model_shuffle(&x, lane);
    return x;
}

template <wh_type TYPE> void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    model_mma(TYPE, c, a, b0, b1);
}

inline void mma_int8(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    model_mma_int8(c, a, b0, b1);
}

/* A group's products are done at once, so the model cannot tell if one is not waited for. */
template <wh_type TYPE, bool ADDS, int TILES>
void group_product(float (&c)[TILES][4], uint64_t a, uint64_t b) {
    model_group_product({TYPE, 8 * TILES, ADDS, (float *)c, nullptr, a, b});
}

template <wh_type TYPE, bool ADDS>
void group_product_of(float (&c)[8][4], const uint32_t (&a)[4], uint64_t b) {
    model_group_product({TYPE, 64, ADDS, (float *)c, a, 0, b});
}

inline void begin_products() {}
inline void commit_products() {}
template <int N, int TILES> void await_products(float (&)[TILES][4]) {}
inline void publish_to_products() {}
template <int COUNT> void give_registers() {}
template <int COUNT> void take_registers() {}

inline void load_matrices(uint32_t (&r)[4], const char *row) { model_load_matrices(r, row, false); }
inline void load_transposed(uint32_t (&r)[4], const char *row) {
    model_load_matrices(r, row, true);
}

inline void copy_async(char *to, const char *from, bool is_read) { model_copy(to, from, is_read); }
inline void commit_copies() { model_commit(); }
template <int N> void await_copies() { model_await(N); }

template <wh_type TYPE> uint32_t pack(float low, float high) { return model_pack(TYPE, low, high); }
template <wh_type TYPE> float widen(uint16_t bits) { return model_widen(TYPE, bits); }
inline float exp2_of(float x) { return x < -126 ? 0 : exp2f(x); }

#endif
