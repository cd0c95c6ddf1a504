/* Makes the sketch of a tile's keys, and estimates tiles' softmax weights from their sketches.
 * kernels/panel.h has the layout. */
#include "kernels/isa/exp2.h"
#include "kernels/isa/quants.h"
#include "kernels/isa/tiles.h"

/* ---- Making a sketch ---- */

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

/* Writes x's lane of each step, and returns its scale. The levels are a standard deviation apart,
 * which suits normal values. The scale makes x's estimated product with itself exact: the one with
 * the least error would shrink the highest scores, which are those that matter. */
static float quantize_key(const float *x, int width, char *lane) {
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
    for (int i = 0; i < width; i += WH_SKETCH_PACK, lane += WH_SKETCH_STEP_BYTES) {
        uint32_t parts[4];
        memcpy(parts, quants + i, sizeof parts);
        uint32_t packed = parts[0] | parts[1] << 2 | parts[2] << 4 | parts[3] << 6;
        memcpy(lane, &packed, sizeof packed);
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
        rotate_blocks(key, key, width, WH_ROTATED_BLOCK);
        scales[slot] = quantize_key(key, width, quants + 4 * slot);
    }
    float largest = largest_magnitude(scales, WH_TILE);
    for (int i = 0; i < WH_TILE; i += VEC_LANES)
        vec_store_u8(sketch + WH_SKETCH_SCALES + i,
                     (uvec)(vec_load(scales + i) * (UINT8_MAX / largest) + ROUNDER) & UINT8_MAX);
    if (isinf(largest)) largest = NAN; /* so is the tile's weight then, and it is always read */
    memcpy(sketch, &largest, sizeof largest);
}

/* ---- Scanning sketches ---- */

enum { SCAN_ROWS = 4, SCAN_VECTORS = VEC_REGISTERS / 8 };

/* Up to SCAN_ROWS of a job's rows. */
typedef struct scan_rows {
    const wh_head *head;
    const wh_row *rows;
    bool is_biased; /* by a softcap, ALiBi or a mask */
    const char *queries, *quants;
    int query_stride, quant_stride, width, quants_offset;
    const wh_quant_params *params;
    const float *shifts;
} scan_rows;

/* Each row's product with the tile's mean, in the row's lane. */
VEC_INLINE vec score_mean(int rows, const scan_rows *s, const char *sketch) {
    vec sums[SCAN_ROWS] = {{0}};
    for (int i = 0; i < s->width; i += VEC_LANES) {
        vec mean = load_elements(WH_BF16, sketch + WH_SKETCH_MEAN + 2 * i, VEC_LANES);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            sums[r] = vec_fma(vec_load(s->queries + r * s->query_stride + 4 * i), mean, sums[r]);
    }
    return vec_reduce_four(true, sums);
}

/* Adds one part of each lane of b, times 4 bytes of a query's quants. */
VEC_INLINE vec add_part(vec sum, vec query, uvec b, int part) {
#ifdef VEC_INT8_DOT
    return vec_dot_u8i8(sum, (vec)(b >> 2 * part & 0x03030303), query);
#else
    return vec_dot_i16(sum, query, (vec)(b >> (part / 2 * 2 + part % 2 * 8) & 0x00030003));
#endif
}

/* sums = the queries' quants . (the keys' quants - 1.5), for SCAN_VECTORS vectors of keys */
VEC_INLINE void multiply_quants(int rows, const scan_rows *s, const char *b, const char *ahead,
                                vec sums[][SCAN_VECTORS]) {
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++)
            sums[r][v] = (vec)((ivec){0} + (s->params[r].start >> 7) * 3 / 2);
    const char *a = s->quants;
    for (int depth = 0; depth < s->width; depth += WH_SKETCH_PACK) {
        UNROLLED_FOR (int at = 0; at < SCAN_VECTORS * VEC_BYTES; at += WH_LINE)
            __builtin_prefetch(ahead + at);
        UNROLLED_FOR (int part = 0; part < 4 * QUANT_BYTES; part++, a += 4)
            UNROLLED_FOR (int r = 0; r < rows; r++)
                UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++)
                    sums[r][v] = add_part(sums[r][v], vec_broadcast(a + r * s->quant_stride),
                                          (uvec)vec_load(b + v * VEC_BYTES), part);
        b += WH_SKETCH_STEP_BYTES, ahead += WH_SKETCH_STEP_BYTES;
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++) sums[r][v] = vec_settle(sums[r][v]);
}

/* scores has a vector to spare, which a mask may reach into. */
static void add_biases(const wh_head *head, const wh_row *row, float *scores, int start) {
    enum { KEYS = SCAN_VECTORS * VEC_LANES };
    vec_store(scores + KEYS, vec_splat(0));
    if (head->softcap != 0) KERNEL(cap)(head, scores, 0, KEYS);
    KERNEL(bias)(head, row, scores, start, start, start + KEYS);
}

VEC_INLINE vec weight_of(const wh_head *head, vec scores, float shift) {
    vec below = vec_fma(scores, vec_splat(-head->scale_log2), vec_splat(shift));
    return exp2_for_bytes(-vec_max(vec_splat(0), below));
}

/* Writes SCAN_ROWS weights of the tile at `start`, and prefetches the sketch `ahead`. */
VEC_INLINE void scan_tile(int rows, const scan_rows *s, int start, const char *sketch,
                          const char *ahead, float *weights) {
    for (int at = 0; at < s->quants_offset; at += WH_LINE) __builtin_prefetch(ahead + at);
    vec unit = vec_broadcast(sketch) * (1.0f / UINT8_MAX), means = score_mean(rows, s, sketch);
    vec totals[SCAN_ROWS] = {{0}};
    for (int key = 0; key < WH_TILE; key += SCAN_VECTORS * VEC_LANES) {
        vec sums[SCAN_ROWS][SCAN_VECTORS];
        int at = s->quants_offset + 4 * key;
        multiply_quants(rows, s, sketch + at, ahead + at, sums);
        UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++) {
            ivec bytes = (ivec)vec_load_u8(sketch + WH_SKETCH_SCALES + key + v * VEC_LANES);
            vec scales = __builtin_convertvector(bytes, vec) * unit;
            UNROLLED_FOR (int r = 0; r < rows; r++)
                sums[r][v] = vec_fma(__builtin_convertvector((ivec)sums[r][v], vec) * scales,
                                     vec_splat(s->params[r].scale), vec_splat(means[r]));
        }
        if (s->is_biased) {
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                vec scores[SCAN_VECTORS + 1];
                UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++) scores[v] = sums[r][v];
                add_biases(s->head, &s->rows[r], (float *)scores, start + key);
                UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++) sums[r][v] = scores[v];
            }
        }
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++)
                totals[r] += weight_of(s->head, sums[r][v], s->shifts[r]);
    }
    vec all = vec_reduce_four(true, totals);
    memcpy(weights, &all, SCAN_ROWS * sizeof *weights);
}

/* The sketch of the scan's index-th tile, or of its last. */
VEC_INLINE const char *sketch_at(const wh_scan *scan, int index) {
    int tile = scan->first + (int)wh_min(index, scan->count - 1) * scan->step;
    return wh_page_address(&scan->sketches, scan->sketches.pages[tile]);
}

VEC_INLINE void scan_tiles(int rows, scan_rows s, const wh_scan *scan, wh_range tiles, int ahead,
                           float *weights, int stride) {
    for (int t = tiles.begin; t < tiles.end; t++)
        scan_tile(rows, &s, (scan->first + t * scan->step) * WH_TILE, sketch_at(scan, t),
                  sketch_at(scan, t + ahead), weights + (int64_t)t * stride);
}

void KERNEL(scan)(const wh_attend_job *given, const wh_scan *scan) {
    enum { AHEAD_BYTES = 8192 };
    int ahead = (int)wh_ceil_div(AHEAD_BYTES, scan->sketches.page_stride);
    for (int t = 0; t < ahead && t < scan->count; t++)
        for (int at = 0; at < scan->sketches.page_stride; at += WH_LINE)
            __builtin_prefetch(sketch_at(scan, t) + at);
    wh_head head = *given->head;
    wh_attend_job job = *given;
    head.keys.rotated = true, job.head = &head;
    KERNEL(quantize_queries)(&job);
    bool is_biased = head.softcap != 0 || job.rows->mask;
    for (int r = 0; r < job.row_count; r++) is_biased |= job.rows[r].slope != 0;

    /* With more rows than one pass takes, the passes go over a few tiles at a time. */
    int stride = wh_scan_stride(job.row_count), run = stride > SCAN_ROWS ? ahead : scan->count;
    for (int t = 0; t < scan->count; t += run) {
        wh_range tiles = {t, (int)wh_min(t + run, scan->count)};
        for (int r = 0; r < job.row_count; r += SCAN_ROWS) {
            scan_rows s = {.head = &head,
                           .rows = job.rows + r,
                           .is_biased = is_biased,
                           .query_stride = wh_operand_bytes(head.head_dim, WH_F32),
                           .quant_stride = query_quant_stride(&head),
                           .width = wh_padded_width(head.head_dim),
                           .quants_offset = wh_sketch_quants_offset(head.head_dim),
                           .params = job.params + r,
                           .shifts = scan->shifts + r};
            s.queries = job.queries + r * s.query_stride;
            s.quants = job.query_quants + r * s.quant_stride;
            UNROLLED_FOR (int rows = 1; rows <= SCAN_ROWS; rows++)
                if (rows == wh_min(job.row_count - r, SCAN_ROWS))
                    scan_tiles(rows, s, scan, tiles, ahead, scan->weights + r, stride);
        }
    }
}
