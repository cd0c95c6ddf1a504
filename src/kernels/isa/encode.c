/* Rounds keys, values and queries to integer codes. */
#include <math.h>

#include "kernels/isa/codes.h"
#include "kernels/isa/tiles.h"

/* Takes each element's nearest level, and then the scale that fits those levels best. The rest is
 * as in encode_int8. */
static float encode_int4(const float *x, int width, float largest, uint8_t *codes) {
    float inverse = 127 / largest;
    vec along = {0}, squares = {0};
    for (int i = 0; i < width; i += VEC_LANES) {
        vec size = absolute(vec_load(x + i)) * inverse, level = vec_splat(int4_levels[0]);
        ivec code = (vec_load(x + i) < 0) & 8;
        UNROLLED_FOR (int n = 1; n < 8; n++) {
            ivec above = size > (float)(int4_levels[n - 1] + int4_levels[n]) / 2;
            code -= above;
            level = vec_select(above, vec_splat(int4_levels[n]), level);
        }
        along = vec_fma(size, level, along);
        squares = vec_fma(level, level, squares);
        vec_store_u8(codes + i, (uvec)code);
    }
    return inverse > 0 ? vec_sum_of(along) / vec_sum_of(squares) / inverse : INFINITY;
}

static float encode(wh_type type, float *x, int width, uint8_t *codes) {
    hadamard(x, width);
    float largest = largest_size(x, width);
    return type == WH_INT8 ? encode_int8(x, width, largest, codes)
                           : encode_int4(x, width, largest, codes);
}

/* A tile's keys are stored as differences from its first. Subtracting it doubles the variance of a
 * channel without a bias, which int8 is fine enough to feel, so int8 keeps only the outliers. */
static void choose_anchor(wh_type type, const float *key, int width, uint16_t *anchor) {
    KERNEL(convert)(anchor, WH_BF16, key, WH_F32, wh_coded_width(width));
    for (int i = 0; i < width; i++) {
        int dwarfed = 0;
        for (int j = 0; type == WH_INT8 && j < width; j++)
            dwarfed += WH_OUTLIER_MEDIANS * fabsf(key[j]) < fabsf(key[i]);
        bool is_finite = (anchor[i] & 0x7f80) != 0x7f80;
        if (!is_finite || (type == WH_INT8 && 2 * dwarfed <= width && width > 2)) anchor[i] = 0;
    }
}

void KERNEL(encode_keys)(const wh_packing *p) {
    const wh_panel *panel = p->panel;
    char *anchor = p->to + panel->anchor_offset;
    _Alignas(WH_LINE) float x[WH_MAX_DIM];
    _Alignas(WH_LINE) uint16_t chosen[WH_MAX_DIM];
    _Alignas(WH_LINE) uint32_t words[WH_MAX_DIM / 4];
    for (int row = 0, token = p->first; row < p->count; row++, token++) {
        int width = load_padded(x, p->from_type, p->from + row * p->from_stride, p->width);
        if (token == 0) {
            choose_anchor(panel->type, x, p->width, chosen);
            memcpy(anchor, chosen, width * sizeof *chosen);
        }
        for (int i = 0; i < width; i += VEC_LANES)
            vec_store(x + i, vec_load(x + i) - load_elements(WH_BF16, anchor + 2 * i, VEC_LANES));
        float scale = encode(panel->type, x, width, (uint8_t *)words);
        if (isinf(scale)) scale = NAN; /* a score of -infinity would hide the key */
        memcpy(p->to + panel->scales_offset + token * sizeof scale, &scale, sizeof scale);
        for (int64_t step = 0, steps = width / panel->pack; step < steps; step++) {
            uint32_t word =
                panel->type == WH_INT8 ? words[step] : words[2 * step] | words[2 * step + 1] << 4;
            memcpy(p->to + step * panel->step_bytes + token * sizeof word, &word, sizeof word);
        }
    }
}

void KERNEL(encode_values)(const wh_packing *p) {
    const wh_panel *panel = p->panel;
    _Alignas(WH_LINE) float x[WH_MAX_DIM];
    _Alignas(WH_LINE) uint8_t codes[WH_MAX_DIM];
    for (int row = 0, token = p->first; row < p->count; row++, token++) {
        int width = load_padded(x, p->from_type, p->from + row * p->from_stride, p->width);
        float scale = encode(panel->type, x, width, codes);
        memcpy(p->to + panel->scales_offset + token * sizeof scale, &scale, sizeof scale);
        char *step = p->to + token / panel->pack * panel->step_bytes;
        wh_bit_field field = wh_depth_field(panel, token);
        for (int i = 0; i < width; i += VEC_LANES) {
            uvec others = (uvec)vec_load(step + 4 * i) & ~field.mask;
            vec_store(step + 4 * i, (vec)(others | vec_load_u8(codes + i) << field.shift));
        }
    }
}

/* Finding a row's largest size is a long chain, so a few are found before any is needed. */
VEC_INLINE void encode_queries(wh_type type, const wh_job *job) {
    enum { ROWS = 4 };
    const wh_head *head = job->head;
    int head_dim = head->head_dim, width = wh_coded_width(head_dim);
    _Alignas(WH_LINE) float rotated[ROWS * WH_MAX_DIM];
    float largest[ROWS];
    for (int first = 0; first < job->row_count; first += ROWS) {
        int rows = (int)wh_min(ROWS, job->row_count - first);
        for (int i = 0, r = first; i < rows; i++, r++) {
            float *query = (float *)(job->queries + r * wh_operand_bytes(head_dim, WH_F32));
            prefetch_query(job, r);
            load_padded(query, type, job->rows[r].query, head_dim);
            rotate_blocks(rotated + i * width, query, width, WH_ROTATED_BLOCK);
            largest[i] = largest_size(rotated + i * width, width);
        }
        for (int i = 0, r = first; i < rows; i++, r++)
            job->factors[r] = job->factors[job->row_count + r] =
                encode_operand(rotated + i * width, width, largest[i], LARGEST_QUERY_CODE,
                               job->query_codes + r * query_code_stride(head));
    }
}

void KERNEL(encode_queries)(const wh_job *job) {
    if (job->head->query_type == WH_BF16) encode_queries(WH_BF16, job);
    else if (job->head->query_type == WH_F16) encode_queries(WH_F16, job);
    else encode_queries(WH_F32, job);
}
