/* Rounds an int8 matrix's weights, and its inputs, a group at a time. */
#include "kernels/isa/codes.h"

static void rotate_group(float *x, int width) { rotate_blocks(x, x, width, WH_GROUP); }

void KERNEL(encode_weights)(const wh_input_group *group, const wh_packing *p) {
    const wh_standards *s = group->standards;
    int width = wh_coded_width(group->width);
    _Alignas(WH_LINE) float x[WH_GROUP], inverses[WH_GROUP];
    _Alignas(WH_LINE) uint8_t codes[WH_TILE][WH_GROUP];
    for (int i = 0; i < width; i += VEC_LANES)
        vec_store(inverses + i, 1 / vec_load(s->spreads + i));
    for (int row = 0; row < p->count; row++) {
        load_padded(x, p->from_type, p->from + row * p->from_stride, group->width);
        for (int i = 0; i < width; i += VEC_LANES)
            vec_store(x + i, (vec_load(x + i) - vec_load(s->means + i)) * vec_load(inverses + i));
        rotate_group(x, width);
        float scale = encode_int8(x, width, largest_size(x, width), codes[row]);
        memcpy(p->to + wh_group_scales_offset(width) + row * sizeof scale, &scale, sizeof scale);
        for (int i = 0; i < width; i += VEC_LANES)
            vec_store_u8(codes[row] + i, vec_load_u8(codes[row] + i) ^ 0x80);
    }
    /* A lane's four codes move as one f32 would. */
    wh_panel lanes = wh_panel_of(WH_F32, width / 4, WH_TILE);
    wh_packing packing = {(char *)codes, WH_F32, sizeof *codes, p->count, width / 4, p->to, &lanes};
    KERNEL(pack_columns)(&packing);
}

void KERNEL(decode_weights)(const wh_input_group *group, const char *panel, int output,
                            float *weights) {
    const wh_standards *s = group->standards;
    int width = wh_coded_width(group->width);
    _Alignas(WH_LINE) float x[WH_GROUP];
    uint8_t codes[WH_GROUP];
    float scale;
    memcpy(&scale, panel + wh_group_scales_offset(width) + output * sizeof scale, sizeof scale);
    for (int i = 0; i < width; i += 4) memcpy(codes + i, panel + i * WH_TILE + 4 * output, 4);
    for (int i = 0; i < width; i += VEC_LANES)
        vec_store(x + i, __builtin_convertvector((ivec)vec_load_u8(codes + i) - 128, vec) * scale);
    rotate_group(x, width);
    for (int i = 0; i < group->width; i += VEC_LANES) {
        vec weight = vec_fma(vec_load(x + i), vec_load(s->spreads + i), vec_load(s->means + i));
        store_elements(WH_F32, weights + i, weight, group->width - i);
    }
}

VEC_INLINE void encode_inputs(const wh_standards *s, const float *x, int count, char *codes,
                              wh_factors *factors) {
    int width = wh_coded_width(count);
    _Alignas(WH_LINE) float rotated[WH_GROUP];
    vec offsets = {0};
    for (int i = 0; i < width; i += VEC_LANES) {
        vec input = load_elements(WH_F32, x + i, count - i);
        offsets = vec_fma(input, vec_load(s->means + i), offsets);
        vec_store(rotated + i, input * vec_load(s->spreads + i));
    }
    rotate_group(rotated, width);
    *factors = encode_operand(rotated, width, largest_size(rotated, width), INT8_MAX, codes);
    factors->offset = vec_sum_of(offsets);
}

void KERNEL(encode_inputs)(const wh_input_group *group, const float *x, char *codes,
                           wh_factors *factors) {
    /* A whole group's loops unroll. */
    if (group->width == WH_GROUP) encode_inputs(group->standards, x, WH_GROUP, codes, factors);
    else encode_inputs(group->standards, x, group->width, codes, factors);
}
