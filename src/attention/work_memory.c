/* Lays out a counted plan's lists, its partial states and its workers' scratch memory. */
#include "attention/plan.h"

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

wh_status wh_allocate_work(wh_plan *plan) {
    size_t bytes = 0, state_bytes = wh_state_floats(plan->desc.value_dim) * sizeof(float);
    plan->scratch = scratch_for(plan);
    size_t blocks = wh_carve(&bytes, plan->block_count, sizeof *plan->blocks);
    size_t tasks = wh_carve(&bytes, plan->task_count, sizeof *plan->tasks);
    size_t share_ends = wh_carve(&bytes, plan->share_count, sizeof *plan->share_ends);
    size_t merges = wh_carve(&bytes, plan->merge_count, sizeof *plan->merges);
    size_t partials = wh_carve(&bytes, plan->partial_count, state_bytes);
    size_t workers =
        wh_carve(&bytes, wh_min(plan->threads, plan->share_count), plan->scratch.bytes);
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
