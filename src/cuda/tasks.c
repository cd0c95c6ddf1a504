/* Tries a few ways to cut a call's keys, and takes the one that should end first.
 *
 * Time is counted in the steps that a block of threads takes when nothing holds it back. */
#include "cuda/tasks.h"

#include <math.h>

#define START_TIME 2.0 /* of a task */
#define MERGE_TIME 2.0
#define MEMORY_LOAD 1.5 /* all the workers could read this many times what the memory gives */

typedef struct divider {
    const wh_plan *plan;
    const wh_attend_kernel *kernel;
    int workers;
    wh_party_work *parties;
} divider;

/* A way to cut. Parties of up to whole_steps stay whole, unless they share a prefix. */
typedef struct cut {
    double whole_steps;
    int state_steps, piece_steps;
} cut;

typedef struct load {
    double tasks, steps, longest;
    double read_steps; /* the blocks of one KV head find each other's keys in the cache */
    double states;
    bool is_cut;
} load;

static int spans(wh_range keys, int size) {
    return keys.begin < keys.end ? (keys.end - 1) / size - keys.begin / size + 1 : 0;
}

static void count_members(const wh_plan *plan, wh_party_work *party) {
    party->common_keys = (wh_range){0, WH_MAX_TOKENS};
    for (int rows = 0; rows < party->rows; party->members++) {
        const wh_member *member = &plan->members[party->member + party->members];
        wh_range own = wh_keys_seen(plan, member, member->queries - 1, 0);
        party->common_keys = (wh_range){(int)wh_max(party->common_keys.begin, own.begin),
                                        (int)wh_min(party->common_keys.end, own.end)};
        rows += member->queries * plan->group;
    }
}

static void list_parties(const divider *d) {
    for (int p = 0; p < d->plan->party_count; p++) {
        const wh_party *party = &d->plan->parties[p];
        d->parties[p] = (wh_party_work){.member = party->member,
                                        .first_row = party->first_row,
                                        .rows = party->rows,
                                        .parent = party->parent,
                                        .is_prefix = party->is_prefix,
                                        .keys = wh_party_keys(d->plan, party, 0, party->rows),
                                        .blocks = (int)wh_ceil_div(party->rows, d->kernel->rows)};
        count_members(d->plan, &d->parties[p]);
    }
}

/* Those of the party's first or last query. */
static int steps_of(const divider *d, const wh_party_work *party, bool last) {
    const wh_member *member = &d->plan->members[party->member];
    if (party->is_prefix || party->parent >= 0) return spans(party->keys, d->kernel->step);
    int query = last ? member->queries - 1 : 0;
    return spans(wh_keys_seen(d->plan, member, query, query), d->kernel->step);
}

/* Sets each party's pieces and states. */
static load apply(const divider *d, cut c) {
    load l = {0};
    double heads = d->plan->desc.kv_heads;
    for (wh_party_work *party = d->parties; party < d->parties + d->plan->party_count; party++) {
        if (!party->rows) continue;
        int first = steps_of(d, party, false), last = steps_of(d, party, true);
        int longest = (int)wh_max(first, last);
        party->is_whole =
            !party->is_prefix && party->parent < 0 && longest <= fmax(c.whole_steps, c.piece_steps);
        party->states = party->is_whole ? 0 : spans(party->keys, c.state_steps * d->kernel->step);
        party->pieces =
            party->is_whole ? 1 : (int)wh_ceil_div(party->states, c.piece_steps / c.state_steps);
        l.tasks += heads * party->blocks * party->pieces;
        l.steps += heads * party->blocks * (first + last) / 2;
        l.longest = fmax(l.longest, party->is_whole ? longest : fmin(longest, c.piece_steps));
        l.read_steps += heads * spans(party->keys, d->kernel->step);
        l.states += heads * party->rows * party->states;
        l.is_cut |= !party->is_whole;
    }
    return l;
}

/* Of this many tasks side by side. */
static double wave_time(const divider *d, const load *l, double tasks) {
    double crowding = MEMORY_LOAD * fmin(l->read_steps / l->steps, 1) * tasks / d->workers;
    return tasks > 0 ? START_TIME + l->steps / l->tasks * fmax(crowding, 1) : 0;
}

static double time_of(const divider *d, const load *l) {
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
static bool is_affordable(const divider *d, const load *l, double time_share) {
    double keys = l->read_steps * d->kernel->step, few = 8.0 * d->workers * d->kernel->rows;
    return l->states <= fmax(few, keys * (time_share < 0.5 ? 4 : 0.125));
}

static cut best_cut(const divider *d) {
    cut best = {INFINITY, WH_SEGMENT_STEPS, WH_SEGMENT_STEPS};
    load whole = apply(d, best);
    double whole_time = time_of(d, &whole), least = whole_time, share = whole.steps / d->workers;
    int piece = (int)fmin(ceil(share), 0.5 * WH_MAX_TOKENS / d->kernel->step);
    const cut cuts[] = {{share, WH_SEGMENT_STEPS, WH_SEGMENT_STEPS},
                        {0, WH_SEGMENT_STEPS, WH_SEGMENT_STEPS},
                        {0, 1, piece},
                        {0, 1, piece + piece / 8 + 1},
                        {0, 1, piece + piece / 2 + 1},
                        {0, 1, piece / 4 + 1}};
    for (size_t i = 0; piece && i < WH_COUNT(cuts); i++) {
        load l = apply(d, cuts[i]);
        double time = time_of(d, &l);
        if (time < least && is_affordable(d, &l, time / whole_time)) least = time, best = cuts[i];
    }
    return best;
}

/* More ways shorten a row's chain of trips to memory, until there are threads enough. */
static int merge_ways(const divider *d, int64_t rows, int segments) {
    enum { MOST_WAYS = WH_MERGE_THREADS / 2, THREADS_A_WORKER = 512 };
    int64_t threads = rows * wh_state_quads(d->plan->desc.value_dim);
    int ways = 1;
    while (ways < wh_min(segments, MOST_WAYS) && ways * threads / d->workers < THREADS_A_WORKER)
        ways *= 2;
    return ways;
}

wh_gpu_work wh_make_tasks(const wh_plan *plan, const wh_attend_kernel *kernel, int workers,
                          wh_party_work *parties) {
    divider d = {plan, kernel, workers, parties};
    list_parties(&d);
    cut c = best_cut(&d);
    apply(&d, c);
    wh_gpu_work work = {{.step_shift = __builtin_ctz(kernel->step),
                         .state_shift = __builtin_ctz(kernel->step * c.state_steps),
                         .piece_keys = kernel->step * c.piece_steps}};
    int segment = kernel->step * WH_SEGMENT_STEPS, heads = plan->desc.kv_heads, merged_segments = 0;
    int64_t tasks = 0;
    for (wh_party_work *party = parties; party < parties + plan->party_count; party++) {
        party->first_task = (int)tasks;
        party->first_merged_row = work.division.merged_rows;
        party->first_state = work.states;
        tasks += (int64_t)heads * party->blocks * party->pieces;
        work.states += (int64_t)heads * party->rows * party->states;
        work.carries |= party->is_whole && spans(party->keys, segment) > 1;
        if (party->is_whole || party->is_prefix) continue;
        work.division.merged_rows += heads * party->rows;
        wh_range keys = {party->parent < 0 ? party->keys.begin : 0, party->keys.end};
        merged_segments = (int)wh_max(merged_segments, spans(keys, segment));
    }
    work.division.tasks = (int)tasks; /* no GPU would have room for the states of more */
    work.division.merge_ways = merge_ways(&d, work.division.merged_rows, merged_segments);
    return work;
}
