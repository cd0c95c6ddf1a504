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

/* A tile's keys are stored as differences from its first. Subtracting it doubles the variance of a
 * channel without a bias, which int8 is fine enough to feel, so int8 keeps only the outliers. */
static void choose_anchor(const wh_packing *p, char *to) {
    _Alignas(WH_LINE) float key[WH_MAX_DIM];
    _Alignas(WH_LINE) uint16_t anchor[WH_MAX_DIM];
    int width = p->width, padded = load_padded(key, p->from_type, p->from, width);
    KERNEL(convert)(anchor, WH_BF16, key, WH_F32, padded);
    bool outliers_only = p->panel->type == WH_INT8 && width > 2;
    for (int i = 0; i < width; i += VEC_LANES) {
        vec size = absolute(vec_load(key + i));
        ivec dwarfed = {0};
        for (int j = 0; outliers_only && j < width; j++)
            dwarfed -= WH_OUTLIER_MEDIANS * fabsf(key[j]) < size;
        uvec bits = vec_load_u16(anchor + i);
        ivec kept = (bits & 0x7f80) != 0x7f80; /* finite */
        if (outliers_only) kept &= 2 * dwarfed > width;
        vec_store_u16(anchor + i, bits & (uvec)kept);
    }
    memcpy(to, anchor, padded * sizeof *anchor);
}

/* Finding a row's largest size is a long chain, so a few are found before any is needed. */
enum { ROWS = 4 };

/* A few tokens on their way into a tile. */
typedef struct tokens {
    _Alignas(WH_LINE) uint8_t codes[ROWS][WH_MAX_DIM];
    int first, count; /* in the tile */
} tokens;

/* Encodes the rows from `row` on, less the anchor if there is one, and stores their scales. */
static void encode_tokens(const wh_packing *p, int row, const char *anchor, tokens *t) {
    _Alignas(WH_LINE) float rotated[ROWS * WH_MAX_DIM];
    float largest[ROWS] = {0};
    int width = wh_coded_width(p->width);
    t->first = p->first + row;
    t->count = (int)wh_min(ROWS, p->count - row);
    for (int r = 0; r < t->count; r++) {
        float *x = rotated + r * width;
        load_padded(x, p->from_type, p->from + (row + r) * p->from_stride, p->width);
        for (int i = 0; anchor && i < width; i += VEC_LANES)
            vec_store(x + i, vec_load(x + i) - load_elements(WH_BF16, anchor + 2 * i, VEC_LANES));
        hadamard(x, width);
        largest[r] = largest_size(x, width);
    }
    for (int r = 0; r < t->count; r++) {
        const float *x = rotated + r * width;
        float scale = p->panel->type == WH_INT8 ? encode_int8(x, width, largest[r], t->codes[r])
                                                : encode_int4(x, width, largest[r], t->codes[r]);
        if (anchor && isinf(scale)) scale = NAN; /* a score of -infinity would hide the key */
        memcpy(p->to + p->panel->scales_offset + (t->first + r) * sizeof scale, &scale,
               sizeof scale);
    }
}

void KERNEL(encode_keys)(const wh_packing *p) {
    char *anchor = p->to + p->panel->anchor_offset;
    if (p->first == 0 && p->count) choose_anchor(p, anchor);
    int steps = wh_coded_width(p->width) / p->panel->pack, step_bytes = p->panel->step_bytes;
    bool nibbles = p->panel->type == WH_INT4;
    tokens t;
    for (int row = 0; row < p->count; row += ROWS) {
        encode_tokens(p, row, anchor, &t);
        for (int r = 0; r < t.count; r++) {
            char *to = p->to + (t.first + r) * sizeof(uint32_t);
            const uint8_t *codes = t.codes[r];
            for (int step = 0; step < steps; step++, to += step_bytes, codes += nibbles ? 8 : 4) {
                uint32_t word, high = 0;
                memcpy(&word, codes, sizeof word);
                if (nibbles) memcpy(&high, codes + 4, sizeof high);
                word |= high << 4;
                memcpy(to, &word, sizeof word);
            }
        }
    }
}

void KERNEL(encode_values)(const wh_packing *p) {
    int width = wh_coded_width(p->width);
    tokens t;
    for (int row = 0; row < p->count; row += ROWS) {
        encode_tokens(p, row, NULL, &t);
        for (int r = 0; r < t.count; r++) {
            char *step = p->to + (t.first + r) / p->panel->pack * p->panel->step_bytes;
            wh_bit_field field = wh_depth_field(p->panel, t.first + r);
            for (int i = 0; i < width; i += VEC_LANES) {
                uvec others = (uvec)vec_load(step + 4 * i) & ~field.mask;
                vec_store(step + 4 * i, (vec)(others | vec_load_u8(t.codes[r] + i) << field.shift));
            }
        }
    }
}

VEC_INLINE void encode_queries(wh_type type, const wh_attend_job *job) {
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

void KERNEL(encode_queries)(const wh_attend_job *job) {
    if (job->head->query_type == WH_BF16) encode_queries(WH_BF16, job);
    else if (job->head->query_type == WH_F16) encode_queries(WH_F16, job);
    else encode_queries(WH_F32, job);
}
