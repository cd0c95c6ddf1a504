/* Makes the sketch of a tile's keys, and estimates tiles' softmax weights from their sketches.
 * kernels/panel.h has the layout. */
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
        rotate_blocks(key, key, width, WH_SKETCH_ROTATED);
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

#define LARGE_ERROR 3.0f        /* the deviation of an exponent of 2 */
#define ERROR_OVER_SCALE 0.325f /* the deviation of a quant's error, for normal values */

enum {
    SCAN_ROWS = WH_SCAN_ROWS,
    SCAN_VECTORS = VEC_REGISTERS / 8,
    SCAN_KEYS = SCAN_VECTORS * VEC_LANES
};

/* Up to SCAN_ROWS of a job's rows. A query's product with a key, times scale_log2, is
 * query . mean + scale * the key's scale * (start + quants . the key's quants). */
typedef struct scan_rows {
    const wh_head *head;
    const wh_row *rows;
    bool is_biased; /* by a softcap, ALiBi or a mask */
    int width, quants_offset;
    float *queries;          /* [rows][width] */
    char *quants;            /* [width / 4][SCAN_ROWS][4] */
    wh_quant_params *params; /* [rows]; the offset is minus the shift */
    float norms[VEC_LANES];  /* of the queries, times scale_log2 */
} scan_rows;

/* The quants are few enough that a sum of every other product fits in an int16. Returns the
 * row's norm. */
static float load_scan_row(const scan_rows *s, int r, float shift) {
    _Alignas(WH_LINE) float rotated[WH_MAX_DIM];
    const wh_head *head = s->head;
    float *query = s->queries + r * s->width;
    load_padded(query, head->query_type, s->rows[r].query, head->head_dim);
    for (int i = 0; i < s->width; i += VEC_LANES)
        vec_store(query + i, vec_load(query + i) * head->scale_log2);
    rotate_blocks(rotated, query, s->width, WH_SKETCH_ROTATED);
    float scale = largest_magnitude(rotated, s->width) /
                  (float)wh_min(INT8_MAX, INT16_MAX / (3 * s->width / 2));
    vec total = {0}, squares = {0};
    for (int i = 0; i < s->width; i += VEC_LANES) {
        vec quants = vec_load(rotated + i) * (1 / scale) + ROUNDER;
        char bytes[VEC_LANES];
        vec_store_u8(bytes, (uvec)quants);
        UNROLLED_FOR (int at = 0; at < VEC_LANES; at += 4)
            memcpy(s->quants + (i + at) * SCAN_ROWS + 4 * r, bytes + at, 4);
        total += quants - ROUNDER;
        squares = vec_fma(vec_load(query + i), vec_load(query + i), squares);
    }
    int32_t start = isfinite(scale) ? (int32_t)(-1.5f * vec_sum_of(total)) : 0;
    s->params[r] = (wh_quant_params){scale / UINT8_MAX, -shift, start};
    return sqrtf(vec_sum_of(squares));
}

/* Each row's product with the tile's mean, in the row's lane. */
VEC_INLINE vec score_mean(int rows, const scan_rows *s, const char *sketch) {
    vec sums[SCAN_ROWS] = {{0}};
    for (int i = 0; i < s->width; i += VEC_LANES) {
        vec mean = load_elements(WH_BF16, sketch + WH_SKETCH_MEAN + 2 * i, VEC_LANES);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            sums[r] = vec_fma(vec_load(s->queries + r * s->width + i), mean, sums[r]);
    }
    return vec_reduce_four(true, sums);
}

#ifdef VEC_INT8_DOT
VEC_INLINE vec add_products(vec sum, vec keys, vec query) { return vec_dot_u8i8(sum, keys, query); }
VEC_INLINE ivec total_of(vec sum, int32_t start) { return (ivec)sum + start; }
#else
VEC_INLINE vec add_products(vec sum, vec keys, vec query) {
    return vec_dot_to_i16(sum, keys, query);
}
VEC_INLINE ivec total_of(vec sum, int32_t start) {
    return (ivec)vec_dot_i16((vec)((ivec){0} + start), sum, (vec)((hvec){0} + 1));
}
#endif

/* sums += the queries' quants . those of SCAN_KEYS keys */
VEC_INLINE void multiply_quants(int rows, const scan_rows *s, const char *b, const char *ahead,
                                vec sums[][SCAN_VECTORS]) {
    const char *a = s->quants, *end = a + s->width * SCAN_ROWS;
    for (; a < end; b += WH_SKETCH_STEP_BYTES, ahead += WH_SKETCH_STEP_BYTES) {
        UNROLLED_FOR (int at = 0; at < SCAN_VECTORS * VEC_BYTES; at += WH_LINE)
            __builtin_prefetch(ahead + at);
        UNROLLED_FOR (int part = 0; part < 4; part++, a += 4 * SCAN_ROWS) {
            vec keys[SCAN_VECTORS];
            UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++)
                keys[v] = (vec)((uvec)vec_load(b + v * VEC_BYTES) >> 2 * part & 0x03030303);
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                vec query = vec_broadcast(a + 4 * r);
                UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++)
                    sums[r][v] = add_products(sums[r][v], keys[v], query);
            }
        }
    }
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++) sums[r][v] = vec_settle(sums[r][v]);
}

/* Applies a row's softcap and biases to the exponents of SCAN_KEYS keys, and then its shift. */
static void add_biases(const scan_rows *s, int r, int start, vec *exponents) {
    const wh_head *head = s->head;
    float scores[SCAN_KEYS + VEC_LANES] = {0}; /* a mask may reach into the next vector */
    UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++)
        vec_store(scores + v * VEC_LANES, exponents[v] / head->scale_log2);
    if (head->softcap != 0) KERNEL(cap)(head, scores, 0, SCAN_KEYS);
    KERNEL(bias)(head, &s->rows[r], scores, start, start, start + SCAN_KEYS);
    UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++)
        exponents[v] = vec_load(scores + v * VEC_LANES) * head->scale_log2 + s->params[r].offset;
}

VEC_INLINE vec vec_min(vec a, vec b) { return -vec_max(-a, -b); }

/* 2^x or up to 6% more, for x from -100 to WH_SCAN_HIGHEST. Outside it is the nearer end's, and for
 * NaN the lower. x + 127 in fixed point has the bits of such a float. */
VEC_INLINE vec rough_exp2(vec x) {
    vec fixed =
        vec_max(vec_fma(x, vec_splat(0x1p23f), vec_splat(127 * 0x1p23f)), vec_splat(27 * 0x1p23f));
    return (vec) __builtin_convertvector(
        vec_min(fixed, vec_splat((127 + WH_SCAN_HIGHEST) * 0x1p23f)), ivec);
}

/* A key's estimated exponent has a normal error, which grows with the scores. This is the log2 of
 * the mean of 2^error, or four deviations if that is less. */
VEC_INLINE vec excess(vec deviation) {
    return deviation * vec_min(deviation * (float)(M_LN2 / 2), vec_splat(4));
}

/* The highest estimates tend to be too high. Once the errors are large, a low one may also hide a
 * key that outweighs all the others. */
VEC_INLINE void store_range(vec estimate, vec deviation, wh_tile_weights *weights) {
    vec least = estimate * rough_exp2(-excess(deviation));
    vec most = estimate * rough_exp2(excess(vec_max(deviation - LARGE_ERROR, vec_splat(0))));
    memcpy(&weights->least, &least, sizeof weights->least);
    memcpy(&weights->most, &most, sizeof weights->most);
}

/* Writes SCAN_ROWS weights of the tile at `start`, and prefetches the sketch `ahead`. */
VEC_INLINE void scan_tile(int rows, bool is_biased, const scan_rows *s, int start,
                          const char *sketch, const char *ahead, wh_tile_weights *weights) {
    for (int at = 0; at < s->quants_offset; at += WH_LINE) __builtin_prefetch(ahead + at);
    float largest, scales[SCAN_ROWS], offsets[SCAN_ROWS];
    memcpy(&largest, sketch, sizeof largest);
    vec means = score_mean(rows, s, sketch), totals[SCAN_ROWS] = {{0}};
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        scales[r] = s->params[r].scale * largest;
        offsets[r] = is_biased ? means[r] : means[r] + s->params[r].offset;
    }
    for (int key = 0; key < WH_TILE; key += SCAN_KEYS) {
        vec sums[SCAN_ROWS][SCAN_VECTORS] = {{{0}}}, key_scales[SCAN_VECTORS];
        int at = s->quants_offset + 4 * key;
        multiply_quants(rows, s, sketch + at, ahead + at, sums);
        UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++)
            key_scales[v] = __builtin_convertvector(
                (ivec)vec_load_u8(sketch + WH_SKETCH_SCALES + key + v * VEC_LANES), vec);
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            vec x[SCAN_VECTORS];
            UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++)
                x[v] =
                    vec_fma(__builtin_convertvector(total_of(sums[r][v], s->params[r].start), vec) *
                                key_scales[v],
                            vec_splat(scales[r]), vec_splat(offsets[r]));
            if (is_biased) add_biases(s, r, start + key, x);
            UNROLLED_FOR (int v = 0; v < SCAN_VECTORS; v++) totals[r] += rough_exp2(x[v]);
        }
    }
    vec all = vec_reduce_four(true, totals) + (means * largest) * 0; /* which brings a NaN back */
    store_range(all, vec_load(s->norms) * (largest * ERROR_OVER_SCALE), weights);
}

/* The sketch of the scan's index-th tile, or of its last. */
VEC_INLINE const char *sketch_at(const wh_scan *scan, int index) {
    int tile = scan->first + (int)wh_min(index, scan->count - 1) * scan->step;
    return wh_page_address(&scan->sketches, scan->sketches.pages[tile]);
}

VEC_INLINE void scan_tiles(int rows, bool is_biased, scan_rows s, const wh_scan *scan,
                           wh_range tiles, int ahead, wh_tile_weights *weights, int stride) {
    for (int t = tiles.begin; t < tiles.end; t++)
        scan_tile(rows, is_biased, &s, (scan->first + t * scan->step) * WH_TILE, sketch_at(scan, t),
                  sketch_at(scan, t + ahead), weights + (int64_t)t * stride);
}

/* The job's rows from r on, in its scratch memory. */
static scan_rows rows_from(const wh_attend_job *job, int r) {
    int width = wh_padded_width(job->head->head_dim);
    scan_rows s = {.head = job->head,
                   .rows = job->rows + r,
                   .is_biased = job->head->softcap != 0 || job->rows->mask,
                   .width = width,
                   .quants_offset = wh_sketch_quants_offset(width),
                   .queries = (float *)job->queries + r * width,
                   .quants = job->query_quants + r * width,
                   .params = job->params + r};
    for (int i = r; i < r + SCAN_ROWS && i < job->row_count; i++)
        s.is_biased |= job->rows[i].slope != 0;
    return s;
}

void KERNEL(scan)(const wh_attend_job *job, const wh_scan *scan) {
    enum { AHEAD_BYTES = 4096 };
    int ahead = (int)wh_ceil_div(AHEAD_BYTES, scan->sketches.page_stride);
    for (int t = 0; t < ahead && t < scan->count; t++)
        for (int at = 0; at < scan->sketches.page_stride; at += WH_LINE)
            __builtin_prefetch(sketch_at(scan, t) + at);
    float norms[WH_JOB_ROWS] = {0};
    for (int r = 0; r < job->row_count; r++) {
        scan_rows s = rows_from(job, r - r % SCAN_ROWS);
        norms[r] = load_scan_row(&s, r % SCAN_ROWS, scan->shifts[r]);
    }
    /* With more rows than one pass takes, the passes go over a few tiles at a time. */
    int stride = wh_scan_stride(job->row_count), run = stride > 1 ? ahead : scan->count;
    for (int t = 0; t < scan->count; t += run) {
        wh_range tiles = {t, (int)wh_min(t + run, scan->count)};
        for (int r = 0; r < job->row_count; r += SCAN_ROWS) {
            scan_rows s = rows_from(job, r);
            memcpy(s.norms, norms + r, SCAN_ROWS * sizeof *norms);
            UNROLLED_FOR (int rows = 1; rows <= SCAN_ROWS; rows++) {
                if (rows != wh_min(job->row_count - r, SCAN_ROWS)) continue;
                if (s.is_biased)
                    scan_tiles(rows, true, s, scan, tiles, ahead, scan->weights + r / SCAN_ROWS,
                               stride);
                else
                    scan_tiles(rows, false, s, scan, tiles, ahead, scan->weights + r / SCAN_ROWS,
                               stride);
            }
        }
    }
}
