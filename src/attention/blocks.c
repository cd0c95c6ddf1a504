/* Cuts a plan's parties into blocks, and prices them. */
#include "attention/blocks.h"

enum { RUN_ROWS = 6 }; /* the micro-kernel's */

double wh_key_cost(const wh_plan *plan, const wh_block *block) {
    /* Reading a key takes as long as READ_ROWS rows' products, and mostly hides behind them. */
    enum { READ_ROWS = 12, UNHIDDEN_ROWS = 3, LEAST_KEYS = 32 /* fewer take as long */ };
    int64_t rows = block->heads * wh_max(block->rows + UNHIDDEN_ROWS, READ_ROWS);
    int64_t keys = wh_max(block->end - block->begin, 1);
    double cost = (double)rows * (plan->desc.head_dim + plan->desc.value_dim);
    return keys < LEAST_KEYS ? cost * LEAST_KEYS / (double)keys : cost;
}

wh_block wh_block_of(const wh_plan *plan, int party_index, int index) {
    const wh_party *party = &plan->parties[party_index];
    int row = (party->blocks - 1 - index % party->blocks) * party->block_rows;
    int rows = (int)wh_min(party->block_rows, party->rows - row);
    wh_range keys = wh_party_keys(plan, party, row, rows);
    return (wh_block){.party = party_index,
                      .kv_head = index / party->blocks * party->block_heads,
                      .heads = party->block_heads,
                      .first_row = party->first_row + row,
                      .rows = rows,
                      .begin = keys.begin,
                      .end = keys.end};
}

/* Starting a job costs as much as a tile or two, so short ones take several heads too. */
static int heads_for(const wh_plan *plan, const wh_party *party, wh_grain g) {
    enum { FEW_KEYS = 256 };
    int64_t dealt = (int64_t)plan->desc.kv_heads * plan->party_count / plan->desc.threads;
    int64_t most = wh_min(g.heads, party->end - party->begin <= FEW_KEYS ? dealt : g.neighbours);
    int heads = (int)wh_max(wh_min(most, WH_JOB_ROWS / party->rows), 1);
    while (plan->desc.kv_heads % heads) heads--;
    return heads;
}

/* Even blocks. Large ones are whole runs of the micro-kernel, but for the last. */
static void cut_party(const wh_plan *plan, wh_party *party, wh_grain grain) {
    party->blocks = 0;
    party->block_heads = 1;
    if (!party->rows) return;
    int64_t rows = wh_ceil_div(party->rows, wh_ceil_div(party->rows, grain.rows));
    party->block_rows = (int)(rows > WH_JOB_ROWS / 2 ? wh_round_up(rows, RUN_ROWS) : rows);
    party->blocks = (int)wh_ceil_div(party->rows, party->block_rows);
    party->block_heads = heads_for(plan, party, grain);
}

double wh_make_blocks(wh_plan *plan, wh_grain *grain) {
    wh_grain given = *grain;
    double cost = 0;
    grain->rows = grain->heads = 1;
    plan->block_count = 0;
    for (int p = 0; p < plan->party_count; p++) {
        wh_party *party = &plan->parties[p];
        cut_party(plan, party, given);
        party->first_block = plan->block_count;
        plan->block_count += wh_blocks_of(plan, party);
        int alike = plan->desc.kv_heads / party->block_heads;
        for (int i = 0; i < party->blocks; i++) {
            wh_block block = wh_block_of(plan, p, i);
            cost += alike * wh_key_cost(plan, &block) * (block.end - block.begin);
            grain->rows = (int)wh_max(grain->rows, block.rows);
            grain->heads = (int)wh_max(grain->heads, block.heads);
        }
    }
    return cost;
}

bool wh_refine(wh_grain *grain) {
    if (grain->heads > 1) grain->heads /= 2;
    else if (grain->rows > RUN_ROWS)
        grain->rows = (int)wh_max(grain->rows * 3 / 4 / RUN_ROWS, 1) * RUN_ROWS;
    else return false;
    return true;
}
