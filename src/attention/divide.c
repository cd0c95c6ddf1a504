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
                        .least_block_rows = 6,
                        .row_multiple = 6, /* the micro-kernel's */
                        .read_cost = 12,
                        .rounds = 6,
                        .least_keys = 32,
                        .least_cost = 4e5 + 2.5e4 * threads};
}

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

/* Unlike fmax, it is no call. */
static double higher(double a, double b) { return a > b ? a : b; }

static double key_cost(const wh_plan *plan, const wh_block *block) {
    double keys = higher(block->end - block->begin, 1);
    int read = plan->machine.read_cost; /* which a CPU mostly hides behind the products */
    double rows = plan->desc.device ? block->rows + read : higher(block->rows + read / 4.0, read);
    return block->heads * rows * higher(plan->machine.least_keys / keys, 1) *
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
                      .heads = party->block_heads,
                      .first_row = party->first_row + row,
                      .rows = rows,
                      .begin = begin,
                      .end = (int)wh_max(seen.end, begin)};
}

/* How coarsely the rows are cut. */
typedef struct grain {
    int rows, heads; /* of a block, at most */
    int neighbours;
} grain;

/* Starting a job costs as much as a tile or two, so short ones take several heads too. */
static int heads_for(const wh_plan *plan, const wh_party *party, grain g) {
    enum { FEW_KEYS = 256 };
    int64_t dealt = (int64_t)plan->desc.kv_heads * plan->party_count / plan->machine.workers;
    int64_t most = wh_min(g.heads, party->end - party->begin <= FEW_KEYS ? dealt : g.neighbours);
    int heads = (int)wh_max(wh_min(most, plan->machine.block_rows / party->rows), 1);
    while (plan->desc.kv_heads % heads) heads--;
    return heads;
}

static int blocks_of(const wh_plan *plan, const wh_party *party) {
    return party->blocks * (plan->desc.kv_heads / party->block_heads);
}

/* Cuts each party's rows into blocks, and narrows the grain to the largest. Returns the whole cost.
 */
static double make_blocks(wh_plan *plan, grain *given) {
    grain g = *given;
    double cost = 0;
    given->rows = given->heads = 1;
    plan->block_count = 0;
    for (int p = 0; p < plan->party_count; p++) {
        wh_party *party = &plan->parties[p];
        party->blocks = (int)wh_ceil_div(party->rows, g.rows);
        party->block_heads = party->blocks ? heads_for(plan, party, g) : 1;
        party->first_block = plan->block_count;
        if (!party->blocks) continue;
        party->block_rows = (int)wh_ceil_div(party->rows, party->blocks);
        if (plan->desc.device || party->block_rows > 8 * plan->machine.row_multiple)
            party->block_rows = (int)wh_round_up(party->block_rows, plan->machine.row_multiple);
        party->blocks = (int)wh_ceil_div(party->rows, party->block_rows);
        plan->block_count += blocks_of(plan, party);
        given->rows = (int)wh_max(given->rows, wh_min(party->block_rows, party->rows));
        given->heads = (int)wh_max(given->heads, party->block_heads);
        int alike = plan->desc.kv_heads / party->block_heads;
        for (int i = 0; i < party->blocks; i++) {
            wh_block block = block_of(plan, p, 0, i);
            cost += alike * key_cost(plan, &block) * (block.end - block.begin);
        }
    }
    return cost;
}

static void close_share(divider *d) {
    wh_plan *plan = d->plan;
    if (plan->task_count == d->share_first_task) return;
    if (plan->share_ends) plan->share_ends[plan->share_count] = plan->task_count;
    plan->share_count++;
    d->share_first_task = plan->task_count;
    d->time += higher(d->share_load - d->round_load, 0);
    d->round_load = higher(d->round_load, d->share_load);
    d->share_load = 0;
}

static void open_share(divider *d) {
    const wh_plan *plan = d->plan;
    double left = d->total - d->share_end;
    if (d->opened % plan->threads == 0) {
        d->last_round = left < MIN_HALVED_COST * plan->threads || plan->threads == 1 ||
                        d->opened / plan->threads >= plan->machine.rounds - 1;
        d->share_cost = left / plan->threads / (d->last_round ? 1 : 2);
        d->round_load = 0;
    }
    d->opened++;
    d->share_end = left < 1.01 * d->share_cost ? INFINITY : d->share_end + d->share_cost;
}

static void add_task(divider *d, const wh_block *block, int64_t index, wh_range keys) {
    wh_plan *plan = d->plan;
    d->share_load += key_cost(plan, block) * (keys.end - keys.begin);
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
    double per_key = key_cost(plan, block), start = d->done;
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
        for (int i = 0; i < blocks_of(plan, party); i++) {
            int64_t index = party->first_block + i, partials = plan->partial_count;
            wh_block block =
                block_of(plan, p, i / party->blocks * party->block_heads, i % party->blocks);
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

int wh_threads_for(const wh_plan *plan, double saving) {
    return saving < plan->machine.least_cost ? 1 : plan->machine.workers;
}

static bool refine(const wh_machine *machine, grain *g) {
    if (g->heads > 1) g->heads /= 2;
    else if (g->rows > machine->least_block_rows)
        g->rows = (int)wh_max(g->rows * 3 / 4 / machine->row_multiple * machine->row_multiple,
                              machine->least_block_rows);
    else return false;
    return true;
}

/* Smaller blocks cost more in all, but can be dealt out more evenly. Leaves the plan counted, and
 * returns its cost. */
static double choose_grain(wh_plan *plan, grain g) {
    const double gain = 1.1; /* that is worth having */
    double cost = make_blocks(plan, &g);
    plan->cost = cost;
    plan->threads = wh_threads_for(plan, cost);
    double best_time = walk(plan, cost);
    grain coarsest = g, best = g;
    bool is_best = true;
    while (best_time > gain * cost / plan->threads && refine(&plan->machine, &g)) {
        cost = make_blocks(plan, &g);
        double time = walk(plan, cost);
        is_best = time * gain < best_time;
        if (is_best) best = g, best_time = time;
    }
    if (!plan->desc.device && plan->threads > 1 &&
        wh_threads_for(plan, plan->cost - best_time) == 1)
        plan->threads = 1, best = coarsest, is_best = false;
    if (!is_best) walk(plan, cost = make_blocks(plan, &best));
    return cost;
}

wh_status wh_divide_work(wh_plan *plan, int neighbours) {
    int heads = plan->desc.device ? 1 : plan->desc.kv_heads;
    double cost = choose_grain(plan, (grain){plan->machine.block_rows, heads, neighbours});
    WH_TRY(allocate(plan));
    walk(plan, cost);
    return WH_OK;
}
