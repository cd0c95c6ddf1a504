/* Runs a plan on the caller's tensors. */
#include <math.h>

#include "attention/plan.h"
#include "base/parallel.h"
#include "cache/sequence.h"

enum { MERGE_ROWS = 8, MIN_PARALLEL_MERGE_FLOATS = 16384 };

typedef struct run {
    const wh_plan *plan;
    wh_head head;
    wh_view q, out;
    bool is_paged;
    wh_paged paged;
    wh_view k, v; /* unless is_paged */
} run;

static wh_status bind_tensors(run *r, const wh_kv *kv) {
    const wh_attention_desc *desc = &r->plan->desc;
    int64_t keys = r->plan->total_keys;
    WH_TRY(wh_view_of("k", &kv->k, keys, desc->kv_heads, desc->head_dim, &r->k));
    WH_TRY(wh_view_of("v", &kv->v, keys, desc->kv_heads, desc->value_dim, &r->v));
    r->head.keys = wh_key_panel(r->k.type, desc->head_dim);
    r->head.values = wh_value_panel(r->v.type, desc->value_dim);
    return WH_OK;
}

static wh_status bind_sequences(run *r, const wh_kv *kv) {
    const wh_plan *plan = r->plan;
    WH_TRY(wh_paged_of_sequences(kv->sequences, plan->desc.batch, kv->layer, &r->paged));
    for (int b = 0; b < plan->desc.batch; b++) {
        int held = wh_sequence_layer_length(kv->sequences[b], kv->layer);
        if (held != plan->sequences[b].keys)
            return WH_FAIL(WH_INVALID,
                           "sequence %d holds %d keys in layer %d, not the %d described", b, held,
                           kv->layer, plan->sequences[b].keys);
    }
    return WH_OK;
}

static wh_status bind_pages(run *r, const wh_pages *pages) {
    WH_TRY(wh_paged_of_pages(pages, &r->paged));
    for (int b = 0; b < r->plan->desc.batch; b++)
        WH_TRY(wh_check_page_table(pages, b, 0, r->plan->sequences[b].keys));
    return WH_OK;
}

static wh_status bind_kv(run *r, const wh_kv *kv) {
    if ((kv->k.data || kv->v.data) + (kv->sequences != NULL) + (kv->pages != NULL) > 1)
        return WH_FAIL(WH_INVALID, "kv must give only one of tensors, sequences and pages");
    r->is_paged = kv->sequences || kv->pages;
    if (!r->is_paged) return bind_tensors(r, kv);
    WH_TRY(kv->sequences ? bind_sequences(r, kv) : bind_pages(r, kv->pages));
    WH_TRY(wh_check_kv_shape(&r->plan->desc, &r->paged.layout.shape));
    r->head.keys = r->paged.layout.keys;
    r->head.values = r->paged.layout.values;
    return WH_OK;
}

static wh_status bind(run *r, const wh_tensor *q, const wh_kv *kv, const wh_tensor *out) {
    const wh_plan *plan = r->plan;
    const wh_attention_desc *desc = &plan->desc;
    WH_TRY(wh_view_of("q", q, plan->total_queries, desc->heads, desc->head_dim, &r->q));
    WH_TRY(wh_view_of("out", out, plan->total_queries, desc->heads, desc->value_dim, &r->out));
    if (out->batch_stride == WH_BROADCAST || out->token_stride == WH_BROADCAST ||
        out->head_stride == WH_BROADCAST)
        return WH_FAIL(WH_INVALID, "out cannot have a WH_BROADCAST stride");
    WH_TRY(bind_kv(r, kv));

    wh_head *head = &r->head;
    head->head_dim = desc->head_dim;
    head->value_dim = desc->value_dim;
    head->scale_log2 = (float)(desc->scale * M_LOG2E);
    head->query_type = r->q.type;
    bool one_type = head->keys.type == r->q.type && head->values.type == r->q.type;
    head->operand_type = one_type ? wh_operand_type(plan->kernels, r->q.type) : WH_F32;
    return WH_OK;
}

/* A task's row, in q or in out. */
static char *row_in(const run *r, const wh_view *view, const wh_task *task, int row) {
    int group = r->plan->group, number = (int)task->first_row + row;
    return wh_view_row(view, task->sequence, r->plan->sequences[task->sequence].earlier_queries,
                       number / group, task->kv_head * group + number % group);
}

static void find_tiles(const run *r, const wh_task *task, wh_job *job) {
    if (r->is_paged) {
        wh_paged_tiles(&r->paged, task->sequence, task->kv_head, &job->keys, &job->values);
    } else if (task->begin < task->end) {
        int64_t earlier = r->plan->sequences[task->sequence].earlier_keys;
        job->keys.data = wh_view_row(&r->k, task->sequence, earlier, 0, task->kv_head);
        job->keys.stride = r->k.token_stride;
        job->values.data = wh_view_row(&r->v, task->sequence, earlier, 0, task->kv_head);
        job->values.stride = r->v.token_stride;
    }
}

static float *partial_of(const run *r, const wh_task *task, int row) {
    return r->plan->partials + (task->partial + row) * wh_state_floats(r->head.value_dim);
}

static void run_task(void *context, int64_t index, int worker) {
    const run *r = context;
    const wh_plan *plan = r->plan;
    const wh_task *task = &plan->tasks[index];
    char *scratch = plan->workers + worker * plan->scratch.bytes;

    wh_row rows[WH_BLOCK_ROWS];
    for (int i = 0; i < task->rows; i++) {
        int query = ((int)task->first_row + i) / plan->group;
        rows[i] = (wh_row){.query = row_in(r, &r->q, task, i),
                           .end = wh_keys_seen(plan, &plan->sequences[task->sequence], query)};
    }
    bool whole = task->partial < 0;
    wh_job job = {
        .head = &r->head,
        .rows = rows,
        .row_count = task->rows,
        .begin = task->begin,
        .end = task->end,
        .queries = scratch + plan->scratch.queries,
        .scores = (float *)(scratch + plan->scratch.scores),
        .tile = scratch + plan->scratch.tile,
        .spare = (float *)(scratch + plan->scratch.spare),
        .states = whole ? (float *)(scratch + plan->scratch.states) : partial_of(r, task, 0),
    };
    find_tiles(r, task, &job);
    plan->kernels->attend(&job);
    for (int i = 0; whole && i < task->rows; i++)
        plan->kernels->finish(&r->head, job.states + i * wh_state_floats(r->head.value_dim),
                              row_in(r, &r->out, task, i), r->out.type);
}

/* Folds one row of tasks[begin .. end - 1], equal nodes of the segment tree, into the first. */
static float *fold_tasks(const run *r, const wh_task *tasks, int begin, int end, int row) {
    if (end - begin == 1) return partial_of(r, &tasks[begin], row);
    int split = wh_tree_split(begin, end);
    float *left = fold_tasks(r, tasks, begin, split, row);
    r->plan->kernels->fold(&r->head, left, fold_tasks(r, tasks, split, end, row));
    return left;
}

static void run_merge(void *context, int64_t index, int worker) {
    (void)worker;
    const run *r = context;
    const wh_plan *plan = r->plan;
    int64_t runs = wh_ceil_div(plan->max_rows, MERGE_ROWS);
    const wh_division *merge = &plan->merges[index / runs];
    const wh_task *tasks = &plan->tasks[merge->first_task];
    int first = (int)(index % runs) * MERGE_ROWS;
    for (int row = first; row < first + MERGE_ROWS && row < tasks->rows; row++)
        plan->kernels->finish(&r->head, fold_tasks(r, tasks, 0, merge->tasks, row),
                              row_in(r, &r->out, tasks, row), r->out.type);
}

wh_status wh_plan_run(wh_plan *plan, const wh_tensor *q, const wh_kv *kv, const wh_tensor *out,
                      const wh_extras *extras) {
    if (extras) return WH_FAIL(WH_UNSUPPORTED, "extras are not implemented");
    WH_REQUIRE(plan);
    WH_REQUIRE(kv);
    if (!plan->kernels) return WH_FAIL(WH_INVALID, "the plan has not been prepared");
    run r = {.plan = plan};
    WH_TRY(bind(&r, q, kv, out));
    wh_parallel_for(plan->threads, plan->task_count, run_task, &r);
    bool large = plan->partial_count * plan->desc.value_dim >= MIN_PARALLEL_MERGE_FLOATS;
    wh_parallel_for(large ? plan->threads : 1,
                    plan->merge_count * wh_ceil_div(plan->max_rows, MERGE_ROWS), run_merge, &r);
    return WH_OK;
}

wh_status wh_attention(const wh_attention_desc *desc, const wh_tensor *q, const wh_kv *kv,
                       const wh_tensor *out, const wh_extras *extras) {
    wh_plan plan = {0};
    wh_status status = wh_plan_prepare(&plan, desc, kv);
    if (status == WH_OK) status = wh_plan_run(&plan, q, kv, out, extras);
    wh_buffer_free(&plan.memory);
    return status;
}
