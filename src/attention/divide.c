/* Divides a plan's parties into blocks, tasks and shares of equal cost.
 *
 * Shares come in rounds of one for each thread. A round takes half of the work that is left, so
 * the small late shares even out threads that ran at different speeds. A short call is one round.
 */
#include <math.h>

#include "attention/plan.h"

/* Costs count multiply-adds; about 250,000 take a microsecond. */
#define MIN_HALVED_COST 6e7 /* a thread's work must be above this to take a further round */

wh_machine wh_cpu_machine(int threads) {
    return (wh_machine){.workers = threads,
                        .block_rows = WH_JOB_ROWS,
                        .least_block_rows = 12,
                        .row_multiple = 6, /* the micro-kernel's */
                        .read_cost = 12,
                        .rounds = 6,
                        .least_cost = 4e5};
}

/* The work is walked twice: to count the tasks and shares, and then to write them. */
typedef struct divider {
    wh_plan *plan;
    double total, done;
    double share_end; /* the cost done when the open share is full */
    double share_cost;
    int64_t share_first_task;
} divider;

static double key_cost(const wh_plan *plan, const wh_block *block) {
    double keys = fmax(block->end - block->begin, 1);
    return (block->rows + plan->machine.read_cost) * fmax(plan->machine.least_keys / keys, 1) *
           (plan->desc.head_dim + plan->desc.value_dim);
}

static wh_block block_of(const wh_plan *plan, int party_index, int kv_head, int index) {
    const wh_party *party = &plan->parties[party_index];
    int row = (party->blocks - 1 - index) * party->block_rows;
    int rows = (int)wh_min(party->block_rows, party->rows - row);
    wh_range seen = {0, party->end};
    if (!party->is_prefix)
        seen = wh_keys_seen(plan, &plan->members[party->member], row / plan->group,
                            (row + rows - 1) / plan->group);
    int begin = (int)wh_max(seen.begin, party->begin);
    return (wh_block){.party = party_index,
                      .kv_head = kv_head,
                      .first_row = party->first_row + row,
                      .rows = rows,
                      .begin = begin,
                      .end = (int)wh_max(seen.end, begin)};
}

/* Cuts each party's rows into blocks of at most block_rows. Returns the whole cost, and the number
 * of pieces that the work could be cut into. */
static double make_blocks(wh_plan *plan, int block_rows, double *pieces) {
    double cost = *pieces = 0;
    plan->block_count = 0;
    for (int p = 0; p < plan->party_count; p++) {
        wh_party *party = &plan->parties[p];
        party->blocks = (int)wh_ceil_div(party->rows, block_rows);
        party->first_block = plan->block_count;
        if (!party->blocks) continue;
        party->block_rows =
            (int)wh_round_up(wh_ceil_div(party->rows, party->blocks), plan->machine.row_multiple);
        party->blocks = (int)wh_ceil_div(party->rows, party->block_rows);
        plan->block_count += (int64_t)party->blocks * plan->desc.kv_heads;
        for (int i = 0; i < party->blocks; i++) {
            wh_block block = block_of(plan, p, 0, i);
            cost += key_cost(plan, &block) * (block.end - block.begin);
            *pieces += (double)wh_ceil_div(block.end - block.begin, WH_SEGMENT);
        }
    }
    *pieces *= plan->desc.kv_heads;
    return cost * plan->desc.kv_heads;
}

static void close_share(divider *d) {
    wh_plan *plan = d->plan;
    if (plan->task_count == d->share_first_task) return;
    if (plan->share_ends) plan->share_ends[plan->share_count] = plan->task_count;
    plan->share_count++;
    d->share_first_task = plan->task_count;
}

static void open_share(divider *d) {
    const wh_plan *plan = d->plan;
    double left = d->total - d->share_end;
    if (plan->share_count % plan->threads == 0) {
        bool last = left < MIN_HALVED_COST * plan->threads || plan->threads == 1 ||
                    plan->share_count / plan->threads >= plan->machine.rounds - 1;
        d->share_cost = left / plan->threads / (last ? 1 : 2);
    }
    d->share_end = left < 1.01 * d->share_cost ? INFINITY : d->share_end + d->share_cost;
}

static void add_task(wh_plan *plan, const wh_block *block, int64_t index, wh_range keys) {
    const wh_party *party = &plan->parties[block->party];
    bool whole = !party->is_prefix && party->parent < 0 && keys.begin == block->begin &&
                 keys.end == block->end;
    if (plan->tasks)
        plan->tasks[plan->task_count] =
            (wh_task){index, keys.begin, keys.end, whole ? -1 : plan->partial_count};
    plan->task_count++;
    plan->partial_count += whole ? 0 : block->rows;
    plan->most_rows = (int)wh_max(plan->most_rows, block->rows);
    plan->most_segments =
        (int)wh_max(plan->most_segments, (keys.end - keys.begin) / WH_SEGMENT + 2);
}

/* Adds a task for each of the fewest nodes below `node` that make up `wanted`. Both are segments.
 */
static void add_nodes(wh_plan *plan, const wh_block *block, int64_t index, wh_range node,
                      wh_range wanted) {
    if (node.begin >= wanted.end || node.end <= wanted.begin) return;
    if (node.begin >= wanted.begin && node.end <= wanted.end) {
        add_task(plan, block, index,
                 (wh_range){(int)wh_max(node.begin * WH_SEGMENT, block->begin),
                            (int)wh_min(node.end * WH_SEGMENT, block->end)});
        return;
    }
    int split = wh_tree_split(node.begin, node.end);
    add_nodes(plan, block, index, (wh_range){node.begin, split}, wanted);
    add_nodes(plan, block, index, (wh_range){split, node.end}, wanted);
}

/* Adds a block's tasks, cutting it at the segment edge nearest to each share's end. */
static void add_tasks(divider *d, const wh_block *block, int64_t index) {
    wh_plan *plan = d->plan;
    const wh_party *party = &plan->parties[block->party];
    wh_range own = {block->begin / WH_SEGMENT, (int)wh_ceil_div(block->end, WH_SEGMENT)};
    /* The block's rows may see keys on either side of it, in other parties. */
    wh_range root = {party->parent < 0 ? own.begin : 0,
                     party->is_prefix ? WH_MAX_TOKENS / WH_SEGMENT : own.end};
    double per_key = key_cost(plan, block), start = d->done;
    d->done += per_key * (block->end - block->begin);
    while (d->share_end < d->done) {
        double key = block->begin + (d->share_end - start) / per_key;
        int cut = (int)fmax(round(key / WH_SEGMENT), own.begin);
        /* A small block is not worth the merge that a cut would need. */
        if (d->done - start < d->share_cost / 8)
            cut = 2 * key < block->begin + block->end ? own.begin : own.end;
        if (2 * key > (double)cut * WH_SEGMENT + block->end || cut > own.end) cut = own.end;
        if (cut > own.begin) add_nodes(plan, block, index, root, (wh_range){own.begin, cut});
        own.begin = cut;
        close_share(d);
        open_share(d);
    }
    if (own.begin < own.end) add_nodes(plan, block, index, root, own);
}

/* A KV head's blocks are neighbours, so that its keys stay in the CPU's cache. */
static void walk(wh_plan *plan, double total) {
    plan->task_count = plan->share_count = plan->merge_count = plan->partial_count = 0;
    divider d = {.plan = plan, .total = total};
    open_share(&d);
    for (int p = 0; p < plan->party_count; p++) {
        const wh_party *party = &plan->parties[p];
        for (int i = 0; i < party->blocks * plan->desc.kv_heads; i++) {
            int64_t index = party->first_block + i, partials = plan->partial_count;
            wh_block block = block_of(plan, p, i / party->blocks, i % party->blocks);
            block.first_task = plan->task_count;
            if (block.begin < block.end) add_tasks(&d, &block, index);
            else add_task(plan, &block, index, (wh_range){block.begin, block.end});
            block.tasks = (int)(plan->task_count - block.first_task);
            if (plan->blocks) plan->blocks[index] = block;
            if (party->is_prefix || plan->partial_count == partials) continue;
            if (plan->merges) plan->merges[plan->merge_count] = index;
            plan->merge_count++;
            plan->most_merged_rows = (int)wh_max(plan->most_merged_rows, block.rows);
        }
    }
    close_share(&d);
}

/* Sized for f32, the widest type, since the types are known only when the plan is run. */
static wh_scratch scratch_for(const wh_plan *plan) {
    const wh_attention_desc *desc = &plan->desc;
    size_t rows = plan->most_rows, state_bytes = wh_state_floats(desc->value_dim) * sizeof(float);
    size_t tile_bytes = wh_value_panel(WH_F32, (int)wh_max(desc->head_dim, desc->value_dim)).bytes;
    wh_scratch s = {0};
    s.queries = wh_carve(&s.bytes, rows, wh_operand_bytes(desc->head_dim, WH_F32));
    s.query_codes = wh_carve(&s.bytes, rows, wh_operand_bytes(desc->head_dim, WH_F32));
    s.factors = wh_carve(&s.bytes, rows, 2 * sizeof(wh_factors));
    s.scores = wh_carve(&s.bytes, rows, WH_SCORE_STRIDE * sizeof(float));
    s.states = wh_carve(&s.bytes, rows, state_bytes);
    s.spare = wh_carve(&s.bytes, rows * (wh_tree_levels(plan->most_segments) - 1), state_bytes);
    s.tile = wh_carve(&s.bytes, 1, tile_bytes);
    s.gathered = wh_carve(&s.bytes, 1, tile_bytes);
    return s;
}

static wh_status allocate(wh_plan *plan) {
    size_t bytes = 0, state_bytes = wh_state_floats(plan->desc.value_dim) * sizeof(float);
    plan->scratch = scratch_for(plan);
    size_t blocks = wh_carve(&bytes, plan->block_count, sizeof *plan->blocks);
    size_t tasks = wh_carve(&bytes, plan->task_count, sizeof *plan->tasks);
    size_t share_ends = wh_carve(&bytes, plan->share_count, sizeof *plan->share_ends);
    size_t merges = wh_carve(&bytes, plan->merge_count, sizeof *plan->merges);
    bool here = !plan->desc.device; /* a device keeps its own states and scratch memory */
    size_t partials = wh_carve(&bytes, here ? plan->partial_count : 0, state_bytes);
    size_t workers =
        wh_carve(&bytes, here ? wh_min(plan->threads, plan->share_count) : 0, plan->scratch.bytes);
    WH_TRY(wh_buffer_reserve(&plan->work_memory, bytes, "the attention plan"));
    char *memory = plan->work_memory.data;
    plan->blocks = (wh_block *)(memory + blocks);
    plan->tasks = (wh_task *)(memory + tasks);
    plan->share_ends = (int64_t *)(memory + share_ends);
    plan->merges = (int64_t *)(memory + merges);
    plan->partials = (float *)(memory + partials);
    plan->workers = memory + workers;
    return WH_OK;
}

wh_status wh_divide_work(wh_plan *plan) {
    const wh_machine *machine = &plan->machine;
    double pieces, cost = make_blocks(plan, machine->block_rows, &pieces);
    plan->threads = cost < machine->least_cost ? 1 : machine->workers;
    for (int rows = machine->block_rows / 2;
         rows >= machine->least_block_rows && pieces < 2 * plan->threads - 2; rows /= 2)
        cost = make_blocks(plan, rows, &pieces);
    walk(plan, cost);
    WH_TRY(allocate(plan));
    walk(plan, cost);
    return WH_OK;
}
