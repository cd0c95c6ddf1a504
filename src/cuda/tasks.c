/* Tries a few ways to cut a call's keys, and takes the one that should end first.
 *
 * Time is counted in the steps that a block of threads takes when nothing holds it back. */
#include <math.h>

#include "cuda/gpu.h"

#define START_TIME 2.0 /* of a task */
#define MERGE_TIME 2.0
#define MEMORY_LOAD 1.5 /* all the workers could read this many times what the memory gives */

typedef struct gpu_divider {
    const wh_plan *plan;
    const wh_attend_kernel *kernel;
    int workers;
    wh_group_work *groups;
} gpu_divider;

/* A way to cut. Groups of up to whole_steps stay whole, unless they share a prefix. */
typedef struct key_cut {
    double whole_steps;
    int state_steps, piece_steps;
} key_cut;

typedef struct gpu_load {
    double tasks, steps, longest;
    double read_steps; /* the blocks of one KV head find each other's keys in the cache */
    double states;
    bool is_cut;
} gpu_load;

static int spans(wh_range keys, int size) {
    return keys.begin < keys.end ? (keys.end - 1) / size - keys.begin / size + 1 : 0;
}

static void count_members(const wh_plan *plan, wh_group_work *group) {
    group->common_keys = (wh_range){0, WH_MAX_TOKENS};
    for (int rows = 0; rows < group->rows; group->members++) {
        const wh_member *member = &plan->members[group->member + group->members];
        wh_range own = wh_keys_seen(plan, member, member->queries - 1, 0);
        group->common_keys = (wh_range){(int)wh_max(group->common_keys.begin, own.begin),
                                        (int)wh_min(group->common_keys.end, own.end)};
        rows += member->queries * plan->heads_per_kv;
    }
}

static void list_groups(const gpu_divider *d) {
    for (int p = 0; p < d->plan->group_count; p++) {
        const wh_prefix_group *group = &d->plan->groups[p];
        d->groups[p] = (wh_group_work){.member = group->member,
                                       .first_row = group->first_row,
                                       .rows = group->rows,
                                       .parent = group->parent,
                                       .is_prefix = group->is_prefix,
                                       .keys = wh_group_keys(d->plan, group, 0, group->rows),
                                       .blocks = (int)wh_ceil_div(group->rows, d->kernel->rows)};
        count_members(d->plan, &d->groups[p]);
    }
}

/* Those of the group's first or last query. */
static int steps_of(const gpu_divider *d, const wh_group_work *group, bool last) {
    const wh_member *member = &d->plan->members[group->member];
    if (group->is_prefix || group->parent >= 0) return spans(group->keys, d->kernel->step);
    int query = last ? member->queries - 1 : 0;
    return spans(wh_keys_seen(d->plan, member, query, query), d->kernel->step);
}

/* Sets each group's pieces and states. */
static gpu_load apply(const gpu_divider *d, key_cut c) {
    gpu_load l = {0};
    double heads = d->plan->desc.kv_heads;
    for (wh_group_work *group = d->groups; group < d->groups + d->plan->group_count; group++) {
        if (!group->rows) continue;
        int first = steps_of(d, group, false), last = steps_of(d, group, true);
        int longest = (int)wh_max(first, last);
        group->is_whole =
            !group->is_prefix && group->parent < 0 && longest <= fmax(c.whole_steps, c.piece_steps);
        group->states = group->is_whole ? 0 : spans(group->keys, c.state_steps * d->kernel->step);
        group->pieces =
            group->is_whole ? 1 : (int)wh_ceil_div(group->states, c.piece_steps / c.state_steps);
        l.tasks += heads * group->blocks * group->pieces;
        l.steps += heads * group->blocks * (first + last) / 2;
        l.longest = fmax(l.longest, group->is_whole ? longest : fmin(longest, c.piece_steps));
        l.read_steps += heads * spans(group->keys, d->kernel->step);
        l.states += heads * group->rows * group->states;
        l.is_cut |= !group->is_whole;
    }
    return l;
}

/* Of this many tasks side by side. */
static double wave_time(const gpu_divider *d, const gpu_load *l, double tasks) {
    double crowding = MEMORY_LOAD * fmin(l->read_steps / l->steps, 1) * tasks / d->workers;
    return tasks > 0 ? START_TIME + l->steps / l->tasks * fmax(crowding, 1) : 0;
}

static double time_of(const gpu_divider *d, const gpu_load *l) {
    if (l->steps == 0) return 0;
    double waves = floor(l->tasks / d->workers);
    double time = waves * wave_time(d, l, d->workers) +
                  wave_time(d, l, l->tasks - waves * d->workers) +
                  (waves > 0 ? (l->longest - l->steps / l->tasks) / 2 : 0);
    time = fmax(time, START_TIME + l->longest);
    if (!l->is_cut) return time;
    /* A state, written and read, moves as many bytes as two keys with their values. */
    return time + MERGE_TIME + 2 * l->states / d->kernel->step * MEMORY_LOAD / d->workers;
}

/* States grow as rows times keys, so they are held to a small part of the keys' own size, or to a
 * few times that where they halve the time. */
static bool is_affordable(const gpu_divider *d, const gpu_load *l, double time_share) {
    double keys = l->read_steps * d->kernel->step, few = 8.0 * d->workers * d->kernel->rows;
    return l->states <= fmax(few, keys * (time_share < 0.5 ? 4 : 0.125));
}

static key_cut best_cut(const gpu_divider *d) {
    key_cut best = {INFINITY, WH_SEGMENT_STEPS, WH_SEGMENT_STEPS};
    gpu_load whole = apply(d, best);
    double whole_time = time_of(d, &whole), least = whole_time, share = whole.steps / d->workers;
    int piece = (int)fmin(ceil(share), 0.5 * WH_MAX_TOKENS / d->kernel->step);
    const key_cut cuts[] = {{share, WH_SEGMENT_STEPS, WH_SEGMENT_STEPS},
                            {0, WH_SEGMENT_STEPS, WH_SEGMENT_STEPS},
                            {0, 1, piece},
                            {0, 1, piece + piece / 8 + 1},
                            {0, 1, piece + piece / 2 + 1},
                            {0, 1, piece / 4 + 1}};
    for (size_t i = 0; piece && i < WH_COUNT(cuts); i++) {
        gpu_load l = apply(d, cuts[i]);
        double time = time_of(d, &l);
        if (time < least && is_affordable(d, &l, time / whole_time)) least = time, best = cuts[i];
    }
    return best;
}

/* More ways shorten a row's chain of trips to memory, until there are threads enough. */
static int merge_ways(const gpu_divider *d, int64_t rows, int segments) {
    enum { MOST_WAYS = WH_MERGE_THREADS / 2, THREADS_A_WORKER = 512 };
    int64_t threads = rows * wh_state_quads(d->plan->desc.value_dim);
    int ways = 1;
    while (ways < wh_min(segments, MOST_WAYS) && ways * threads / d->workers < THREADS_A_WORKER)
        ways *= 2;
    return ways;
}

wh_gpu_work wh_make_tasks(const wh_plan *plan, const wh_attend_kernel *kernel, int workers,
                          wh_group_work *groups) {
    gpu_divider d = {plan, kernel, workers, groups};
    list_groups(&d);
    key_cut c = best_cut(&d);
    apply(&d, c);
    wh_gpu_work work = {{.step_shift = __builtin_ctz(kernel->step),
                         .state_shift = __builtin_ctz(kernel->step * c.state_steps),
                         .piece_keys = kernel->step * c.piece_steps}};
    int segment = kernel->step * WH_SEGMENT_STEPS, heads = plan->desc.kv_heads, merged_segments = 0;
    int64_t tasks = 0;
    for (wh_group_work *group = groups; group < groups + plan->group_count; group++) {
        group->first_task = (int)tasks;
        group->first_merged_row = work.division.merged_rows;
        group->first_state = work.states;
        tasks += (int64_t)heads * group->blocks * group->pieces;
        work.states += (int64_t)heads * group->rows * group->states;
        work.carries |= group->is_whole && spans(group->keys, segment) > 1;
        if (group->is_whole || group->is_prefix) continue;
        work.division.merged_rows += heads * group->rows;
        wh_range keys = {group->parent < 0 ? group->keys.begin : 0, group->keys.end};
        merged_segments = (int)wh_max(merged_segments, spans(keys, segment));
    }
    work.division.tasks = (int)tasks; /* no GPU would have room for the states of more */
    work.division.merge_ways = merge_ways(&d, work.division.merged_rows, merged_segments);
    return work;
}
