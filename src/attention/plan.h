/* A call's work, divided into tasks.
 *
 * A sequence's query rows for one KV head are numbered token by token, and within a token by the
 * heads of the group. A block is a run of those rows. A task is a block against all its keys or,
 * where that would leave threads idle, against one node of the segment tree. */
#ifndef WH_ATTENTION_PLAN_H
#define WH_ATTENTION_PLAN_H

#include "base/memory.h"
#include "kernels/kernels.h"
#include "writehead/attention.h"

enum { WH_BLOCK_ROWS = 96 }; /* at most */

typedef struct wh_plan_sequence {
    int queries, keys;
    int64_t earlier_queries, earlier_keys; /* of all the sequences before it */
} wh_plan_sequence;

typedef struct wh_task {
    int sequence, kv_head;
    int64_t first_row;
    int rows;
    int begin, end; /* keys */
    /* Where a divided block's task leaves its states, counted in states; -1 for a whole block. */
    int64_t partial;
} wh_task;

/* A divided block: its tasks are consecutive, in the order of their keys. */
typedef struct wh_division {
    int64_t first_task;
    int tasks;
} wh_division;

/* Byte offsets within one worker's scratch memory. */
typedef struct wh_scratch {
    size_t queries, scores, tile, states, spare, bytes;
} wh_scratch;

struct wh_plan {
    const wh_kernels *kernels; /* NULL until the plan is prepared */
    wh_attention_desc desc;    /* with its defaults filled in, and without its arrays */
    int group;                 /* query heads for each KV head */
    int64_t total_queries, total_keys;

    int threads; /* 1 where more would cost more than they save */
    int64_t task_count, merge_count, partial_count;
    int max_rows;
    wh_scratch scratch;

    wh_buffer memory; /* holds all that follows */
    wh_plan_sequence *sequences;
    wh_task *tasks;
    wh_division *merges;
    float *partials;
    char *workers; /* [threads][scratch.bytes] */
};

/* The number of keys that a sequence's query sees. */
static inline int wh_keys_seen(const wh_plan *plan, const wh_plan_sequence *sequence, int query) {
    if (!plan->desc.causal) return sequence->keys;
    return (int)wh_max(0, query + 1 + sequence->keys - sequence->queries);
}

/* Checks the head counts and widths, and fills in their defaults and the scale's. */
wh_status wh_resolve_heads(wh_attention_desc *desc);

/* Checks that pages hold what a resolved description expects. */
wh_status wh_check_kv_shape(const wh_attention_desc *desc, const wh_kv_shape *shape);

#endif
