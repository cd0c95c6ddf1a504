/* Single elements of any float type, in the GPU's memory. */
#ifndef WH_CUDA_ELEMENTS_CUH
#define WH_CUDA_ELEMENTS_CUH

#include "cuda/kernels/warp.cuh"

DEVICE float load_element(wh_type type, const char *row, int index) {
    if (type == WH_F32) return ((const float *)row)[index];
    uint16_t bits = ((const uint16_t *)row)[index];
    return type == WH_BF16 ? widen<WH_BF16>(bits) : widen<WH_F16>(bits);
}

DEVICE void store_element(wh_type type, char *row, int index, float x) {
    if (type == WH_F32) ((float *)row)[index] = x;
    else ((uint16_t *)row)[index] = type == WH_BF16 ? pack<WH_BF16>(x, 0) : pack<WH_F16>(x, 0);
}

/* What makes the Walsh-Hadamard transform of a whole block, or of half of one, orthonormal. */
DEVICE float rotation_scale(bool whole) { return whole ? 0.176776695f : 0.25f; }

#endif
