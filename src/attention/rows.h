/* Whose each query row of a call is, and where it lies. */
#ifndef WH_ATTENTION_ROWS_H
#define WH_ATTENTION_ROWS_H

#include "attention/call.h"

typedef struct wh_place {
    const wh_member *member;
    int query, head;
    int first_head; /* of the KV head's group */
} wh_place;

/* row counts from the member's first. */
WH_ANY_DEVICE wh_place wh_place_in(const wh_plan *plan, const wh_member *member, int kv_head,
                                   int row) {
    int first_head = kv_head * plan->group;
    return (wh_place){member, row / plan->group, first_head + row % plan->group, first_head};
}

/* row counts from the block's first, head after head. */
static inline wh_place wh_place_of(const wh_plan *plan, const wh_block *block, int row) {
    const wh_member *member = &plan->members[plan->parties[block->party].member];
    int kv_head = block->kv_head + row / block->rows;
    row = block->first_row + row % block->rows;
    while (row >= member->first_row + member->queries * plan->group) member++;
    return wh_place_in(plan, member, kv_head, row - member->first_row);
}

/* The party's block that holds a row, which counts from the batch's first. */
static inline const wh_block *wh_block_holding(const wh_plan *plan, int party_index, int kv_head,
                                               int row) {
    const wh_party *party = &plan->parties[party_index];
    int from_last = party->blocks - 1 - (row - party->first_row) / party->block_rows;
    return &plan->blocks[party->first_block +
                         (int64_t)(kv_head / party->block_heads) * party->blocks + from_last];
}

static inline void wh_next_place(const wh_plan *plan, wh_place *p) {
    if (++p->head < p->first_head + plan->group) return;
    p->head = p->first_head;
    if (++p->query < p->member->queries) return;
    p->query = 0;
    p->member++;
}

WH_ANY_DEVICE char *wh_row_in(const wh_view *view, const wh_place *p) {
    return wh_view_row(view, p->member->sequence, p->member->earlier_queries, p->query, p->head);
}

/* In an array like lse. */
WH_ANY_DEVICE int64_t wh_row_index(const wh_plan *plan, const wh_place *p) {
    return (p->member->earlier_queries + p->query) * plan->desc.heads + p->head;
}

static inline void wh_describe_row(const wh_call *call, const wh_place *p, wh_range keys,
                                   wh_row *row) {
    const wh_extras *extras = &call->extras;
    wh_range seen = wh_keys_seen(call->plan, p->member, p->query, p->query);
    row->query = wh_row_in(&call->q, p);
    row->begin = (int)wh_max(seen.begin, keys.begin);
    row->end = (int)wh_min(seen.end, keys.end);
    row->position = p->member->offset + p->query;
    row->slope = extras->alibi_slopes ? extras->alibi_slopes[p->head] : 0;
    row->mask = call->mask.data ? wh_row_in(&call->mask, p) : NULL;
    row->mask_begin = extras->mask.width ? p->member->keys - extras->mask.width : 0;
}

#endif
