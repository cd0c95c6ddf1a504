/* The vector that the kernels are written in, for the instruction set being compiled.
 *
 * +, -, *, / and the integer operators are the compiler's vector extensions. An instruction set's
 * header adds what those cannot say:
 *
 *   vec_fma(a, b, c)               a * b + c
 *   vec_max(a, b)                  b where either is NaN
 *   vec_max_of(x), vec_sum_of(x)   over the lanes, in a fixed order
 *   vec_fraction(x)                x - floor(x), for x from VEC_LOWEST_EXPONENT to 1
 *   vec_scale2(p, x)               p * 2^floor(x) in that range and 0 below it, for p from 1 to 2
 *   vec_load_f16, vec_store_f16    VEC_LANES halves, converted
 *   vec_load_u16, vec_store_u16    VEC_LANES 16-bit integers, one in each lane
 *   vec_load_u8, vec_store_u8      VEC_LANES bytes, one in each lane
 *   vec_load_bytes(p, n)           n bytes, then zeros; n is at most VEC_BYTES
 *   vec_transpose(v)               VEC_LANES x VEC_LANES lanes, in place
 *   vec_transpose_blocks(v)        the same for the 16-byte blocks of VEC_BYTES / 16 vectors
 *   vec_shuffle_bytes(x, index)    within each block; an index is below 16
 *   vec_swap(x, bit)               lane i takes lane i ^ bit
 *   vec_zip16(a, b, half)          the first or second half of a and b, as alternating 16-bit items
 *   vec_zip64(a, b, half)          within each block, that half of a and then of b
 *
 * and, if it defines VEC_INT8_DOT:
 *
 *   vec_dot_u8i8(sum, a, b)        the int32 sum + each lane's unsigned bytes . its signed bytes
 *   vec_round_u8(a, b, c, d)       their values from 0 to 255, in order, as bytes; NaN gives 0
 *
 * or else:
 *
 *   vec_dot_i16(sum, a, b)         the int32 sum + the dot product of each lane's two int16 values;
 *                                  each product's size must be at most VEC_LARGEST_PRODUCT
 *
 * and, if it defines VEC_BF16_DOT:
 *
 *   vec_dot_bf16(sum, a, b)        sum + the dot product of each lane's two bf16 values
 *   vec_round_bf16(low, high)      2 * VEC_LANES values, in order, as bf16 */
#ifndef WH_SIMD_VEC_H
#define WH_SIMD_VEC_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(WH_ISA_avx512) || defined(WH_ISA_avx512vnni) || defined(WH_ISA_avx512bf16)
enum { VEC_LANES = 16, VEC_REGISTERS = 32 };
#define VEC_PRIMITIVES "simd/avx512.h"
#elif defined(WH_ISA_avx2)
enum { VEC_LANES = 8, VEC_REGISTERS = 16 };
#define VEC_PRIMITIVES "simd/avx2.h"
#elif defined(WH_ISA_neon) || defined(WH_ISA_neondot) || defined(WH_ISA_neonbf16)
enum { VEC_LANES = 4, VEC_REGISTERS = 32 };
#define VEC_PRIMITIVES "simd/neon.h"
#else
enum { VEC_LANES = 4, VEC_REGISTERS = 16 };
#define VEC_PRIMITIVES "simd/portable.h"
#endif

enum { VEC_BYTES = VEC_LANES * 4 };
#define VEC_LOWEST_EXPONENT (-125.0f) /* keeps subnormals, which are slow, out of the weights */

typedef float vec __attribute__((vector_size(VEC_BYTES)));
typedef int32_t ivec __attribute__((vector_size(VEC_BYTES))); /* also a comparison's result */
typedef uint32_t uvec __attribute__((vector_size(VEC_BYTES)));
typedef uint16_t hvec __attribute__((vector_size(VEC_BYTES))); /* two to a lane */
typedef int16_t svec __attribute__((vector_size(VEC_BYTES)));

/* For functions whose constant arguments must be folded away, and loops over registers. */
#define VEC_INLINE static inline __attribute__((always_inline))
#ifndef __clang__
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#elif __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define UNROLLED_FOR for /* Unrolled and instrumented, one file takes clang a minute. */
#else
/* Given a count, clang unrolls before it inlines, and then leaves the sums in memory. */
#define UNROLLED_FOR _Pragma("clang loop unroll(full)") for
#endif

VEC_INLINE vec vec_splat(float x) { return x - (vec){0}; }

VEC_INLINE vec vec_load(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

VEC_INLINE void vec_store(void *to, vec x) { memcpy(to, &x, sizeof x); }

/* x itself. After a loop, it stops gcc from carrying a second copy of x through it in another type.
 */
VEC_INLINE vec vec_settle(vec x) {
#ifdef __AVX2__
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* Four bytes, in every lane. They may be no float, so no float arithmetic may touch them. */
VEC_INLINE vec vec_broadcast(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (vec)((uvec){0} + word);
}

VEC_INLINE vec vec_select(ivec mask, vec yes, vec no) {
    return (vec)(((ivec)yes & mask) | ((ivec)no & ~mask));
}

VEC_INLINE ivec vec_lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)vec_load(numbers);
}

/* The mask of lanes begin to end - 1. Either may lie outside the vector. */
VEC_INLINE ivec vec_lanes(int begin, int end) {
    return (vec_lane_numbers() >= begin) & (vec_lane_numbers() < end);
}

#include VEC_PRIMITIVES

#endif
