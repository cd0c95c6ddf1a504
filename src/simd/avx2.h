/* The primitives of vec.h in AVX2, with FMA and F16C. */
#include <immintrin.h>

VEC_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
VEC_INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }

VEC_INLINE float vec_max_of(vec x) {
    __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    half = _mm_max_ps(half, _mm_movehl_ps(half, half));
    return _mm_max_ps(half, _mm_movehdup_ps(half))[0];
}

VEC_INLINE float vec_sum_of(vec x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}

VEC_INLINE vec vec_fraction(vec x) { return x - _mm256_floor_ps(x); }

VEC_INLINE vec vec_scale2(vec p, vec x) {
    uvec exponent = (uvec)_mm256_cvtps_epi32(_mm256_floor_ps(x)) << 23; /* 0 for NaN */
    return (vec)(((uvec)p + exponent) & ~(uvec)(x < VEC_LOWEST_EXPONENT));
}

VEC_INLINE vec vec_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

VEC_INLINE void vec_store_f16(void *to, vec x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

VEC_INLINE uvec vec_load_u16(const void *from) {
    return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

VEC_INLINE void vec_store_u16(void *to, uvec x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x);
    _mm_storeu_si128(to, _mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)x, 1)));
}

VEC_INLINE uvec vec_load_u8(const void *from) {
    return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

VEC_INLINE vec vec_load_bytes(const void *from, int count) {
    if (count % 4 == 0) return _mm256_maskload_ps(from, (__m256i)vec_lanes(0, count / 4));
    vec x = {0};
    memcpy(&x, from, count);
    return x;
}

VEC_INLINE void vec_transpose(vec v[VEC_LANES]) {
    vec t[VEC_LANES];
    UNROLLED_FOR (int i = 0; i < 8; i += 4) { /* 4 x 4 inside each half */
        vec a = _mm256_unpacklo_ps(v[i], v[i + 1]), b = _mm256_unpacklo_ps(v[i + 2], v[i + 3]);
        vec c = _mm256_unpackhi_ps(v[i], v[i + 1]), d = _mm256_unpackhi_ps(v[i + 2], v[i + 3]);
        t[i] = _mm256_shuffle_ps(a, b, 0x44);
        t[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
        t[i + 2] = _mm256_shuffle_ps(c, d, 0x44);
        t[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
    }
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x31);
    }
}
