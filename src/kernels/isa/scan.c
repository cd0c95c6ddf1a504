/* Estimates tiles' softmax weights from their sketches.
 *
 * Four bits of a sketch are two depths of a key, so their product with a query is one of 16
 * numbers. A byte shuffle looks that up for a whole vector of keys. The numbers are bytes, and are
 * added as bytes over a chunk of depths, which costs far less precision than the sketch has lost
 * already. */
#include "kernels/scan.h"
#include "kernels/isa/quants.h"

enum { CHUNK = 64, TABLE_BYTES = 16, LINE_VECTORS = WH_TILE / VEC_BYTES };

#define ERROR_OVER_SCALE 0.325f /* the deviation of a quant's error, for normal values */
#define LARGE_ERROR 3.0f        /* the deviation of an exponent of 2 */

/* Attention is flat if, as exponents of 2, no tile's mean score is this far from the first tile's,
 * and no key is so long that its scores could have this deviation. Unit normal data is within both.
 */
#define FLAT_GAP 2.0f
#define FLAT_DEVIATION 4.0f

typedef uint8_t bvec __attribute__((vector_size(VEC_BYTES)));

/* [width / 2][WH_SCAN_ROWS][TABLE_BYTES] */
VEC_INLINE char *tables_of(wh_scan_queries *run, int width) {
    return run->data + WH_SCAN_ROWS * width * sizeof(float);
}

/* ---- The queries ---- */

/* What a table's 1 stands for, so that a chunk's sum fits in a byte, with a half for each rounding.
 */
static float table_scale(const float *rotated, int width) {
    float largest = SMALLEST;
    for (int chunk = 0; chunk < width; chunk += CHUNK) {
        vec sum = {0};
        for (int i = chunk; i < chunk + CHUNK && i < width; i += VEC_LANES)
            sum += vec_abs(vec_load(rotated + i));
        largest = fmaxf(largest, 1.5f * vec_sum_of(sum));
    }
    return largest / (INT8_MAX - CHUNK / 4.0f);
}

static void make_tables(wh_scan_queries *run, int r, int width) {
    _Alignas(WH_LINE) float rotated[WH_MAX_DIM];
    rotate_blocks(rotated, (float *)run->data + r * width, width, WH_SKETCH_ROTATED);
    float scale = table_scale(rotated, width);
    run->scales[r] = scale / UINT8_MAX;
    char *table = tables_of(run, width) + r * TABLE_BYTES;
    for (int depth = 0; depth < width; depth += 2, table += WH_SCAN_ROWS * TABLE_BYTES) {
        UNROLLED_FOR (int i = 0; i < TABLE_BYTES; i += VEC_LANES) {
            ivec quants = vec_lane_numbers() + i;
            vec first = (__builtin_convertvector(quants & 3, vec) - 1.5f) / scale;
            vec second = (__builtin_convertvector(quants >> 2, vec) - 1.5f) / scale;
            vec_store_u8(table + i,
                         (uvec)(first * rotated[depth] + second * rotated[depth + 1] + ROUNDER));
        }
    }
}

void KERNEL(make_scan_tables)(const wh_scan *scan) {
    int width = wh_padded_width(scan->head->head_dim);
    for (int r = 0; r < scan->row_count; r++)
        make_tables(wh_scan_run(scan->queries, width, r / WH_SCAN_ROWS), r % WH_SCAN_ROWS, width);
}

/* Returns the query's norm. */
static float load_query(const wh_head *head, const wh_row *row, float *query) {
    int width = load_padded(query, head->query_type, row->query, head->head_dim);
    vec squares = {0};
    for (int i = 0; i < width; i += VEC_LANES) {
        vec_store(query + i, vec_load(query + i) * head->scale_log2);
        squares = vec_fma(vec_load(query + i), vec_load(query + i), squares);
    }
    return sqrtf(vec_sum_of(squares));
}

/* ---- One run of rows against one tile ---- */

typedef struct scan_pass {
    const wh_head *head;
    const wh_row *rows;
    wh_scan_queries *run;
    int width, quants_offset;
    bool is_biased; /* by a softcap, ALiBi or a mask */
} scan_pass;

/* Each row's products with the keys' quants, over one chunk, plus 128. */
typedef uint8_t chunk_sums[WH_SCAN_ROWS][WH_TILE];

/* Each row's product with the tile's mean, in the row's lane. */
VEC_INLINE vec score_mean(int rows, scan_pass p, const char *sketch) {
    const float *queries = (const float *)p.run->data;
    vec sums[WH_SCAN_ROWS] = {{0}};
    for (int i = 0; i < p.width; i += VEC_LANES) {
        vec mean = load_elements(WH_BF16, sketch + WH_SKETCH_MEAN + 2 * i, VEC_LANES);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            sums[r] = vec_fma(vec_load(queries + r * p.width + i), mean, sums[r]);
    }
    return vec_reduce_four(true, sums);
}

/* It prefetches as much from `ahead` as it reads from `quants`. */
VEC_INLINE void look_up(int rows, scan_pass p, const char *quants, const char *ahead,
                        chunk_sums *out) {
    const char *tables = tables_of(p.run, p.width);
    for (int depth = 0; depth < p.width; out++) {
        bvec sums[WH_SCAN_ROWS][LINE_VECTORS];
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < LINE_VECTORS; v++) sums[r][v] = (bvec){0} + 128;
        do {
            __builtin_prefetch(ahead);
            UNROLLED_FOR (int half = 0; half < 2; half++, tables += WH_SCAN_ROWS * TABLE_BYTES) {
                vec nibbles[LINE_VECTORS];
                UNROLLED_FOR (int v = 0; v < LINE_VECTORS; v++)
                    nibbles[v] =
                        (vec)((uvec)vec_load(quants + v * VEC_BYTES) >> 4 * half & 0x0f0f0f0f);
                UNROLLED_FOR (int r = 0; r < rows; r++) {
                    vec table = vec_load_block(tables + r * TABLE_BYTES);
                    UNROLLED_FOR (int v = 0; v < LINE_VECTORS; v++)
                        sums[r][v] += (bvec)vec_shuffle_bytes(table, nibbles[v]);
                }
            }
            quants += WH_TILE, ahead += WH_TILE, depth += 4;
        } while (depth % CHUNK && depth < p.width);
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < LINE_VECTORS; v++)
                vec_store((*out)[r] + v * VEC_BYTES, (vec)sums[r][v]);
    }
}

/* A row's products with a vector of keys' quants, times those keys' scales. */
VEC_INLINE vec load_products(int chunks, const uint8_t *sums, const float *scales) {
    ivec sum = (ivec)vec_load_u8(sums) - 128 * chunks;
    for (int chunk = 1; chunk < chunks; chunk++)
        sum += (ivec)vec_load_u8(sums + chunk * sizeof(chunk_sums));
    return __builtin_convertvector(sum, vec) * vec_load(scales);
}

/* x + 127 in fixed point has the bits of a float that is 2^x, or up to 6% more. */
VEC_INLINE vec to_fixed_point(vec x) {
    return vec_fma(x, vec_splat(0x1p23f), vec_splat(127 * 0x1p23f));
}

/* That float, for x from -100 to WH_SCAN_HIGHEST. Outside it is the nearer end's, or for NaN the
 * lower's. */
VEC_INLINE vec power_of(vec fixed) {
    fixed = vec_max(fixed, vec_splat((127 - 100) * 0x1p23f));
    fixed = vec_min(fixed, vec_splat((127 + WH_SCAN_HIGHEST) * 0x1p23f));
    return (vec) __builtin_convertvector(fixed, ivec);
}

/* Row r's weights, summed over each lane's keys. An exponent is scale * product + mean - shift. */
VEC_INLINE vec weigh(int chunks, scan_pass p, int r, const uint8_t *sums, const float *key_scales,
                     float scale, float mean) {
    vec factor = vec_splat(scale * 0x1p23f),
        addend = to_fixed_point(vec_splat(mean - p.run->shifts[r]));
    vec total = {0};
    UNROLLED_FOR (int first = 0; first < WH_TILE; first += 4 * VEC_LANES) {
        vec x[4]; /* side by side, since each is a long chain */
        UNROLLED_FOR (int v = 0, key = first; v < 4; v++, key += VEC_LANES)
            x[v] = vec_settle(load_products(chunks, sums + key, key_scales + key));
        UNROLLED_FOR (int v = 0; v < 4; v++) x[v] = vec_fma(x[v], factor, addend);
        UNROLLED_FOR (int v = 0; v < 4; v++) x[v] = vec_settle(power_of(x[v]));
        total += (x[0] + x[1]) + (x[2] + x[3]);
    }
    return total;
}

/* The same with the row's softcap, ALiBi and mask, for the tile at `start`. */
static vec weigh_biased(int chunks, scan_pass p, int r, const uint8_t *sums,
                        const float *key_scales, float scale, float mean, int start) {
    float scores[WH_TILE + VEC_LANES] = {0}; /* a mask may reach into the last vector */
    float scale_log2 = p.head->scale_log2;
    for (int key = 0; key < WH_TILE; key += VEC_LANES)
        vec_store(scores + key,
                  load_products(chunks, sums + key, key_scales + key) * (scale / scale_log2) +
                      mean / scale_log2);
    if (p.head->softcap != 0) KERNEL(cap)(p.head, scores, 0, WH_TILE);
    KERNEL(bias)(p.head, &p.rows[r], scores, start, start, start + WH_TILE);
    vec total = {0};
    for (int key = 0; key < WH_TILE; key += VEC_LANES)
        total += power_of(to_fixed_point(vec_load(scores + key) * scale_log2 - p.run->shifts[r]));
    return total;
}

/* A key's estimated exponent has a normal error, which grows with the scores. This is the log2 of
 * the mean of 2^error, or four deviations if that is less. */
VEC_INLINE vec excess(vec deviation) {
    return deviation * vec_min(deviation * (float)(M_LN2 / 2), vec_splat(4));
}

/* The highest estimates tend to be too high. Once the errors are large, a low one may also hide a
 * key that outweighs all the others. */
VEC_INLINE void store_range(vec estimate, vec deviation, wh_tile_weights *weights) {
    vec beyond = vec_max(deviation - LARGE_ERROR, vec_splat(0));
    vec least = estimate * power_of(to_fixed_point(-excess(deviation)));
    vec most = estimate * power_of(to_fixed_point(excess(beyond)));
    memcpy(&weights->least, &least, sizeof weights->least);
    memcpy(&weights->most, &most, sizeof weights->most);
}

/* Weighs the tile at `start`, and prefetches the sketch `ahead`. */
VEC_INLINE void scan_tile(int rows, scan_pass p, int start, const char *sketch, const char *ahead,
                          wh_tile_weights *weights) {
    _Alignas(WH_LINE) chunk_sums sums[WH_MAX_DIM / CHUNK];
    _Alignas(WH_LINE) float key_scales[WH_TILE], means[VEC_LANES];
    prefetch_bytes(ahead, p.quants_offset);
    vec_store(means, score_mean(rows, p, sketch));
    look_up(rows, p, sketch + p.quants_offset, ahead + p.quants_offset, sums);
    UNROLLED_FOR (int key = 0; key < WH_TILE; key += VEC_LANES)
        vec_store(key_scales + key,
                  __builtin_convertvector((ivec)vec_load_u8(sketch + WH_SKETCH_SCALES + key), vec));
    float largest;
    memcpy(&largest, sketch, sizeof largest);
    vec totals[WH_SCAN_ROWS] = {{0}};
    int chunks = (p.width + CHUNK - 1) / CHUNK;
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        float scale = p.run->scales[r] * largest;
        const uint8_t *own = (const uint8_t *)sums + r * WH_TILE;
        totals[r] = p.is_biased
                        ? weigh_biased(chunks, p, r, own, key_scales, scale, means[r], start)
                    : chunks == 1 ? weigh(1, p, r, own, key_scales, scale, means[r])
                    : chunks == 2 ? weigh(2, p, r, own, key_scales, scale, means[r])
                                  : weigh(chunks, p, r, own, key_scales, scale, means[r]);
    }
    vec estimate =
        vec_reduce_four(true, totals) + (vec_load(means) + largest) * 0; /* keeps a NaN */
    store_range(estimate, vec_load_block(&p.run->norms) * largest * ERROR_OVER_SCALE, weights);
}

/* ---- The loops around it ---- */

/* The sketch of the scan's index-th tile, or of its last. */
VEC_INLINE const char *sketch_at(const wh_scan *scan, int index) {
    int tile = scan->first + (int)wh_min(index, scan->count - 1);
    return wh_page_address(&scan->sketches, scan->sketches.pages[tile]);
}

VEC_INLINE scan_pass pass_of(const wh_scan *scan, int run, bool is_biased) {
    int width = wh_padded_width(scan->head->head_dim);
    return (scan_pass){
        scan->head, scan->rows + run * WH_SCAN_ROWS, wh_scan_run(scan->queries, width, run),
        width,      wh_sketch_quants_offset(width),  is_biased};
}

void KERNEL(begin_scan)(const wh_scan *scan) {
    for (int run = 0; run < wh_scan_runs(scan->row_count); run++) {
        scan_pass p = pass_of(scan, run, false);
        memset(p.run, 0, sizeof *p.run + WH_SCAN_ROWS * p.width * sizeof(float));
        for (int r = 0; r < WH_SCAN_ROWS && run * WH_SCAN_ROWS + r < scan->row_count; r++)
            p.run->norms[r] = load_query(p.head, &p.rows[r], (float *)p.run->data + r * p.width);
        vec means = score_mean(WH_SCAN_ROWS, p, sketch_at(scan, 0));
        memcpy(&p.run->first_means, &means, sizeof p.run->first_means);
    }
}

bool KERNEL(is_flat)(const wh_scan *scan) {
    enum { AHEAD = 8 };
    ivec even = ~(ivec){0};
    int header_bytes = wh_sketch_quants_offset(scan->head->head_dim);
    for (int t = -AHEAD; t < scan->count; t++) {
        const char *ahead = sketch_at(scan, t + AHEAD);
        __builtin_prefetch(ahead);
        prefetch_bytes(ahead + WH_SKETCH_MEAN, header_bytes - WH_SKETCH_MEAN);
        for (int run = 0; t >= 0 && run < wh_scan_runs(scan->row_count); run++) {
            const char *sketch = sketch_at(scan, t);
            scan_pass p = pass_of(scan, run, false);
            vec gap = score_mean(WH_SCAN_ROWS, p, sketch) - vec_load_block(&p.run->first_means);
            even &= (vec_abs(gap) < FLAT_GAP) &
                    (vec_load_block(&p.run->norms) * vec_broadcast(sketch) < FLAT_DEVIATION);
        }
    }
    return even[0] & even[1] & even[2] & even[3];
}

VEC_INLINE void scan_tiles(int rows, bool is_biased, const wh_scan *scan, int run, wh_range tiles,
                           int ahead) {
    scan_pass p = pass_of(scan, run, is_biased);
    int runs = wh_scan_runs(scan->row_count);
    for (int t = tiles.begin; t < tiles.end; t++)
        scan_tile(rows, p, (scan->first + t) * WH_TILE, sketch_at(scan, t),
                  sketch_at(scan, t + ahead), scan->weights + (int64_t)t * runs + run);
}

void KERNEL(scan)(const wh_scan *scan) {
    enum { AHEAD_BYTES = 4096 };
    int ahead = (int)wh_ceil_div(AHEAD_BYTES, scan->sketches.page_stride);
    for (int t = 0; t < ahead && t < scan->count; t++)
        prefetch_bytes(sketch_at(scan, t), (int)scan->sketches.page_stride);
    bool is_biased = scan->head->softcap != 0 || scan->rows->mask;
    for (int r = 0; r < scan->row_count; r++) is_biased |= scan->rows[r].slope != 0;

    /* Several runs take turns, so that each sketch comes from memory once. */
    int runs = wh_scan_runs(scan->row_count), turn = runs > 1 ? 1 : scan->count;
    for (int t = 0; t < scan->count; t += turn) {
        for (int run = 0; run < runs; run++) {
            int own = (int)wh_min(scan->row_count - run * WH_SCAN_ROWS, WH_SCAN_ROWS);
            wh_range tiles = {t, t + turn};
            UNROLLED_FOR (int rows = 1; rows <= WH_SCAN_ROWS; rows++)
                if (rows == own) scan_tiles(rows, is_biased, scan, run, tiles, ahead);
        }
    }
}
