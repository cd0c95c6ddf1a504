/* Finds the queries that read lists of keys, and sizes their work and memory. */
#include "attention/lists.h"

/* Heads want different tiles, so a sparse list serves only this many. A latent tile costs more to
 * read, since it must be turned into values. */
enum { SPARSE_ROWS = 16, LATENT_WIDTH = 512, SPARSE_LATENT_ROWS = 64 };

enum { PARTS_A_THREAD = 6 }; /* lists differ in length, so threads take them in small parts */

static wh_status check_selection(const wh_selection *s) {
    WH_TRY(wh_check_range("the selection's width", s->width, 0, WH_MAX_TOKENS));
    WH_TRY(wh_check_range("the selection's key_block", s->key_block, 0, WH_MAX_TOKENS));
    WH_TRY(wh_check_range("the selection's query_block", s->query_block, 0, WH_MAX_TOKENS));
    if (s->width && !s->indices) return WH_FAIL(WH_INVALID, "the selection has no indices");
    int64_t bytes, strides[] = {s->batch_stride, s->head_stride, s->block_stride};
    for (size_t i = 0; i < WH_COUNT(strides); i++)
        WH_TRY(wh_stride_bytes("the selection", strides[i], 0, WH_F32, &bytes));
    return WH_OK;
}

wh_status wh_check_lists(const wh_attention_desc *desc) {
    if (!(desc->sparse >= 0 && desc->sparse < 1))
        return WH_FAIL(WH_INVALID, "sparse is %g; it must be at least 0 and below 1", desc->sparse);
    if (desc->selection && desc->sparse > 0)
        return WH_FAIL(WH_INVALID, "a call takes either a selection or sparse, not both");
    if (desc->device && (desc->selection || desc->sparse > 0))
        return WH_FAIL(WH_UNSUPPORTED, "a GPU takes neither a selection nor sparse");
    return desc->selection ? check_selection(desc->selection) : WH_OK;
}

/* The shape of the lists and of their readers. */
static wh_list_plan shape_of(const wh_plan *plan) {
    const wh_attention_desc *desc = &plan->desc;
    wh_list_plan l = {.selection = {.width = WH_MAX_TOKENS, .key_block = WH_TILE}};
    wh_selection *s = &l.selection;
    if (desc->selection) *s = *desc->selection;
    int most_queries = 1;
    for (int b = 0; b < desc->batch; b++)
        most_queries = (int)wh_max(most_queries, plan->members[b].queries);
    s->key_block = (int)wh_max(s->key_block, 1);
    s->batch_stride = wh_resolve_stride(s->batch_stride, 0);
    s->head_stride = wh_resolve_stride(s->head_stride, 0);
    s->block_stride = wh_resolve_stride(s->block_stride, s->width);
    s->query_block =
        s->block_stride ? (int)wh_min(wh_max(s->query_block, 1), most_queries) : most_queries;
    l.list_heads = s->per_query_head && s->head_stride ? 1 : plan->heads_per_kv;
    int most_rows = desc->selection                  ? WH_JOB_ROWS
                    : desc->head_dim >= LATENT_WIDTH ? SPARSE_LATENT_ROWS
                                                     : SPARSE_ROWS;
    int64_t block_rows = (int64_t)s->query_block * l.list_heads;
    l.runs = (int)wh_ceil_div(block_rows, most_rows);
    l.rows = (int)wh_ceil_div(block_rows, l.runs);
    /* A longer list repeats an index, and one more is enough to find which. */
    l.capacity = (int)wh_min(s->width, wh_ceil_div(plan->most_keys, s->key_block) + 1);
    return l;
}

static int keys_of(const wh_plan *plan, const wh_member *member, int query) {
    wh_range seen = wh_keys_seen(plan, member, query, query);
    return (int)wh_max(seen.end - seen.begin, 0);
}

/* The member's first query that has a list. Adds the keys of those that were meant to have one. */
static int first_listed(const wh_plan *plan, const wh_member *member, int64_t *dense_keys) {
    const wh_attention_desc *desc = &plan->desc;
    if (desc->selection) return 0;
    int64_t from = desc->sparse_from ? (int64_t)desc->sparse_from[member->sequence] - member->offset
                   : member->queries == 1 ? 0
                                          : member->queries;
    int query = (int)wh_min(wh_max(from, 0), member->queries);
    for (int keys;
         query < member->queries && (keys = keys_of(plan, member, query)) < WH_SPARSE_MIN_KEYS;
         query++)
        *dense_keys += (int64_t)keys * desc->heads;
    return query;
}

/* Counts the readers, and records the sequences if there is memory for them. */
static void list_sequences(const wh_plan *plan, wh_list_plan *l) {
    l->readers = l->dense_keys = 0;
    for (int b = 0; b < plan->desc.batch; b++) {
        const wh_member *member = &plan->members[b];
        int first = first_listed(plan, member, &l->dense_keys);
        int blocks = (int)wh_ceil_div(member->queries - first, l->selection.query_block);
        if (l->sequences)
            l->sequences[b] = (wh_listed_sequence){*member, first, blocks, l->readers};
        l->readers += (int64_t)blocks * (plan->desc.heads / l->list_heads) * l->runs;
    }
}

static void divide(const wh_plan *plan, wh_list_plan *l) {
    const wh_attention_desc *desc = &plan->desc;
    int keys = (int)wh_min((int64_t)l->capacity * l->selection.key_block, plan->most_keys);
    int segments = keys / WH_SEGMENT + 1;
    double cost = (double)l->readers * keys * (double)wh_max(l->rows, WH_READ_ROWS) *
                  (desc->head_dim + desc->value_dim);
    l->threads = wh_threads_for(plan, cost / 2);
    l->parts = 1;
    if (l->threads > 1 && l->readers)
        l->parts =
            (int)wh_min(wh_ceil_div((int64_t)PARTS_A_THREAD * l->threads, l->readers), segments);
    l->job = wh_lay_out_job(desc, l->rows, segments + 1);
    l->table_entries = plan->desc.selection ? (int)wh_max(keys, l->capacity) : l->capacity;
    l->table_offset = wh_carve(&l->job.bytes, l->table_entries, 2 * sizeof(int32_t));
}

/* The wh_list_plan itself comes first. */
static size_t lay_out(const wh_plan *plan, wh_list_plan *l, char *memory) {
    wh_carver c = {memory};
    int64_t workers = l->parts > 1 ? l->threads : wh_min(l->threads, l->readers);
    int64_t lists = l->parts > 1 ? l->readers : workers;
    size_t runs = plan->desc.selection ? 0 : wh_scan_runs(l->rows);
    size_t state_bytes = wh_state_floats(plan->desc.value_dim) * sizeof(float);
    size_t states = l->parts > 1 ? (size_t)l->parts * l->rows : 0;
    wh_take(&c, 1, sizeof *l);
    l->sequences = wh_take(&c, plan->desc.batch, sizeof *l->sequences);
    l->lists = wh_take(&c, lists, sizeof *l->lists);
    for (int64_t i = 0; i < lists; i++) {
        wh_list uncounted, *list = memory ? &l->lists[i] : &uncounted;
        list->indices = wh_take(&c, l->capacity, sizeof *list->indices);
        list->states = wh_take(&c, states, state_bytes);
        list->kept_states = wh_take(&c, runs * WH_SCAN_ROWS, state_bytes);
        list->queries = wh_take(&c, runs, wh_scan_queries_bytes(plan->desc.head_dim));
        list->weights = wh_take(&c, l->capacity, runs * sizeof *list->weights);
    }
    l->workers = wh_take(&c, workers, l->job.bytes);
    return c.bytes;
}

wh_status wh_plan_lists(wh_plan *plan) {
    if (!plan->desc.selection && plan->desc.sparse == 0) return WH_OK;
    wh_list_plan l = shape_of(plan);
    list_sequences(plan, &l);
    divide(plan, &l);
    WH_TRY(wh_buffer_reserve(&plan->list_memory, lay_out(plan, &l, NULL), "the attention plan"));
    lay_out(plan, &l, plan->list_memory.data);
    list_sequences(plan, &l);
    for (int b = 0; b < plan->desc.batch; b++)
        plan->members[b].queries = l.sequences[b].first_query;
    plan->lists = plan->list_memory.data;
    *plan->lists = l;
    plan->splits_tiles = l.selection.key_block % WH_TILE;
    plan->desc.selection = NULL;
    plan->desc.sparse_from = NULL;
    return WH_OK;
}
