/* out = softmax(Q K^T) V for one job, a segment at a time. */
#include <math.h>

#include "kernels/isa/elements.h"

/* The job's keys within one segment. */
typedef struct segment {
    int start;      /* the segment's fixed position */
    int begin, end; /* begin is a tile's first key */
} segment;

/* One tile of a segment, and the run of rows that holds all those that see any of it. */
typedef struct tile {
    int start, count; /* keys */
    int first_row, rows;
} tile;

static tile tile_at(const wh_job *job, int start, bool every_row) {
    int end = (int)wh_min(start + WH_TILE, job->end), first = 0, last = job->row_count - 1;
    const wh_row *rows = job->rows;
    while (!every_row && first < last && (rows[first].end <= start || rows[first].begin >= end))
        first++;
    while (!every_row && first < last && (rows[last].end <= start || rows[last].begin >= end))
        last--;
    return (tile){start, end - start, first, last + 1 - first};
}

static const char *address_of(const wh_tiles *tiles, int key) {
    return tiles->data + (tiles->pages ? tiles->pages[key / WH_TILE] : key) * tiles->stride;
}

/* The memory of the tile at `start`, if it is in one piece. */
static wh_span span_of(const wh_job *job, bool values, int start) {
    if (start >= job->end) return (wh_span){0};
    const wh_tiles *tiles = values ? &job->values : &job->keys;
    const wh_panel *panel = values ? &job->head->values : &job->head->keys;
    if (tiles->pages) return (wh_span){address_of(tiles, start), panel->bytes};
    int width = values ? job->head->value_dim : job->head->head_dim;
    if (tiles->stride != width * wh_type_bytes(panel->type)) return (wh_span){0};
    return (wh_span){address_of(tiles, start), wh_min(WH_TILE, job->end - start) * tiles->stride};
}

/* What is read after the tile at `start`: a segment's keys, then its values, then the next's. */
static wh_span span_after(const wh_job *job, segment s, bool values, int start) {
    if (start + WH_TILE < s.end) return span_of(job, values, start + WH_TILE);
    return span_of(job, !values, values ? s.end : s.begin);
}

/* A tile's panel: in its page, or packed from the caller's rows into the job's scratch memory. */
static const char *panel_of(const wh_job *job, bool values, tile t, wh_span *prefetch) {
    const wh_tiles *tiles = values ? &job->values : &job->keys;
    const wh_panel *panel = values ? &job->head->values : &job->head->keys;
    if (tiles->pages) return address_of(tiles, t.start);
    wh_packing packing = {
        .from = address_of(tiles, t.start),
        .from_type = panel->type,
        .from_stride = tiles->stride,
        .count = t.count,
        .width = values ? job->head->value_dim : job->head->head_dim,
        .to = job->tile,
        .panel = panel,
    };
    /* With few rows most of the time is spent packing, so that is where to prefetch. */
    if (!prefetch->bytes) {
        packing.ahead = WH_TILE * tiles->stride;
    } else if (t.rows <= 6) {
        packing.ahead = (intptr_t)prefetch->start - (intptr_t)packing.from;
        prefetch->bytes = 0;
    }
    if (values) KERNEL(pack_depths)(&packing);
    else KERNEL(pack_columns)(&packing);
    return job->tile;
}

/* scores = Q K^T */
static void score_tile(const wh_job *job, segment s, tile t) {
    const wh_head *head = job->head;
    int query_bytes = wh_operand_bytes(head->head_dim, head->operand_type);
    wh_product product = {
        .rows = t.rows,
        .columns = t.count,
        .depth = head->head_dim,
        .a = job->queries + t.first_row * query_bytes,
        .a_type = head->operand_type,
        .a_stride = query_bytes,
        .panel = &head->keys,
        .c = job->scores + t.first_row * WH_SCORE_STRIDE + (t.start - s.start),
        .c_stride = WH_SCORE_STRIDE,
        .prefetch = span_after(job, s, false, t.start),
    };
    product.b = panel_of(job, false, t, &product.prefetch);
    KERNEL(multiply)(&product);
}

/* states += weights V */
static void add_values(const wh_job *job, segment s, tile t, const char *values, wh_span prefetch,
                       float *states) {
    const wh_head *head = job->head;
    int state_floats = wh_state_floats(head->value_dim);
    const char *weights = (const char *)(job->scores + t.first_row * WH_SCORE_STRIDE);
    KERNEL(multiply)
    (&(wh_product){
        .rows = t.rows,
        .columns = head->value_dim,
        .depth = t.count,
        .a = weights + (t.start - s.start) * wh_type_bytes(head->operand_type),
        .a_type = head->operand_type,
        .a_stride = WH_SCORE_STRIDE * sizeof(float),
        .b = values,
        .panel = &head->values,
        .c = states + t.first_row * state_floats + WH_STATE_VALUES,
        .c_stride = state_floats,
        .accumulate = t.start > s.begin,
        .prefetch = prefetch,
    });
}

static bool has_nan(const float *x, int count) {
    vec zeros = vec_splat(0);
    for (int i = 0; i < count; i += VEC_LANES)
        zeros = vec_fma(load_elements(WH_F32, x + i, count - i), vec_splat(0), zeros);
    return isnan(vec_sum_of(zeros));
}

/* A key that a row does not see has weight 0, but 0 times NaN or infinity is NaN. This redoes one
 * row's sum on copies of the tiles from which such values are erased. */
static void redo_values(const wh_job *job, segment s, int row, float *states) {
    static const float zeros[WH_MAX_DIM];
    const wh_panel *panel = &job->head->values;
    wh_packing eraser = {.from = (const char *)zeros,
                         .from_type = WH_F32,
                         .count = 1,
                         .width = job->head->value_dim,
                         .to = job->tile,
                         .panel = panel,
                         .preserve = true};
    for (int start = s.begin; start < s.end; start += WH_TILE) {
        tile t = {start, (int)wh_min(WH_TILE, s.end - start), row, 1};
        memmove(job->tile, panel_of(job, true, t, &(wh_span){0}), panel->bytes);
        for (int key = start; key < start + WH_TILE; key++) {
            eraser.first = key - start;
            if (key < job->rows[row].begin || key >= job->rows[row].end)
                KERNEL(pack_depths)(&eraser);
        }
        add_values(job, s, t, job->tile, (wh_span){0}, states);
    }
}

static void attend_segment(const wh_job *job, int index, float *states) {
    const wh_head *head = job->head;
    int state_floats = wh_state_floats(head->value_dim);
    segment s = {.start = index * WH_SEGMENT};
    s.begin = (int)wh_max(s.start, job->begin / WH_TILE * WH_TILE);
    s.end = (int)wh_min(s.start + WH_SEGMENT, job->end);
    int read_end = (int)wh_round_up(s.end, head->values.pack);

    for (int start = s.begin; start < s.end; start += WH_TILE)
        score_tile(job, s, tile_at(job, start, false));

    for (int r = 0; r < job->row_count; r++) {
        int begin = (int)wh_max(job->rows[r].begin, s.begin) - s.start;
        int end = (int)wh_min(job->rows[r].end, s.end) - s.start;
        KERNEL(softmax)
        (head, job->scores + r * WH_SCORE_STRIDE, begin, end, read_end - s.start,
         states + r * state_floats);
    }

    for (int start = s.begin; start < s.end; start += WH_TILE) {
        tile t = tile_at(job, start, start == s.begin); /* the first tile starts every row's sum */
        wh_span prefetch = span_after(job, s, true, start);
        const char *values = panel_of(job, true, t, &prefetch);
        add_values(job, s, t, values, prefetch, states);
    }

    for (int r = 0; r < job->row_count; r++) {
        const float *state = states + r * state_floats;
        bool saw_all = job->rows[r].begin <= s.begin && job->rows[r].end >= read_end;
        if (!saw_all && state[WH_STATE_SUM] > 0 &&
            has_nan(state + WH_STATE_VALUES, head->value_dim))
            redo_values(job, s, r, states);
    }
}

static void attend_node(const wh_job *job, int begin, int end, float *states, float *spare) {
    if (end - begin == 1) {
        attend_segment(job, begin, states);
        return;
    }
    int split = wh_tree_split(begin, end), state_floats = wh_state_floats(job->head->value_dim);
    attend_node(job, begin, split, states, spare);
    attend_node(job, split, end, spare, spare + job->row_count * state_floats);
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
    int query_bytes = wh_operand_bytes(head->head_dim, head->operand_type);
    for (int r = 0; r < job->row_count; r++) {
        char *query = job->queries + r * query_bytes;
        KERNEL(convert)
        (query, head->operand_type, job->rows[r].query, head->query_type, head->head_dim);
        memset(query + head->head_dim * wh_type_bytes(head->operand_type), 0, sizeof(float));
    }
    attend_node(job, job->begin / WH_SEGMENT, (job->end - 1) / WH_SEGMENT + 1, job->states,
                job->spare);
}
