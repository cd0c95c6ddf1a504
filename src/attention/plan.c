/* Checks a call's description and divides its work. */
#include "attention/plan.h"

#include <math.h>
#include <stdlib.h>

#include "base/parallel.h"
#include "base/tensor.h"

enum {
    TASKS_PER_THREAD = 4,
    MIN_BLOCK_ROWS = 12,
    READ_COST = 8, /* reading a key from memory takes about as long as this many rows' products */
    MIN_PARALLEL_COST = 400000, /* a few microseconds */
};

wh_status wh_resolve_heads(wh_attention_desc *desc) {
    if (!desc->kv_heads) desc->kv_heads = desc->heads;
    if (!desc->value_dim) desc->value_dim = desc->head_dim;
    WH_TRY(wh_check_range("heads", desc->heads, 1, WH_MAX_HEADS));
    if (desc->kv_heads < 1 || desc->heads % desc->kv_heads)
        return WH_FAIL(WH_INVALID, "%d heads cannot share %d KV heads: kv_heads must divide heads",
                       desc->heads, desc->kv_heads);
    WH_TRY(wh_check_range("head_dim", desc->head_dim, 1, WH_MAX_DIM));
    WH_TRY(wh_check_range("value_dim", desc->value_dim, 1, WH_MAX_DIM));
    if (desc->scale == 0) desc->scale = (float)(1 / sqrt(desc->head_dim));
    if (!(desc->scale > 0 && desc->scale < 1e30f))
        return WH_FAIL(WH_INVALID, "scale must be above 0 and below 1e30");
    return WH_OK;
}

wh_status wh_check_kv_shape(const wh_attention_desc *desc, const wh_kv_shape *shape) {
    if (shape->kv_heads != desc->kv_heads || shape->head_dim != desc->head_dim ||
        shape->value_dim != desc->value_dim)
        return WH_FAIL(WH_INVALID,
                       "the pages have kv_heads %d, head_dim %d and value_dim %d, not the %d, %d "
                       "and %d described",
                       shape->kv_heads, shape->head_dim, shape->value_dim, desc->kv_heads,
                       desc->head_dim, desc->value_dim);
    return WH_OK;
}

/* A plan in the making. It is walked twice: to count its tasks, and then to write them. */
typedef struct planner {
    wh_plan plan;
    wh_counts queries, keys;
    int block_rows;
    double task_cost; /* a block that costs more is divided */
    int max_segments;
} planner;

static double cost_of(const wh_plan *plan, double rows, double keys) {
    return (rows + READ_COST) * keys * (plan->desc.head_dim + plan->desc.value_dim);
}

/* Sets the thread count and the size of a task, from the whole call's cost. */
static void choose_sizes(planner *p) {
    wh_plan *plan = &p->plan;
    double cost = 0, row_segments = 0;
    for (int b = 0; b < plan->desc.batch; b++) {
        double rows = (double)wh_count(p->queries, b) * plan->group, keys = wh_count(p->keys, b);
        if (rows > 0) cost += plan->desc.kv_heads * cost_of(plan, rows, keys);
        row_segments += plan->desc.kv_heads * rows * ceil(keys / WH_SEGMENT);
    }
    plan->threads = cost < MIN_PARALLEL_COST ? 1 : plan->desc.threads;
    p->block_rows = WH_BLOCK_ROWS;
    p->task_cost = plan->threads == 1 ? INFINITY : cost / (TASKS_PER_THREAD * plan->threads);
    while (plan->threads > 1 && p->block_rows > MIN_BLOCK_ROWS &&
           row_segments < (double)p->block_rows * plan->threads)
        p->block_rows /= 2;
}

static void add_task(wh_plan *plan, wh_task task) {
    if (plan->tasks) plan->tasks[plan->task_count] = task;
    plan->task_count++;
}

static void add_block(planner *p, wh_task block) {
    wh_plan *plan = &p->plan;
    int64_t span = WH_MAX_TOKENS; /* keys in a task: a power of two, so that it is a node */
    while (span > WH_SEGMENT &&
           cost_of(plan, block.rows, (double)wh_min(span, block.end)) > p->task_cost)
        span /= 2;
    plan->max_rows = (int)wh_max(plan->max_rows, block.rows);
    p->max_segments =
        (int)wh_max(p->max_segments, wh_ceil_div(wh_min(span, block.end), WH_SEGMENT));
    if (span >= block.end) {
        add_task(plan, block);
        return;
    }
    if (plan->merges)
        plan->merges[plan->merge_count] =
            (wh_division){plan->task_count, (int)wh_ceil_div(block.end, span)};
    plan->merge_count++;
    for (int64_t begin = 0; begin < block.end; begin += span) {
        wh_task part = block;
        part.begin = (int)begin;
        part.end = (int)wh_min(begin + span, block.end);
        part.partial = plan->partial_count;
        plan->partial_count += block.rows;
        add_task(plan, part);
    }
}

/* A KV head's blocks are neighbours, so its keys stay in the CPU's cache. The last rows go first:
 * under a causal mask they are the most work, and the short tasks then even out the threads. */
static void add_sequence(planner *p, int index, const wh_plan_sequence *sequence) {
    int64_t rows = (int64_t)sequence->queries * p->plan.group;
    for (int kv_head = 0; kv_head < p->plan.desc.kv_heads; kv_head++) {
        for (int64_t end = rows, count; end > 0; end -= count) {
            count = end < 2 * p->block_rows ? end / wh_ceil_div(end, p->block_rows) : p->block_rows;
            int last_query = (int)((end - 1) / p->plan.group);
            add_block(p, (wh_task){.sequence = index,
                                   .kv_head = kv_head,
                                   .first_row = end - count,
                                   .rows = (int)count,
                                   .end = wh_keys_seen(&p->plan, sequence, last_query),
                                   .partial = -1});
        }
    }
}

static void add_all(planner *p) {
    wh_plan *plan = &p->plan;
    plan->task_count = plan->merge_count = plan->partial_count = 0;
    wh_plan_sequence sequence = {0};
    for (int b = 0; b < plan->desc.batch; b++) {
        sequence =
            (wh_plan_sequence){.queries = wh_count(p->queries, b),
                               .keys = wh_count(p->keys, b),
                               .earlier_queries = sequence.earlier_queries + sequence.queries,
                               .earlier_keys = sequence.earlier_keys + sequence.keys};
        if (plan->sequences) plan->sequences[b] = sequence;
        add_sequence(p, b, &sequence);
    }
}

/* Sized for f32, the widest type, since the types are known only when the plan is run. */
static wh_scratch scratch_for(const planner *p) {
    const wh_attention_desc *desc = &p->plan.desc;
    size_t rows = p->plan.max_rows, state_bytes = wh_state_floats(desc->value_dim) * sizeof(float);
    wh_scratch s = {0};
    s.queries = wh_carve(&s.bytes, rows, wh_operand_bytes(desc->head_dim, WH_F32));
    s.scores = wh_carve(&s.bytes, rows, WH_SCORE_STRIDE * sizeof(float));
    s.tile = wh_carve(&s.bytes, 1,
                      wh_max(wh_key_panel(WH_F32, desc->head_dim).bytes,
                             wh_value_panel(WH_F32, desc->value_dim).bytes));
    s.states = wh_carve(&s.bytes, rows, state_bytes);
    s.spare = wh_carve(&s.bytes, rows * (wh_tree_levels(p->max_segments) - 1), state_bytes);
    return s;
}

static wh_status allocate(wh_plan *plan) {
    size_t bytes = 0, state_bytes = wh_state_floats(plan->desc.value_dim) * sizeof(float);
    size_t sequences = wh_carve(&bytes, plan->desc.batch, sizeof *plan->sequences);
    size_t tasks = wh_carve(&bytes, plan->task_count, sizeof *plan->tasks);
    size_t merges = wh_carve(&bytes, plan->merge_count, sizeof *plan->merges);
    size_t partials = wh_carve(&bytes, plan->partial_count, state_bytes);
    size_t workers = wh_carve(&bytes, plan->threads, plan->scratch.bytes);
    WH_TRY(wh_buffer_reserve(&plan->memory, bytes, "the attention plan"));
    char *memory = plan->memory.data;
    plan->sequences = (wh_plan_sequence *)(memory + sequences);
    plan->tasks = (wh_task *)(memory + tasks);
    plan->merges = (wh_division *)(memory + merges);
    plan->partials = (float *)(memory + partials);
    plan->workers = memory + workers;
    return WH_OK;
}

static wh_status check(planner *p) {
    wh_plan *plan = &p->plan;
    wh_attention_desc *desc = &plan->desc;
    WH_TRY(wh_get_kernels(&plan->kernels));
    WH_TRY(wh_resolve_heads(desc));
    WH_TRY(wh_resolve_batch(desc->batch, &desc->batch));
    WH_TRY(wh_resolve_threads(desc->threads, &desc->threads));
    WH_TRY(wh_check_counts("queries", p->queries, desc->batch, &plan->total_queries));
    WH_TRY(wh_check_counts("keys", p->keys, desc->batch, &plan->total_keys));
    desc->query_counts = desc->key_counts = NULL;
    plan->group = desc->heads / desc->kv_heads;
    return wh_check_range("the batch's queries x heads", plan->total_queries * desc->heads, 0,
                          INT32_MAX);
}

wh_status wh_plan_prepare(wh_plan *plan, const wh_attention_desc *desc, const wh_kv *kv) {
    (void)kv;
    WH_REQUIRE(plan);
    WH_REQUIRE(desc);
    planner p = {.plan = {.desc = *desc, .memory = plan->memory},
                 .queries = {desc->queries, desc->query_counts},
                 .keys = {desc->keys, desc->key_counts}};
    WH_TRY(check(&p));
    choose_sizes(&p);
    add_all(&p);
    p.plan.scratch = scratch_for(&p);
    WH_TRY(allocate(&p.plan));
    add_all(&p);
    *plan = p.plan;
    return WH_OK;
}

wh_status wh_plan_create(wh_plan **plan) {
    WH_REQUIRE(plan);
    *plan = wh_calloc(1, sizeof **plan, "a plan");
    return *plan ? WH_OK : WH_NO_MEMORY;
}

void wh_plan_destroy(wh_plan *plan) {
    if (plan) wh_buffer_free(&plan->memory);
    free(plan);
}

size_t wh_plan_bytes(const wh_plan *plan) { return sizeof *plan + plan->memory.bytes; }
