/* Prepares what a batch needs in every layer: its memory, its angles and its plan. */
#include <stdlib.h>

#include "base/parallel.h"
#include "cache/sequence.h"
#include "nn/layer.h"
#include "nn/spread.h"

wh_status wh_step_create(wh_step **step) {
    WH_REQUIRE(step);
    wh_step *made = wh_calloc(1, sizeof *made, "a step");
    wh_status status = made ? wh_plan_create(&made->plan) : WH_NO_MEMORY;
    if (status == WH_OK) *step = made;
    else wh_step_destroy(made);
    return status;
}

void wh_step_destroy(wh_step *step) {
    if (!step) return;
    wh_plan_destroy(step->plan);
    wh_buffer_free(&step->memory);
    free(step);
}

static size_t scratch_bytes(const wh_layer_shape *s, int64_t tokens) {
    size_t whole = wh_linear_scratch_bytes((int)wh_max(s->hidden, s->q_rank), tokens);
    int widest = (int)wh_max(wh_max(s->head_dim, s->value_dim), s->attention.head_dim);
    size_t per_head = wh_size_mul(s->attention.heads, wh_linear_scratch_bytes(widest, tokens));
    return whole > per_head ? whole : per_head;
}

static wh_status allocate(wh_step *step) {
    const wh_layer_shape *s = &step->shape;
    size_t bytes = 0, tokens = step->tokens;
    size_t rows = tokens * s->attention.heads, latent_rows = s->kv_rank ? rows : 0;
    size_t sequences = wh_carve(&bytes, step->batch, sizeof(wh_sequence *));
    size_t token_counts = wh_carve(&bytes, step->batch, sizeof(int32_t));
    size_t key_counts = wh_carve(&bytes, step->batch, sizeof(int32_t));
    size_t positions = wh_carve(&bytes, tokens, sizeof(int32_t));
    size_t angles = wh_carve(&bytes, tokens, sizeof(float) * 2 * s->rotation.pairs);
    size_t projected = wh_carve(&bytes, tokens, sizeof(float) * wh_projected_width(s));
    size_t mixed = wh_carve(&bytes, rows, sizeof(float) * s->attention.value_dim);
    size_t expanded =
        wh_carve(&bytes, latent_rows, sizeof(float) * wh_max(s->head_dim, s->value_dim));
    size_t absorbed = wh_carve(&bytes, latent_rows, sizeof(float) * s->attention.head_dim);
    size_t scratch = wh_carve(&bytes, 1, scratch_bytes(s, step->tokens));
    WH_TRY(wh_buffer_reserve(&step->memory, bytes, "a step's activations"));
    char *memory = step->memory.data;
    step->sequences = (wh_sequence **)(memory + sequences);
    step->token_counts = (int32_t *)(memory + token_counts);
    step->key_counts = (int32_t *)(memory + key_counts);
    step->positions = (int32_t *)(memory + positions);
    step->angles = (float *)(memory + angles);
    step->projected = (float *)(memory + projected);
    step->mixed = (float *)(memory + mixed);
    step->expanded = (float *)(memory + expanded);
    step->absorbed = (float *)(memory + absorbed);
    step->scratch = memory + scratch;
    return WH_OK;
}

static wh_status place_tokens(wh_step *step, const wh_step_desc *desc, wh_counts counts) {
    const int32_t *given = desc->positions;
    int window = step->shape.attention.window;
    step->out_of_order = false;
    for (int64_t b = 0, row = 0; b < step->batch; b++) {
        step->sequences[b] = desc->sequences ? desc->sequences[b] : NULL;
        int start = desc->sequences ? wh_sequence_length(desc->sequences[b]) : 0;
        int count = step->token_counts[b] = wh_count(counts, (int)b);
        WH_TRY(wh_check_range("a sequence's new length", (int64_t)start + count, 0, WH_MAX_TOKENS));
        step->key_counts[b] = start + count;
        for (int i = 0; i < count; i++, row++) {
            step->positions[row] = given ? given[row] : start + i;
            if (!given || i == 0 || given[row] == given[row - 1] + 1LL) continue;
            step->out_of_order = true;
            if (window && start + count > window)
                return WH_FAIL(WH_UNSUPPORTED,
                               "sequence %d is past the window of %d, so its positions must rise "
                               "by one",
                               (int)b, window);
        }
    }
    return WH_OK;
}

static void find_angles(void *context, int64_t token) {
    const wh_step *step = context;
    const wh_rotation *rotation = &step->shape.rotation;
    wh_rotation_angles(rotation, step->positions[token],
                       step->angles + token * 2 * rotation->pairs);
}

wh_status wh_step_prepare(wh_step *step, const wh_layer *like, const wh_step_desc *desc) {
    WH_REQUIRE(step);
    step->prepared = false;
    WH_REQUIRE(like);
    WH_REQUIRE(desc);
    wh_counts counts = {desc->tokens, desc->token_counts};
    step->shape = like->shape;
    step->cached = desc->sequences != NULL;
    step->mask = desc->mask;
    WH_TRY(wh_resolve_batch(desc->batch, desc->token_counts, &step->batch));
    WH_TRY(wh_resolve_threads(desc->threads, &step->threads));
    WH_TRY(wh_check_counts("tokens", counts, step->batch, &step->tokens));
    WH_TRY(wh_check_range("the batch's tokens x heads", step->tokens * like->shape.attention.heads,
                          0, WH_MAX_TOKENS));
    if (step->cached)
        WH_TRY(
            wh_paged_of_sequences(desc->sequences, step->batch, desc->cache_layer, &(wh_paged){0}));
    WH_TRY(allocate(step));
    WH_TRY(place_tokens(step, desc, counts));
    enum { PAIR_COST = 16 }; /* a sine and a cosine, in floats that could be copied meanwhile */
    int pairs = step->shape.rotation.pairs;
    if (pairs) wh_spread_rows(step->tokens, PAIR_COST * pairs, step->threads, find_angles, step);

    wh_attention_desc attention = like->shape.attention;
    attention.batch = step->batch;
    attention.query_counts = step->token_counts;
    attention.key_counts = step->key_counts;
    attention.causal = desc->causal;
    attention.threads = step->threads;
    /* Under a window, the step's own append may give back the pages that the plan would share. */
    wh_kv kv = {.sequences = desc->sequences, .layer = desc->cache_layer};
    WH_TRY(wh_plan_prepare(step->plan, &attention, attention.window ? NULL : &kv));
    step->prepared = true;
    return WH_OK;
}
