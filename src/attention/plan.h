/* A call's work, divided among threads.
 *
 * For one KV head, query rows are numbered through the batch: sequence by sequence, token by token,
 * and then by the heads that share the KV head.
 *
 *   A party is a run of rows and a range of keys that they all hold: a prefix that several
 *     sequences share, or the rest of one sequence.
 *   A block is some of a party's rows, for one KV head or, if they are few, for several.
 *   A task is a block against all its keys, or against one node of the segment tree.
 *   A share is a run of tasks, and is what a thread takes at a time. */
#ifndef WH_ATTENTION_PLAN_H
#define WH_ATTENTION_PLAN_H

#include "attention/source.h"
#include "base/memory.h"

/* A sequence of the batch. Members that share pages are neighbours. */
typedef struct wh_member {
    int sequence; /* its place in the batch */
    int queries, keys, offset;
    int64_t earlier_queries, earlier_keys; /* of the sequences before it in the batch */
    int first_row;
    int shared; /* leading keys read together with the member before; whole segments */
} wh_member;

typedef struct wh_party {
    int member; /* the first */
    int first_row, rows;
    int begin, end; /* keys */
    int parent;     /* the party that has the keys before `begin`, or -1 */
    bool is_prefix;
    int block_heads, block_rows;
    int blocks; /* for each KV head, last rows first */
    int64_t first_block;
} wh_party;

typedef struct wh_block {
    int party, kv_head, heads;
    int first_row, rows; /* of each of those heads */
    int begin, end;      /* the keys that some row sees */
    int64_t first_task;
    int tasks;
} wh_block;

typedef struct wh_task {
    int64_t block;
    int begin, end;
    /* Where it leaves its states, counted in states; -1 if it has all its rows' keys. */
    int64_t partial;
} wh_task;

/* Byte offsets within one worker's scratch memory. */
typedef struct wh_scratch {
    size_t queries, query_codes, factors, scores, tile, gathered, states, spare, bytes;
} wh_scratch;

struct wh_plan {
    const wh_kernels *kernels; /* NULL until the plan is prepared */
    wh_attention_desc desc;    /* with its defaults filled in, and without its arrays */
    int group;                 /* query heads for each KV head */
    int segment;               /* keys */
    int64_t total_queries, total_keys;
    int most_keys;

    wh_buffer batch_memory;
    wh_member *members; /* [batch] */
    wh_party *parties;
    int party_count;

    double cost; /* on one thread, in multiply-adds */
    int threads; /* 1 where more would cost more than they save */
    int64_t block_count, task_count, share_count, merge_count, partial_count;
    int most_rows, most_segments; /* of any task */
    int most_merged_rows;
    wh_scratch scratch;

    wh_buffer work_memory;
    wh_block *blocks;
    wh_task *tasks;
    int64_t *share_ends; /* tasks */
    int64_t *merges;     /* the blocks whose rows must be put together from several tasks */
    float *partials;
    char *workers; /* [threads][scratch.bytes] */
};

typedef struct wh_range {
    int begin, end;
} wh_range;

/* The keys that some of a member's queries first to last see. It is empty if begin >= end. */
WH_ANY_DEVICE wh_range wh_keys_seen(const wh_plan *plan, const wh_member *member, int first,
                                    int last) {
    int64_t offset = member->offset;
    int64_t begin = plan->desc.window ? offset + first + 1 - plan->desc.window : 0;
    int64_t end = plan->desc.causal ? offset + last + 1 : member->keys;
    return (wh_range){(int)wh_min(wh_max(begin, 0), member->keys),
                      (int)wh_min(wh_max(end, 0), member->keys)};
}

/* The party's keys that some of its rows see, counting those from its first. */
static inline wh_range wh_party_keys(const wh_plan *plan, const wh_party *party, int row,
                                     int rows) {
    wh_range seen = {0, party->end};
    if (!party->is_prefix)
        seen = wh_keys_seen(plan, &plan->members[party->member], row / plan->group,
                            (row + rows - 1) / plan->group);
    int begin = (int)wh_max(seen.begin, party->begin);
    return (wh_range){begin, (int)wh_max(seen.end, begin)};
}

/* Fewer states are merged in less time than it takes to start the threads. */
static inline bool wh_merges_in_parallel(const wh_plan *plan) {
    return plan->partial_count * plan->desc.value_dim >= 32768;
}

/* Checks the head counts and widths, and fills in their defaults and the scale's. */
wh_status wh_resolve_heads(wh_attention_desc *desc);

/* For a plan that is not on the heap. */
void wh_plan_free_memory(wh_plan *plan);

/* sharing.c: orders the members and forms the parties. source is NULL if nothing is shared. */
void wh_form_parties(wh_plan *plan, const wh_source *source);

/* sharing.c: checks that a run's pages are shared as the plan's were. */
wh_status wh_check_sharing(const wh_plan *plan, const wh_source *source);

/* work_memory.c: gives memory to a plan whose blocks, tasks and shares have been counted. */
wh_status wh_allocate_work(wh_plan *plan);

/* divide.c: all the threads if they could save this cost and it is worth starting them, or 1. */
int wh_threads_for(const wh_plan *plan, double saving);

/* divide.c: makes the blocks, tasks and shares, and their memory. `neighbours` is what
 * wh_source_neighbours gives. */
wh_status wh_divide_work(wh_plan *plan, int neighbours);

#endif
