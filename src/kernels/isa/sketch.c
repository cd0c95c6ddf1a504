/* Makes the sketch of a tile's keys. kernels/panel.h has its layout. */
#include "kernels/isa/quants.h"

static void store_mean(const wh_panel *panel, const char *keys, int head_dim, char *to) {
    _Alignas(WH_LINE) float key[WH_MAX_DIM], sum[WH_MAX_DIM];
    int width = wh_padded_width(head_dim);
    memset(sum, 0, width * sizeof *sum);
    for (int slot = 0; slot < WH_TILE; slot++) {
        KERNEL(load_key)(panel, keys, slot, head_dim, key);
        for (int i = 0; i < width; i += VEC_LANES)
            vec_store(sum + i,
                      vec_fma(vec_load(key + i), vec_splat(1.0f / WH_TILE), vec_load(sum + i)));
    }
    KERNEL(convert)(to, WH_BF16, sum, WH_F32, width);
}

/* Writes x's byte of each line, and returns its scale. The levels are a standard deviation apart,
 * which suits normal values. The scale makes x's estimated product with itself exact: the one with
 * the least error would shrink the highest scores, which are those that matter. */
static float quantize_key(const float *x, int width, uint8_t *to) {
    _Alignas(WH_LINE) uint8_t quants[WH_MAX_DIM];
    vec squares = {0}, along = vec_splat(SMALLEST);
    for (int i = 0; i < width; i += VEC_LANES)
        squares = vec_fma(vec_load(x + i), vec_load(x + i), squares);
    float square = vec_sum_of(squares), deviation = sqrtf(square / (float)width);
    for (int i = 0; i < width; i += VEC_LANES) {
        vec part = vec_load(x + i);
        ivec quant = -((part > -deviation) + (part > 0) + (part > deviation));
        along = vec_fma(part, __builtin_convertvector(quant, vec) - 1.5f, along);
        vec_store_u8(quants + i, (uvec)quant);
    }
    for (int i = 0; i < width; i += 4, to += WH_TILE) {
        uint32_t four;
        memcpy(&four, quants + i, sizeof four);
        *to = (uint8_t)(four * 0x01041040 >> 24); /* gathers the low bits of its bytes */
    }
    return square / vec_sum_of(along);
}

void KERNEL(make_sketch)(const wh_panel *panel, const char *keys, int head_dim, char *sketch) {
    _Alignas(WH_LINE) float key[WH_MAX_DIM], scales[WH_TILE];
    int width = wh_padded_width(head_dim);
    char *mean = sketch + WH_SKETCH_MEAN, *quants = sketch + wh_sketch_quants_offset(head_dim);
    store_mean(panel, keys, head_dim, mean);
    for (int slot = 0; slot < WH_TILE; slot++) {
        KERNEL(load_key)(panel, keys, slot, head_dim, key);
        for (int i = 0; i < width; i += VEC_LANES)
            vec_store(key + i, vec_load(key + i) - load_elements(WH_BF16, mean + 2 * i, VEC_LANES));
        rotate_blocks(key, key, width, WH_SKETCH_ROTATED);
        scales[slot] = quantize_key(key, width, (uint8_t *)quants + slot);
    }
    float largest = largest_magnitude(scales, WH_TILE);
    for (int i = 0; i < WH_TILE; i += VEC_LANES)
        vec_store_u8(sketch + WH_SKETCH_SCALES + i,
                     (uvec)(vec_load(scales + i) * (UINT8_MAX / largest) + ROUNDER) & UINT8_MAX);
    if (isinf(largest)) largest = NAN; /* so is the tile's weight then, and it is always read */
    memcpy(sketch, &largest, sizeof largest);
}
