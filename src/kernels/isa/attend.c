/* out = softmax(Q K^T) V for one job, a segment at a time. */
#include <math.h>

#include "kernels/isa/elements.h"

/* One tile of a segment, and the run of rows that holds all those that see any of it. */
typedef struct tile {
    int start, count; /* keys */
    int first_row, rows;
} tile;

VEC_INLINE tile tile_at(const wh_job *job, int start, bool every_row) {
    int end = (int)wh_min(start + WH_TILE, job->end), first = 0, last = job->row_count - 1;
    const wh_row *rows = job->rows;
    while (!every_row && first < last && (rows[first].end <= start || rows[first].begin >= end))
        first++;
    while (!every_row && first < last && (rows[last].end <= start || rows[last].begin >= end))
        last--;
    return (tile){start, end - start, first, last + 1 - first};
}

static wh_segment segment_at(const wh_job *job, int key) {
    int start = key & -WH_SEGMENT;
    return (wh_segment){start, (int)wh_max(start, job->begin & -WH_TILE),
                        (int)wh_min(start + WH_SEGMENT, job->end)};
}

enum { LOOKAHEAD_BYTES = 16384 };

/* The prefetcher's place in the order of reading: a segment's keys, its values, the next one's
 * keys. */
typedef struct lookahead {
    bool values;
    int start;
} lookahead;

/* The memory of the next tile not yet prefetched. */
VEC_INLINE wh_span look_ahead(const wh_job *job, lookahead *next) {
    if (next->start >= job->end) return (wh_span){0};
    const wh_tiles *tiles = next->values ? &job->values : &job->keys;
    const wh_panel *panel = next->values ? &job->head->values : &job->head->keys;
    wh_span span = {wh_tile_address(tiles, next->start), panel->bytes,
                    next->start + WH_TILE < job->end};
    if (tiles->pages) {
        const int32_t *page = tiles->pages + next->start / WH_TILE;
        span.continues = span.continues && tiles->slab_shift && page[1] == page[0] + 1;
    } else {
        int width = next->values ? job->head->value_dim : job->head->head_dim;
        bool in_one_piece = tiles->stride == width * wh_type_bytes(panel->type);
        span.bytes = in_one_piece ? wh_min(WH_TILE, job->end - next->start) * tiles->stride : 0;
    }
    wh_segment s = segment_at(job, next->start);
    next->start += WH_TILE;
    if (next->start >= s.end) *next = (lookahead){!next->values, next->values ? s.end : s.begin};
    return span;
}

/* A tile's panel: in its page, or packed from the caller's rows into the job's scratch memory. */
VEC_INLINE const char *panel_of(const wh_job *job, bool values, tile t, wh_span *prefetch) {
    const wh_tiles *tiles = values ? &job->values : &job->keys;
    const wh_panel *panel = values ? &job->head->values : &job->head->keys;
    if (tiles->pages) return wh_tile_address(tiles, t.start);
    wh_packing packing = {
        .from = wh_tile_address(tiles, t.start),
        .from_type = panel->type,
        .from_stride = tiles->stride,
        .count = t.count,
        .width = values ? job->head->value_dim : job->head->head_dim,
        .to = job->tile,
        .panel = panel,
    };
    /* With few rows most of the time is spent packing, so that is where to prefetch. */
    if (t.rows <= 6 || !prefetch->bytes) {
        packing.ahead = prefetch->start ? (intptr_t)prefetch->start - (intptr_t)packing.from : 0;
        prefetch->bytes = 0;
    }
    if (values) KERNEL(pack_depths)(&packing);
    else KERNEL(pack_columns)(&packing);
    return job->tile;
}

/* scores = Q K^T */
static void score(const wh_job *job, wh_segment s, lookahead *next) {
    const wh_head *head = job->head;
    wh_product product = {.depth = head->head_dim,
                          .a_type = head->operand_type,
                          .a_stride = wh_operand_bytes(head->head_dim, head->operand_type),
                          .panel = &head->keys,
                          .c_stride = WH_SCORE_STRIDE};
    for (int start = s.begin; start < s.end; start += WH_TILE) {
        tile t = tile_at(job, start, false);
        product.rows = t.rows;
        product.columns = t.count;
        product.prefetch = look_ahead(job, next);
        product.a = job->queries + t.first_row * product.a_stride;
        product.b = panel_of(job, false, t, &product.prefetch);
        product.c = job->scores + t.first_row * WH_SCORE_STRIDE + (start - s.start);
        KERNEL(multiply)(&product);
    }
}

static wh_product value_product(const wh_head *head) {
    return (wh_product){.columns = head->value_dim,
                        .a_type = head->operand_type,
                        .a_stride = WH_SCORE_STRIDE * sizeof(float),
                        .panel = &head->values,
                        .c_stride = wh_state_floats(head->value_dim)};
}

/* states += weights V, for the tile in product->b. */
VEC_INLINE void add_values(const wh_job *job, wh_segment s, tile t, wh_product *product,
                           float *states) {
    product->rows = t.rows;
    product->depth = t.count;
    product->a = (const char *)(job->scores + t.first_row * WH_SCORE_STRIDE) +
                 (t.start - s.start) * wh_type_bytes(product->a_type);
    product->c = states + t.first_row * product->c_stride + WH_STATE_VALUES;
    product->accumulate = t.start > s.begin;
    KERNEL(multiply)(product);
}

static bool has_nan(const float *x, int count) {
    vec zeros = vec_splat(0);
    for (int i = 0; i < count; i += VEC_LANES)
        zeros = vec_fma(load_elements(WH_F32, x + i, count - i), vec_splat(0), zeros);
    return isnan(vec_sum_of(zeros));
}

/* A key that a row does not see has weight 0, but 0 times NaN or infinity is NaN. This redoes one
 * row's sum on copies of the tiles from which such values are erased. */
static void redo_values(const wh_job *job, wh_segment s, int row, float *states) {
    static const float zeros[WH_MAX_DIM];
    const wh_panel *panel = &job->head->values;
    wh_packing eraser = {.from = (const char *)zeros,
                         .from_type = WH_F32,
                         .count = 1,
                         .width = job->head->value_dim,
                         .to = job->tile,
                         .panel = panel,
                         .preserve = true};
    wh_product product = value_product(job->head);
    product.b = job->tile;
    for (int start = s.begin; start < s.end; start += WH_TILE) {
        tile t = {start, (int)wh_min(WH_TILE, s.end - start), row, 1};
        memmove(job->tile, panel_of(job, true, t, &(wh_span){0}), panel->bytes);
        for (int key = start; key < start + WH_TILE; key++) {
            eraser.first = key - start;
            if (key < job->rows[row].begin || key >= job->rows[row].end)
                KERNEL(pack_depths)(&eraser);
        }
        add_values(job, s, t, &product, states);
    }
}

static void attend_segment(const wh_job *job, wh_segment s, lookahead *next, float *states) {
    const wh_head *head = job->head;
    int state_floats = wh_state_floats(head->value_dim);
    int read_end = (int)wh_round_up(s.end, head->values.pack);

    score(job, s, next);

    KERNEL(softmax)(job, s, states);
    wh_product product = value_product(head);

    for (int start = s.begin; start < s.end; start += WH_TILE) {
        tile t = tile_at(job, start, start == s.begin); /* the first tile starts every row's sum */
        product.prefetch = look_ahead(job, next);
        product.b = panel_of(job, true, t, &product.prefetch);
        add_values(job, s, t, &product, states);
    }

    for (int r = 0; r < job->row_count; r++) {
        const float *state = states + r * state_floats;
        bool saw_all = job->rows[r].begin <= s.begin && job->rows[r].end >= read_end;
        if (!saw_all && state[WH_STATE_SUM] > 0 &&
            has_nan(state + WH_STATE_VALUES, head->value_dim))
            redo_values(job, s, r, states);
    }
}

static void attend_node(const wh_job *job, int begin, int end, lookahead *next, float *states,
                        float *spare) {
    if (end - begin == 1) {
        attend_segment(job, segment_at(job, begin * WH_SEGMENT), next, states);
        return;
    }
    int split = wh_tree_split(begin, end), state_floats = wh_state_floats(job->head->value_dim);
    attend_node(job, begin, split, next, states, spare);
    attend_node(job, split, end, next, spare, spare + job->row_count * state_floats);
    for (int r = 0; r < job->row_count; r++)
        KERNEL(fold)(job->head, states + r * state_floats, spare + r * state_floats);
}

void KERNEL(attend)(const wh_job *job) {
    const wh_head *head = job->head;
    if (job->begin >= job->end) {
        for (int r = 0; r < job->row_count; r++)
            job->states[r * wh_state_floats(head->value_dim) + WH_STATE_SUM] = 0;
        return;
    }
    lookahead next = {false, job->begin & -WH_TILE};
    for (int64_t bytes = 0; bytes < LOOKAHEAD_BYTES; bytes += head->keys.bytes)
        look_ahead(job, &next);
    int query_bytes = wh_operand_bytes(head->head_dim, head->operand_type);
    for (int r = 0; r < job->row_count; r++) {
        char *query = job->queries + r * query_bytes;
        KERNEL(convert)
        (query, head->operand_type, job->rows[r].query, head->query_type, head->head_dim);
        memset(query + head->head_dim * wh_type_bytes(head->operand_type), 0, sizeof(float));
    }
    attend_node(job, job->begin / WH_SEGMENT, (job->end - 1) / WH_SEGMENT + 1, &next, job->states,
                job->spare);
}
