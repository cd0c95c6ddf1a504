/* out = softmax(Q K^T) V for one job, a segment at a time. */
#include <math.h>

#include "kernels/isa/elements.h"
#include "kernels/isa/tiles.h"

VEC_INLINE bool misses(const wh_row *row, int begin, int end) {
    return row->end <= begin || row->begin >= end;
}

VEC_INLINE wh_tile tile_at(const wh_job *job, int start, bool every_row) {
    int end = (int)wh_min(start + WH_TILE, job->end), first = 0, last = job->row_count - 1;
    while (!every_row && first < last && misses(&job->rows[first], start, end)) first++;
    while (!every_row && first < last && misses(&job->rows[last], start, end)) last--;
    return (wh_tile){start, end - start, first, last + 1 - first};
}

/* scores = Q K^T */
static void score(const wh_job *job, wh_segment s, lookahead *next) {
    const wh_head *head = job->head;
    wh_product product = {.depth = head->head_dim,
                          .a_type = head->query_operand,
                          .a_stride = wh_operand_bytes(head->head_dim, head->query_operand),
                          .panel = &head->keys,
                          .c_stride = WH_SCORE_STRIDE};
    for (int start = s.begin; start < s.end; start += WH_TILE) {
        wh_tile t = tile_at(job, start, false);
        product.rows = t.rows;
        product.columns = t.count;
        product.prefetch = look_ahead(job, next, start);
        product.a = job->queries + t.first_row * product.a_stride;
        product.b = read_tile(job, false, t, &product.prefetch);
        product.c = job->scores + t.first_row * WH_SCORE_STRIDE + (start - s.start);
        KERNEL(multiply)(&product);
    }
}

static wh_product value_product(const wh_head *head) {
    return (wh_product){.columns = head->value_dim,
                        .a_type = head->weight_operand,
                        .a_stride = WH_SCORE_STRIDE * sizeof(float),
                        .panel = &head->values,
                        .c_stride = wh_state_floats(head->value_dim)};
}

/* states += weights V, for the tile in product->b. */
VEC_INLINE void add_tile(const wh_job *job, wh_segment s, wh_tile t, wh_product *product,
                         float *states) {
    product->rows = t.rows;
    product->depth = t.count;
    product->a = (const char *)(job->scores + t.first_row * WH_SCORE_STRIDE) +
                 (t.start - s.start) * wh_type_bytes(product->a_type);
    product->c = states + t.first_row * product->c_stride + WH_STATE_VALUES;
    product->accumulate = t.start > s.begin;
    KERNEL(multiply)(product);
}

/* states = weights V */
static void add_values(const wh_job *job, wh_segment s, lookahead *next, float *states) {
    wh_product product = value_product(job->head);
    for (int start = s.begin; start < s.end; start += WH_TILE) {
        wh_tile t = tile_at(job, start, start == s.begin); /* the first starts every row's sum */
        product.prefetch = look_ahead(job, next, -WH_TILE);
        product.b = read_tile(job, true, t, &product.prefetch);
        add_tile(job, s, t, &product, states);
    }
}

static bool all_finite(const float *x, int count) {
    vec zeros = vec_splat(0);
    for (int i = 0; i < count; i += VEC_LANES)
        zeros = vec_fma(load_elements(WH_F32, x + i, count - i), vec_splat(0), zeros);
    return vec_sum_of(zeros) == 0;
}

/* A key that a row does not see has weight 0, but 0 times NaN or infinity is NaN. Where that may
 * have happened, this redoes the row's sum on copies of the tiles without those values. */
static void redo_if_poisoned(const wh_job *job, wh_segment s, int r, float *states) {
    const wh_head *head = job->head;
    const wh_row *row = &job->rows[r];
    const float *state = states + r * wh_state_floats(head->value_dim);
    bool saw_all = !row->mask && row->begin <= s.begin && row->end >= s.end + s.end % 2;
    if (saw_all || !(state[WH_STATE_SUM] > 0) ||
        all_finite(state + WH_STATE_VALUES, head->value_dim))
        return;
    wh_product product = value_product(head);
    product.b = job->tile;
    for (int start = s.begin; start < s.end; start += WH_TILE) {
        wh_tile t = {start, (int)wh_min(WH_TILE, s.end - start), r, 1};
        int steps = (int)wh_ceil_div(t.count, head->values.pack);
        memmove(job->tile, read_tile(job, true, t, &(wh_span){0}),
                (size_t)steps * head->values.step_bytes);
        for (int i = 0, key = start; i < steps * head->values.pack; i++, key++)
            if (misses(row, key, key + 1) || KERNEL(hides)(head, row, key, key + 1))
                wh_erase_depths(&head->values, job->tile, i, i + 1);
        add_tile(job, s, t, &product, states);
    }
}

static void attend_segment(const wh_job *job, wh_segment s, lookahead *next, float *states) {
    score(job, s, next);
    KERNEL(softmax)(job, s, states);
    add_values(job, s, next, states);
    for (int r = 0; r < job->row_count; r++) redo_if_poisoned(job, s, r, states);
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

/* Narrows each row past the whole tiles that its mask hides, and finds the keys that any row sees.
 */
static void find_keys(wh_job *job) {
    job->begin = INT32_MAX;
    job->end = 0;
    wh_row given = {0};
    for (wh_row *row = job->rows; row < job->rows + job->row_count; row++) {
        if (row->mask && row->mask == given.mask && row->mask_begin == given.mask_begin &&
            row->begin == given.begin && row->end == given.end) {
            row->begin = row[-1].begin;
            row->end = row[-1].end;
        } else if (row->mask) {
            given = *row;
            KERNEL(trim)(job->head, row);
        }
        if (row->begin >= row->end) continue;
        job->begin = (int)wh_min(job->begin, row->begin);
        job->end = (int)wh_max(job->end, row->end);
    }
}

static void load_queries(const wh_job *job) {
    const wh_head *head = job->head;
    wh_type type = head->query_operand;
    for (int r = 0; r < job->row_count; r++) {
        char *query = job->queries + r * wh_operand_bytes(head->head_dim, type);
        KERNEL(convert)(query, type, job->rows[r].query, head->query_type, head->head_dim);
        memset(query + head->head_dim * wh_type_bytes(type), 0, sizeof(float));
    }
}

void KERNEL(attend)(wh_job *job) {
    find_keys(job);
    if (job->begin >= job->end) {
        for (int r = 0; r < job->row_count; r++)
            job->states[r * wh_state_floats(job->head->value_dim) + WH_STATE_SUM] = 0;
        return;
    }
    lookahead next = start_lookahead(job);
    load_queries(job);
    attend_node(job, job->begin / WH_SEGMENT, (job->end - 1) / WH_SEGMENT + 1, &next, job->states,
                job->spare);
}
