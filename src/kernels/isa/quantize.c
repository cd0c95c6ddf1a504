/* Quantises keys, values and queries. */
#include "kernels/isa/quants.h"
#include "kernels/isa/tiles.h"

/* A tile's keys are stored as differences from this: its first key, or that key's outliers. */
static void choose_anchor(const wh_packing *p, char *to) {
    _Alignas(WH_LINE) float key[WH_MAX_DIM];
    int width = p->width;
    load_padded(key, p->from_type, p->from, width);
    bool outliers_only = wh_formats[p->panel->type].anchor == WH_FIRST_KEYS_OUTLIERS && width > 2;
    for (int i = 0; i < wh_padded_width(width); i += VEC_LANES) {
        vec magnitude = vec_abs(vec_load(key + i));
        ivec far_smaller = {0};
        for (int j = 0; outliers_only && j < width; j++)
            far_smaller -= WH_OUTLIER_MEDIANS * fabsf(key[j]) < magnitude;
        uvec bits = bf16_bits(vec_load(key + i));
        ivec kept = (bits & 0x7f80) != 0x7f80; /* finite */
        if (outliers_only) kept &= 2 * far_smaller > width;
        vec_store_u16(to + 2 * i, bits & (uvec)kept);
    }
}

/* Finding a row's largest magnitude is a long chain, so a few are found before any is needed. */
enum { ROWS = 4 };

/* A few tokens on their way into a tile. */
typedef struct quantized_tokens {
    _Alignas(WH_LINE) uint8_t quants[ROWS][WH_MAX_DIM];
    int first, count; /* in the tile */
} quantized_tokens;

/* Quantises the rows from `row` on, less the anchor if there is one, and stores their scales. */
VEC_INLINE void quantize_tokens(wh_type type, const wh_packing *p, int row, bool are_keys,
                                quantized_tokens *t) {
    const char *anchor = p->to + p->panel->anchor_offset;
    bool has_anchor = are_keys && wh_formats[type].anchor != WH_NO_ANCHOR;
    _Alignas(WH_LINE) float rotated[ROWS * WH_MAX_DIM];
    float largest[ROWS] = {0};
    int width = wh_padded_width(p->width);
    t->first = p->first + row;
    t->count = (int)wh_min(ROWS, p->count - row);
    for (int r = 0; r < t->count; r++) {
        float *x = rotated + r * width;
        load_padded(x, p->from_type, p->from + (row + r) * p->from_stride, p->width);
        for (int i = 0; has_anchor && i < width; i += VEC_LANES)
            vec_store(x + i, vec_load(x + i) - load_elements(WH_BF16, anchor + 2 * i, VEC_LANES));
        if (wh_formats[type].rotated) rotate_blocks(x, x, width, WH_ROTATED_BLOCK);
        largest[r] = largest_magnitude(x, width);
    }
    for (int r = 0; r < t->count; r++) {
        const float *x = rotated + r * width;
        float scale = quantize_row(type, x, width, largest[r], t->quants[r]);
        if (are_keys && isinf(scale)) scale = NAN; /* a score of -infinity would hide the key */
        memcpy(p->to + p->panel->scales_offset + (t->first + r) * sizeof scale, &scale,
               sizeof scale);
    }
}

VEC_INLINE void quantize_keys(wh_type type, const wh_packing *p) {
    if (p->panel->anchor_offset && p->first == 0 && p->count)
        choose_anchor(p, p->to + p->panel->anchor_offset);
    int pack = wh_formats[type].pack, steps = wh_padded_width(p->width) / pack,
        step_bytes = p->panel->step_bytes;
    quantized_tokens t;
    for (int row = 0; row < p->count; row += ROWS) {
        quantize_tokens(type, p, row, true, &t);
        for (int r = 0; r < t.count; r++) {
            char *to = p->to + (t.first + r) * sizeof(uint32_t);
            for (int step = 0; step < steps; step++, to += step_bytes) {
                uint32_t lane = pack_quants(pack, t.quants[r] + step * pack);
                memcpy(to, &lane, sizeof lane);
            }
        }
    }
}

VEC_INLINE void quantize_values(wh_type type, const wh_packing *p) {
    int width = wh_padded_width(p->width);
    quantized_tokens t;
    for (int row = 0; row < p->count; row += ROWS) {
        quantize_tokens(type, p, row, false, &t);
        for (int r = 0; r < t.count; r++) {
            char *step = p->to + (t.first + r) / wh_formats[type].pack * p->panel->step_bytes;
            wh_bit_field field = wh_depth_field(p->panel, t.first + r);
            for (int i = 0; i < width; i += VEC_LANES) {
                uvec others = (uvec)vec_load(step + 4 * i) & ~field.mask;
                vec_store(step + 4 * i,
                          (vec)(others | vec_load_u8(t.quants[r] + i) << field.shift));
            }
        }
    }
}

void KERNEL(quantize_tile)(const wh_packing *packing, bool are_keys) {
    if (are_keys) SPECIALIZE(EACH_INTEGER, packing->panel->type, quantize_keys, packing);
    else SPECIALIZE(EACH_INTEGER, packing->panel->type, quantize_values, packing);
}

VEC_INLINE void quantize_queries(wh_type type, const wh_attend_job *job) {
    const wh_head *head = job->head;
    int head_dim = head->head_dim, width = wh_padded_width(head_dim);
    _Alignas(WH_LINE) float rotated[ROWS * WH_MAX_DIM];
    float largest[ROWS];
    for (int first = 0; first < job->row_count; first += ROWS) {
        int rows = (int)wh_min(ROWS, job->row_count - first);
        for (int i = 0, r = first; i < rows; i++, r++) {
            float *query = (float *)(job->queries + r * wh_operand_bytes(head_dim, WH_F32));
            prefetch_query(job, r);
            load_padded(query, type, job->rows[r].query, head_dim);
            if (head->keys.rotated)
                rotate_blocks(rotated + i * width, query, width, WH_ROTATED_BLOCK);
            else memcpy(rotated + i * width, query, width * sizeof *query);
            largest[i] = largest_magnitude(rotated + i * width, width);
        }
        for (int i = 0, r = first; i < rows; i++, r++)
            job->params[r] = job->params[job->params_stride + r] =
                quantize_operand(rotated + i * width, width, largest[i], LARGEST_QUERY_QUANT,
                                 QUANT_BYTES, job->query_quants + r * query_quant_stride(head));
    }
}

void KERNEL(quantize_queries)(const wh_attend_job *job) {
    SPECIALIZE(EACH_FLOAT, job->head->query_type, quantize_queries, job);
}
