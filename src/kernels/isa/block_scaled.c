/* Attention's two products on rows in a block-scaled format (formats/formats.h).
 *
 * A tile becomes a panel of int8 quants, followed by f32 scales, [blocks][WH_TILE]. Each block is
 * then one integer product. For the keys, the queries are quantised by blocks too. A value's scale
 * changes along the sum, so it is multiplied into the softmax's weights before they are quantised.
 */
#include "kernels/isa/quants.h"
#include "kernels/isa/tiles.h"

enum { BLOCK = WH_SCALED_BLOCK, SCALE_BYTES = 2, CHUNK = 16 /* bytes of quants */ };

VEC_INLINE int block_bytes(wh_type type) { return (int)wh_row_bytes(type, BLOCK); }
VEC_INLINE int chunks_of(wh_type type) { return (block_bytes(type) - SCALE_BYTES) / CHUNK; }
VEC_INLINE int parts_of(wh_type type) { return 8 / wh_formats[type].bits; } /* quants in a byte */
VEC_INLINE int scales_offset(int width, int block) {
    return (width + block * (int)sizeof(float)) * WH_TILE;
}

/* ---- Making a panel ---- */

/* Whole vectors of rows, and the place of the first in the panel. */
typedef struct row_run {
    const char *from;
    int64_t stride;
    int count, width, first;
    char *panel;
    const char *prefetch; /* as in wh_packing */
} row_run;

/* Prefetches as many bytes as `blocks` blocks have. */
VEC_INLINE void prefetch_blocks(wh_type type, const char **at, int blocks) {
    UNROLLED_FOR (int byte = 0; byte < blocks * block_bytes(type); byte += WH_LINE)
        __builtin_prefetch(*at + byte);
    *at += blocks * block_bytes(type);
}

typedef uint16_t tile_scales[WH_MAX_DIM / BLOCK][WH_TILE];

VEC_INLINE void gather_scales(wh_type type, row_run run, tile_scales halves) {
    for (int block = 0; block < run.width / BLOCK; block++) {
        const char *from = run.from + block * block_bytes(type);
        for (int row = 0; row < run.count; row += 4)
            UNROLLED_FOR (int i = 0; i < 4; i++, from += run.stride)
                memcpy(&halves[block][row + i], from, SCALE_BYTES);
    }
}

VEC_INLINE void store_scales(row_run run, tile_scales halves, bool magnitudes) {
    for (int block = 0; block < run.width / BLOCK; block++) {
        float *to = (float *)(run.panel + scales_offset(run.width, block)) + run.first;
        for (int row = 0; row < run.count; row += VEC_LANES) {
            vec x = vec_load_f16(&halves[block][row]);
            /* The search for the largest weight would drop a NaN, but not an infinity. */
            if (magnitudes) x = vec_select(vec_abs(x) < INFINITY, vec_abs(x), vec_splat(INFINITY));
            vec_store(to + row, x);
        }
    }
}

/* Each row becomes a column of quants, plus 128. */
VEC_INLINE void pack_keys(wh_type type, row_run run) {
    enum { STEP_BYTES = 4 * WH_TILE, CHUNK_STEPS = CHUNK / 4 };
    for (int row = 0; row < run.count; row += VEC_LANES) {
        const char *from = run.from + row * run.stride + SCALE_BYTES;
        char *to = run.panel + 4 * (run.first + row);
        for (int i = 0; i < run.width;
             i += BLOCK, from += block_bytes(type), to += BLOCK * WH_TILE) {
            prefetch_blocks(type, &run.prefetch, VEC_LANES);
            UNROLLED_FOR (int chunk = 0; chunk < chunks_of(type); chunk++) {
                vec rows[4];
                UNROLLED_FOR (int r = 0; r < 4; r++)
                    rows[r] =
                        vec_load_blocks(from + chunk * CHUNK + r * run.stride, 4 * run.stride);
                UNROLLED_FOR (int step = 0; step < CHUNK_STEPS; step++) {
                    uvec lanes = (uvec)vec_transpose_four(rows, step);
                    UNROLLED_FOR (int part = 0; part < parts_of(type); part++)
                        vec_store(to + ((chunk + part) * CHUNK_STEPS + step) * STEP_BYTES,
                                  (vec)block_quants_plus_128(type, lanes, part));
                }
            }
        }
    }
}

/* Signed quants, from those plus 128, negated in the bytes where `negative` is 1. A -128, which
 * ggml never writes, becomes 127. */
VEC_INLINE vec with_sign(wh_type type, uvec plus_128, uint32_t negative) {
    typedef uint8_t bytes __attribute__((vector_size(VEC_BYTES)));
    if (wh_formats[type].bits < 8) {
        plus_128 = (plus_128 ^ negative * 255) + negative;
    } else if (__builtin_expect(negative != 0, 0)) {
        plus_128 ^= negative * 255;
        plus_128 += (uvec)((bytes)plus_128 != 255) & negative;
    }
    return (vec)(plus_128 ^ PLUS_128);
}

/* Each four rows become a step. The softmax's weights are unsigned, so the sign of a scale moves
 * into its quants. */
VEC_INLINE void pack_values(wh_type type, row_run run) {
    char *to = run.panel + run.first * run.width;
    for (int row = 0; row < run.count; row += 4) {
        const char *from = run.from + row * run.stride;
        for (int i = 0; i < run.width; i += BLOCK, from += block_bytes(type), to += 4 * BLOCK) {
            prefetch_blocks(type, &run.prefetch, 4);
            uint32_t negative = 0;
            UNROLLED_FOR (int r = 0; r < 4; r++)
                negative |= (uint32_t)(uint8_t)from[r * run.stride + 1] << 8 * r;
            negative = negative >> 7 & 0x01010101;
            UNROLLED_FOR (int byte = 0; byte < chunks_of(type) * CHUNK; byte += VEC_LANES) {
                uvec lanes = vec_load_four_rows(from + SCALE_BYTES + byte, run.stride);
                UNROLLED_FOR (int part = 0; part < parts_of(type); part++)
                    vec_store(to + 4 * (part * CHUNK + byte),
                              with_sign(type, block_quants_plus_128(type, lanes, part), negative));
            }
        }
    }
}

VEC_INLINE void pack_run(wh_type type, row_run run, bool are_keys) {
    tile_scales halves;
    gather_scales(type, run, halves);
    if (are_keys) pack_keys(type, run);
    else pack_values(type, run);
    store_scales(run, halves, !are_keys);
}

static void pack_any_run(wh_type type, const row_run *run, bool are_keys) {
    if (are_keys) SPECIALIZE(EACH_BLOCK_SCALED, type, pack_run, *run, true);
    else SPECIALIZE(EACH_BLOCK_SCALED, type, pack_run, *run, false);
}

void KERNEL(pack_blocks)(const wh_packing *p, bool are_keys) {
    int whole = p->count & -VEC_LANES;
    row_run run = {p->from,
                   p->from_stride,
                   whole,
                   p->width,
                   p->first,
                   p->to,
                   p->prefetch ? p->prefetch : p->to};
    pack_any_run(p->from_type, &run, are_keys);
    if (whole == p->count) return;
    char padded[VEC_LANES * (WH_MAX_DIM / BLOCK) * (BLOCK + SCALE_BYTES)];
    int64_t bytes = wh_row_bytes(p->from_type, p->width);
    memset(padded, 0, VEC_LANES * bytes);
    for (int row = whole; row < p->count; row++)
        memcpy(padded + (row - whole) * bytes, p->from + row * p->from_stride, bytes);
    run = (row_run){padded, bytes, VEC_LANES, p->width, p->first + whole, p->to, p->to};
    pack_any_run(p->from_type, &run, are_keys);
}

/* ---- The products ---- */

void KERNEL(quantize_query_blocks)(const wh_attend_job *job) {
    const wh_head *head = job->head;
    _Alignas(WH_LINE) float query[WH_MAX_DIM];
    for (int r = 0; r < job->row_count; r++) {
        prefetch_query(job, r);
        load_padded(query, head->query_type, job->rows[r].query, head->head_dim);
        char *quants = job->query_quants + r * query_quant_stride(head);
        for (int i = 0; i < head->head_dim; i += BLOCK)
            job->params[i / BLOCK * job->params_stride + r] =
                quantize_operand(query + i, BLOCK, largest_magnitude(query + i, BLOCK), INT8_MAX,
                                 QUANT_BYTES, quants + i * QUANT_BYTES);
    }
}

/* Each block's product prefetches its part of what the whole would. */
VEC_INLINE void multiply_part(wh_product *part, const wh_product *whole, int block, int blocks) {
    if (whole->prefetch.bytes) {
        part->prefetch = whole->prefetch;
        part->prefetch.bytes /= blocks;
        part->prefetch.start += block * part->prefetch.bytes;
    } else if (whole->scattered.count) {
        int count = whole->scattered.count, skipped = count * block / blocks;
        part->scattered = whole->scattered;
        part->scattered.first += skipped;
        part->scattered.count = count * (block + 1) / blocks - skipped;
    }
    KERNEL(multiply)(part);
}

void KERNEL(score_blocks)(const wh_attend_job *job, const wh_tile *tile, const wh_product *whole) {
    const wh_head *head = job->head;
    wh_panel panel = wh_panel_of(WH_INT8, BLOCK, WH_TILE);
    /* To the micro-kernel, a block of keys is like a group of a matrix's weights. */
    wh_product part = {.rows = tile->rows,
                       .columns = tile->count,
                       .depth = BLOCK,
                       .a_stride = query_quant_stride(head),
                       .panel = &panel,
                       .c = whole->c,
                       .c_stride = whole->c_stride,
                       .use = WH_FOR_KV_ROWS};
    for (int block = 0, blocks = head->head_dim / BLOCK; block < blocks; block++) {
        part.a = job->query_quants + tile->first_row * part.a_stride + block * BLOCK * QUANT_BYTES;
        part.b = whole->b + block * panel.bytes;
        part.params = job->params + block * job->params_stride + tile->first_row;
        part.column_scales = whole->b + scales_offset(head->head_dim, block);
        part.accumulate = block > 0;
        multiply_part(&part, whole, block, blocks);
    }
}

typedef struct weight_row {
    _Alignas(WH_LINE) char quants[WH_TILE * QUANT_BYTES];
    float scale;
} weight_row;

/* Quantises the weights of up to four rows, times the values' scales. An unseen value may have any
 * scale: its weight of 0 then gives 0 or NaN, and both become a quant of 0. */
VEC_INLINE void quantize_four(const float *weights, int rows, const char *value_scales,
                              weight_row out[4]) {
    enum { VECTORS = WH_TILE / VEC_LANES };
    vec scaled[4][VECTORS], most[4];
    UNROLLED_FOR (int r = 0; r < 4; r++) {
        const float *row = weights + wh_min(r, rows - 1) * WH_SCORE_STRIDE;
        most[r] = vec_splat(LEAST_LARGEST_WEIGHT);
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) {
            scaled[r][v] = vec_load(row + v * VEC_LANES) * vec_load(value_scales + v * VEC_BYTES);
            most[r] = vec_max(scaled[r][v], most[r]);
        }
    }
    vec scales = vec_reduce_four(false, most) * (1.0f / LARGEST_WEIGHT_QUANT),
        inverses = 1 / scales;
    UNROLLED_FOR (int r = 0; r < 4; r++) {
        out[r].scale = scales[r];
        UNROLLED_FOR (int v = 0; v < VECTORS; v++) scaled[r][v] *= inverses[r];
        UNROLLED_FOR (int v = 0; v < VECTORS; v += 4)
            store_weight_quants(out[r].quants + v * VEC_LANES * QUANT_BYTES, scaled[r] + v);
    }
}

void KERNEL(add_blocks)(const wh_product *whole) {
    weight_row weights[WH_JOB_ROWS];
    wh_panel panel = wh_panel_of(WH_INT8, WH_TILE, whole->columns);
    wh_product part = {.rows = whole->rows,
                       .columns = BLOCK,
                       .depth = whole->depth,
                       .a = weights->quants,
                       .a_stride = sizeof *weights,
                       .panel = &panel,
                       .c_stride = whole->c_stride,
                       .accumulate = whole->accumulate,
                       .use = WH_FOR_VALUES,
                       .row_scales = (const char *)&weights->scale};
    for (int block = 0, blocks = whole->columns / BLOCK; block < blocks; block++) {
        for (int r = 0; r < whole->rows; r += 4)
            quantize_four((const float *)whole->a + r * WH_SCORE_STRIDE, whole->rows - r,
                          whole->b + scales_offset(whole->columns, block), weights + r);
        part.b = whole->b + block * BLOCK * panel.lane_bytes;
        part.c = whole->c + block * BLOCK;
        multiply_part(&part, whole, block, blocks);
    }
}
