/* Cutting a plan's parties into blocks, and what those cost.
 *
 * Costs count multiply-adds; about 250,000 take a microsecond. */
#ifndef WH_ATTENTION_BLOCKS_H
#define WH_ATTENTION_BLOCKS_H

#include "attention/plan.h"

typedef struct wh_grain {
    int rows, heads; /* of a block, at most */
    int neighbours;  /* what wh_source_neighbours gives */
} wh_grain;

/* Cuts each party, and narrows the grain to the largest block. Returns the whole cost. */
double wh_make_blocks(wh_plan *plan, wh_grain *grain);

/* Makes the grain a step finer, unless it is the finest. */
bool wh_refine(wh_grain *grain);

static inline int wh_blocks_of(const wh_plan *plan, const wh_party *party) {
    return party->blocks * (plan->desc.kv_heads / party->block_heads);
}

/* index counts from the party's first block. The block has no tasks yet. */
wh_block wh_block_of(const wh_plan *plan, int party_index, int index);

/* Of each of the block's keys. */
double wh_key_cost(const wh_plan *plan, const wh_block *block);

#endif
