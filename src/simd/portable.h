/* The primitives of vec.h for any little-endian CPU. */
enum { VEC_LANES = 4, VEC_REGISTERS = 16, VEC_BLOCK_ROWS = 6, VEC_SLICE_BYTES = 32768 };
enum { VEC_STREAMS = 1 };
#include "simd/vec.h"

typedef uint16_t vec_u16 __attribute__((vector_size(VEC_BYTES / 2)));

VEC_INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
VEC_INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, b); }
VEC_INLINE vec vec_min(vec a, vec b) { return vec_select(a < b, a, b); }

#define VEC_LARGEST_PRODUCT INT16_MAX

VEC_INLINE vec vec_dot_i16(vec sum, vec a, vec b) {
    uvec products = (uvec)((hvec)a * (hvec)b);
    return (vec)((ivec)sum + ((ivec)(products << 16) >> 16) + ((ivec)products >> 16));
}

VEC_INLINE float vec_max_of(vec x) {
    float low = x[0] > x[1] ? x[0] : x[1], high = x[2] > x[3] ? x[2] : x[3];
    return low > high ? low : high;
}

VEC_INLINE float vec_sum_of(vec x) { return (x[0] + x[2]) + (x[1] + x[3]); }

/* floor(x) in the range of vec_scale2, and 0 outside it. */
VEC_INLINE ivec vec_exponent(vec x) {
    vec kept = (vec)((ivec)x & (x >= VEC_LOWEST_EXPONENT));
    ivec toward_zero = __builtin_convertvector(kept, ivec);
    return toward_zero + (__builtin_convertvector(toward_zero, vec) > kept); /* true is -1 */
}

VEC_INLINE vec vec_fraction(vec x) { return x - __builtin_convertvector(vec_exponent(x), vec); }

VEC_INLINE vec vec_scale2(vec p, vec x) {
    return (vec)(((uvec)p + ((uvec)vec_exponent(x) << 23)) & ~(uvec)(x < VEC_LOWEST_EXPONENT));
}

VEC_INLINE uvec vec_load_u16(const void *from) {
    vec_u16 x;
    memcpy(&x, from, sizeof x);
    return __builtin_convertvector(x, uvec);
}

VEC_INLINE void vec_store_u16(void *to, uvec x) {
    vec_u16 narrow = __builtin_convertvector(x, vec_u16);
    memcpy(to, &narrow, sizeof narrow);
}

VEC_INLINE vec vec_load_f16(const void *from) {
    uvec half = vec_load_u16(from);
    ivec size = (ivec)(half & 0x7fff);
    /* The exponent's bias goes from 15 to 127, and infinity's and NaN's goes twice as far. */
    ivec normal = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
    vec subnormal = __builtin_convertvector(size, vec) * 0x1p-24f;
    return (vec)((uvec)vec_select(size < 0x400, subnormal, (vec)normal) | (half >> 15 << 31));
}

VEC_INLINE void vec_store_f16(void *to, vec x) {
    uvec bits = (uvec)x & 0x7fffffff;
    vec size = (vec)bits;
    uvec normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    uvec subnormal = (uvec)(size + 0.5f) & 0x7ff; /* the last bit of 0.5 is worth 2^-24 */
    uvec infinite_or_nan = 0x7c00 | ((uvec)((ivec)bits > 0x7f800000) & 0x200);
    vec half = vec_select(size < 0x1p-14f, (vec)subnormal, (vec)normal);
    half = vec_select(size < 65520.0f, half, (vec)infinite_or_nan);
    vec_store_u16(to, (uvec)half | ((uvec)x >> 31 << 15));
}

VEC_INLINE uvec vec_load_u8(const void *from) {
    const uint8_t *bytes = from;
    return (uvec){bytes[0], bytes[1], bytes[2], bytes[3]};
}

/* Inlined in the micro-kernel, it would take longer to compile than all the rest. */
__attribute__((noinline, unused)) static vec vec_shuffle_bytes(vec x, vec index) {
    typedef uint8_t bytes __attribute__((vector_size(VEC_BYTES)));
    bytes result = {0};
    UNROLLED_FOR (int i = 0; i < VEC_BYTES; i++) result[i] = ((bytes)x)[((bytes)index)[i]];
    return (vec)result;
}

#include "simd/one_block.h"
