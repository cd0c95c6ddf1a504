/* The primitives of vec.h in AVX-512, with or without its BF16 extension. */
#include <immintrin.h>

VEC_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }

VEC_INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
VEC_INLINE float vec_max_of(vec x) { return _mm512_reduce_max_ps(x); }

VEC_INLINE float vec_sum_of(vec x) {
    __m256 half = _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1);
    __m128 quarter = _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
    quarter += _mm_movehl_ps(quarter, quarter);
    return quarter[0] + quarter[1];
}

VEC_INLINE vec vec_fraction(vec x) {
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

VEC_INLINE vec vec_scale2(vec p, vec x) {
    __mmask16 in_range = _mm512_cmp_ps_mask(x, vec_splat(VEC_LOWEST_EXPONENT), _CMP_NLT_UQ);
    return _mm512_maskz_scalef_ps(in_range, p, x);
}

VEC_INLINE vec vec_load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

VEC_INLINE void vec_store_f16(void *to, vec x) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

VEC_INLINE uvec vec_load_u16(const void *from) {
    return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

VEC_INLINE void vec_store_u16(void *to, uvec x) {
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)x));
}

VEC_INLINE uvec vec_load_u8(const void *from) {
    return (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

VEC_INLINE vec vec_load_bytes(const void *from, int count) {
    return (vec)_mm512_maskz_loadu_epi8(_bzhi_u64(UINT64_MAX, count), from);
}

VEC_INLINE void vec_transpose(vec v[VEC_LANES]) {
    vec t[VEC_LANES];
    UNROLLED_FOR (int i = 0; i < 16; i += 4) { /* 4 x 4 inside each quarter */
        vec a = _mm512_unpacklo_ps(v[i], v[i + 1]), b = _mm512_unpacklo_ps(v[i + 2], v[i + 3]);
        vec c = _mm512_unpackhi_ps(v[i], v[i + 1]), d = _mm512_unpackhi_ps(v[i + 2], v[i + 3]);
        t[i] = _mm512_shuffle_ps(a, b, 0x44);
        t[i + 1] = _mm512_shuffle_ps(a, b, 0xee);
        t[i + 2] = _mm512_shuffle_ps(c, d, 0x44);
        t[i + 3] = _mm512_shuffle_ps(c, d, 0xee);
    }
    UNROLLED_FOR (int i = 0; i < 4; i++) { /* 4 x 4 of the quarters */
        vec a = _mm512_shuffle_f32x4(t[i], t[i + 4], 0x88);
        vec b = _mm512_shuffle_f32x4(t[i + 8], t[i + 12], 0x88);
        vec c = _mm512_shuffle_f32x4(t[i], t[i + 4], 0xdd);
        vec d = _mm512_shuffle_f32x4(t[i + 8], t[i + 12], 0xdd);
        v[i] = _mm512_shuffle_f32x4(a, b, 0x88);
        v[i + 4] = _mm512_shuffle_f32x4(c, d, 0x88);
        v[i + 8] = _mm512_shuffle_f32x4(a, b, 0xdd);
        v[i + 12] = _mm512_shuffle_f32x4(c, d, 0xdd);
    }
}

#ifdef WH_ISA_avx512bf16
#define VEC_BF16_DOT

/* gcc 12 copies and spills the sums around the intrinsic. Tying each to a register prevents it. */
VEC_INLINE vec vec_dot_bf16(vec sum, vec a, vec b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

VEC_INLINE vec vec_round_bf16(vec low, vec high) { return (vec)_mm512_cvtne2ps_pbh(high, low); }
#endif
