/* Quantises a matrix's weights, and its inputs, a group at a time. panel.h gives the layout. */
#include "kernels/isa/pairs.h"

static void rotate_group(wh_type type, float *x, int width) {
    if (wh_formats[type].rotated) rotate_blocks(x, x, width, WH_MAX_GROUP);
}

VEC_INLINE void quantize_weights(wh_type type, const wh_input_group *group, const wh_packing *p) {
    const wh_channel_stats *s = group->stats;
    int width = wh_padded_width(group->width), pack = wh_formats[type].pack;
    _Alignas(WH_LINE) float x[WH_MAX_GROUP], inverses[WH_MAX_GROUP];
    _Alignas(WH_LINE) uint8_t quants[WH_MAX_GROUP];
    _Alignas(WH_LINE) uint32_t lanes[WH_TILE][WH_MAX_GROUP / 4];
    for (int i = 0; i < width; i += VEC_LANES)
        vec_store(inverses + i, 1 / vec_load(s->deviations + i));
    for (int row = 0; row < p->count; row++) {
        load_padded(x, p->from_type, p->from + row * p->from_stride, group->width);
        for (int i = 0; i < width; i += VEC_LANES)
            vec_store(x + i, (vec_load(x + i) - vec_load(s->means + i)) * vec_load(inverses + i));
        rotate_group(type, x, width);
        float scale = quantize_row(type, x, width, largest_magnitude(x, width), quants);
        memcpy(p->to + wh_group_scales_offset(type, width) + row * sizeof scale, &scale,
               sizeof scale);
        for (int step = 0; step < width / pack; step++)
            lanes[row][step] = pack_quants(pack, quants + step * pack) ^ stored_weight_flip(type);
    }
    /* A lane moves as one f32 would. */
    wh_panel panel = wh_panel_of(WH_F32, width / pack, WH_TILE);
    KERNEL(pack_columns)
    (&(wh_packing){(char *)lanes, WH_F32, sizeof *lanes, p->count, width / pack, p->to, &panel});
}

void KERNEL(quantize_weights)(const wh_input_group *group, const wh_packing *packing) {
    SPECIALIZE(EACH_INTEGER, group->type, quantize_weights, group, packing);
}

/* An output's quants, plus 128. */
VEC_INLINE void gather_quants(wh_type type, const char *lane, int width, uint8_t *quants) {
    for (int i = 0, pack = wh_formats[type].pack; i < width; i += 4) {
        vec four = unpack_quants(type, vec_broadcast(lane + i / pack * 4 * WH_TILE), i % pack / 4,
                                 PLUS_128 ^ stored_weight_flip(type));
        memcpy(quants + i, &four, 4);
    }
}

void KERNEL(dequantize_weights)(const wh_input_group *group, const char *panel, int output,
                                float *weights) {
    const wh_channel_stats *s = group->stats;
    int width = wh_padded_width(group->width);
    _Alignas(WH_LINE) float x[WH_MAX_GROUP];
    uint8_t quants[WH_MAX_GROUP];
    float scale;
    memcpy(&scale, panel + wh_group_scales_offset(group->type, width) + output * sizeof scale,
           sizeof scale);
    SPECIALIZE(EACH_INTEGER, group->type, gather_quants, panel + 4 * output, width, quants);
    for (int i = 0; i < width; i += VEC_LANES)
        vec_store(x + i, __builtin_convertvector((ivec)vec_load_u8(quants + i) - 128, vec) * scale);
    rotate_group(group->type, x, width);
    for (int i = 0; i < group->width; i += VEC_LANES) {
        vec weight = vec_fma(vec_load(x + i), vec_load(s->deviations + i), vec_load(s->means + i));
        store_elements(WH_F32, weights + i, weight, group->width - i);
    }
}

VEC_INLINE void quantize_inputs(const wh_input_group *group, const float *x, int count,
                                char *quants, wh_quant_params *params) {
    const wh_channel_stats *s = group->stats;
    int width = wh_padded_width(count);
    _Alignas(WH_LINE) float rotated[WH_MAX_GROUP];
    vec offsets = {0};
    for (int i = 0; i < width; i += VEC_LANES) {
        vec input = load_elements(WH_F32, x + i, count - i);
        offsets = vec_fma(input, vec_load(s->means + i), offsets);
        vec_store(rotated + i, input * vec_load(s->deviations + i));
    }
    rotate_group(group->type, rotated, width);
    *params = quantize_operand(rotated, width, largest_magnitude(rotated, width), INT8_MAX,
                               INPUT_BYTES, quants);
#ifdef VEC_PAIR_DOT
    set_aside(quants, width);
#endif
    params->offset = vec_sum_of(offsets);
}

void KERNEL(quantize_inputs)(const wh_input_group *group, const float *x, char *quants,
                             wh_quant_params *params) {
    /* A whole group's loops unroll. */
    if (group->width == WH_MAX_GROUP) quantize_inputs(group, x, WH_MAX_GROUP, quants, params);
    else quantize_inputs(group, x, group->width, quants, params);
}
