/* Divides a plan's blocks into tasks, and those into shares of equal cost.
 *
 * Shares come in rounds of one for each thread. A round takes half of the work that is left, so
 * the small late shares even out threads that ran at different speeds. A short call is one round.
 */
#include <math.h>

#include "attention/blocks.h"

#define START_COST 4e5 /* of a parallel loop, with the next for each of its threads */
#define THREAD_COST 2.5e4
#define MIN_HALVED_COST 6e7 /* a thread's work must be above this to take a further round */
enum { MOST_ROUNDS = 6 };

/* The work is walked to try a grain and count its tasks and shares, and at last to write them. */
typedef struct divider {
    wh_plan *plan;
    double total, done;
    double share_end; /* the cost done when the open share is full */
    double share_cost;
    bool last_round;
    int64_t opened, share_first_task;
    double share_load, round_load; /* the cost of the open share's tasks, and the round's highest */
    double time;                   /* if each round waited for its slowest share */
} divider;

static void close_share(divider *d) {
    wh_plan *plan = d->plan;
    if (plan->task_count == d->share_first_task) return;
    if (plan->share_ends) plan->share_ends[plan->share_count] = plan->task_count;
    plan->share_count++;
    d->share_first_task = plan->task_count;
    if (d->share_load > d->round_load) {
        d->time += d->share_load - d->round_load;
        d->round_load = d->share_load;
    }
    d->share_load = 0;
}

static void open_share(divider *d) {
    const wh_plan *plan = d->plan;
    double left = d->total - d->share_end;
    if (d->opened % plan->threads == 0) {
        d->last_round = left < MIN_HALVED_COST * plan->threads || plan->threads == 1 ||
                        d->opened / plan->threads >= MOST_ROUNDS - 1;
        d->share_cost = left / plan->threads / (d->last_round ? 1 : 2);
        d->round_load = 0;
    }
    d->opened++;
    d->share_end = left < 1.01 * d->share_cost ? INFINITY : d->share_end + d->share_cost;
}

static void add_task(divider *d, const wh_block *block, int64_t index, wh_range keys) {
    wh_plan *plan = d->plan;
    d->share_load += wh_key_cost(plan, block) * (keys.end - keys.begin);
    const wh_party *party = &plan->parties[block->party];
    bool whole = !party->is_prefix && party->parent < 0 && keys.begin == block->begin &&
                 keys.end == block->end;
    if (plan->tasks)
        plan->tasks[plan->task_count] =
            (wh_task){index, keys.begin, keys.end, whole ? -1 : plan->partial_count};
    plan->task_count++;
    plan->partial_count += whole ? 0 : block->heads * block->rows;
    plan->most_rows = (int)wh_max(plan->most_rows, block->heads * block->rows);
    plan->most_segments =
        (int)wh_max(plan->most_segments, (keys.end - keys.begin) / WH_SEGMENT + 2);
}

/* Adds a task for each of the fewest nodes below `node` that make up `wanted`. Both are segments.
 */
static void add_nodes(divider *d, const wh_block *block, int64_t index, wh_range node,
                      wh_range wanted) {
    if (node.begin >= wanted.end || node.end <= wanted.begin) return;
    if (node.begin >= wanted.begin && node.end <= wanted.end) {
        add_task(d, block, index,
                 (wh_range){(int)wh_max(node.begin * WH_SEGMENT, block->begin),
                            (int)wh_min(node.end * WH_SEGMENT, block->end)});
        return;
    }
    int split = wh_tree_split(node.begin, node.end);
    add_nodes(d, block, index, (wh_range){node.begin, split}, wanted);
    add_nodes(d, block, index, (wh_range){split, node.end}, wanted);
}

/* The segment to cut at. It is a multiple of a power of two in proportion to the share, so that a
 * share has only a few nodes however long the context. Later rounds make up for rougher cuts. */
static int cut_near(const divider *d, double key, double per_key) {
    double segments = d->share_cost / per_key / WH_SEGMENT / (d->last_round ? 32 : 4);
    int step = segments < 2 ? 1 : 1 << ilogb(fmin(segments, (double)WH_MAX_TOKENS / WH_SEGMENT));
    return (int)(key / WH_SEGMENT / step + 0.5) * step;
}

/* Adds a block's tasks, cutting it near each share's end. */
static void add_tasks(divider *d, const wh_block *block, int64_t index) {
    wh_plan *plan = d->plan;
    const wh_party *party = &plan->parties[block->party];
    wh_range own = {block->begin / WH_SEGMENT, (int)wh_ceil_div(block->end, WH_SEGMENT)};
    /* The block's rows may see keys on either side of it, in other parties. */
    wh_range root = {party->parent < 0 ? own.begin : 0,
                     party->is_prefix ? WH_MAX_TOKENS / WH_SEGMENT : own.end};
    double per_key = wh_key_cost(plan, block), start = d->done;
    d->done += per_key * (block->end - block->begin);
    while (d->share_end < d->done) {
        double key = block->begin + (d->share_end - start) / per_key;
        int cut = (int)wh_max(cut_near(d, key, per_key), own.begin);
        /* A small block is not worth the merge that a cut would need. */
        if (d->done - start < d->share_cost / 8)
            cut = 2 * key < block->begin + block->end ? own.begin : own.end;
        if (2 * key > (double)cut * WH_SEGMENT + block->end || cut > own.end) cut = own.end;
        if (cut > own.begin) add_nodes(d, block, index, root, (wh_range){own.begin, cut});
        own.begin = cut;
        close_share(d);
        open_share(d);
    }
    if (own.begin < own.end) add_nodes(d, block, index, root, own);
}

/* A KV head's blocks are neighbours, so that its keys stay in the CPU's cache. Returns the
 * divider's time. */
static double walk(wh_plan *plan, double total) {
    plan->task_count = plan->share_count = plan->merge_count = plan->partial_count = 0;
    plan->most_rows = plan->most_segments = plan->most_merged_rows = 0;
    divider d = {.plan = plan, .total = total};
    open_share(&d);
    for (int p = 0; p < plan->party_count; p++) {
        const wh_party *party = &plan->parties[p];
        for (int i = 0; i < wh_blocks_of(plan, party); i++) {
            int64_t index = party->first_block + i, partials = plan->partial_count;
            wh_block block = wh_block_of(plan, p, i);
            block.first_task = plan->task_count;
            if (block.begin < block.end) add_tasks(&d, &block, index);
            else add_task(&d, &block, index, (wh_range){block.begin, block.end});
            block.tasks = (int)(plan->task_count - block.first_task);
            if (plan->blocks) plan->blocks[index] = block;
            if (party->is_prefix || plan->partial_count == partials) continue;
            if (plan->merges) plan->merges[plan->merge_count] = index;
            plan->merge_count++;
            plan->most_merged_rows = (int)wh_max(plan->most_merged_rows, block.heads * block.rows);
        }
    }
    close_share(&d);
    return d.time;
}

int wh_threads_for(const wh_plan *plan, double saving) {
    return saving < START_COST + THREAD_COST * plan->desc.threads ? 1 : plan->desc.threads;
}

/* Smaller blocks cost more in all, but can be dealt out more evenly. Leaves the plan counted, and
 * returns its cost. */
static double choose_grain(wh_plan *plan, wh_grain grain) {
    const double gain = 1.1; /* that is worth having */
    double cost = plan->cost = wh_make_blocks(plan, &grain);
    plan->threads = wh_threads_for(plan, cost);
    double best_time = walk(plan, cost);
    if (plan->threads == 1) return cost;
    wh_grain coarsest = grain, best = grain;
    bool is_best = true;
    while (best_time > gain * cost / plan->threads && wh_refine(&grain)) {
        cost = wh_make_blocks(plan, &grain);
        double time = walk(plan, cost);
        is_best = time * gain < best_time;
        if (is_best) best = grain, best_time = time;
    }
    plan->threads = wh_threads_for(plan, plan->cost - best_time);
    if (is_best && plan->threads > 1) return cost;
    cost = wh_make_blocks(plan, plan->threads > 1 ? &best : &coarsest);
    walk(plan, cost);
    return cost;
}

wh_status wh_divide_work(wh_plan *plan, int neighbours) {
    double cost = choose_grain(plan, (wh_grain){WH_JOB_ROWS, plan->desc.kv_heads, neighbours});
    WH_TRY(wh_allocate_work(plan));
    walk(plan, cost);
    return WH_OK;
}
