/* The forward pass of every family, over a ragged batch. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "model/model.h"
#include "nn/layer.h"
#include "nn/rowwise.h"

struct wh_pass {
    wh_step *steps[WH_ATTENTION_KINDS];
    wh_buffer starts;   /* [batch]: each sequence's length before the pass */
    wh_buffer places;   /* [rows]: each token's in its sequence, for learned positions */
    wh_buffer alibi;    /* its mask */
    wh_buffer residual; /* [rows][hidden] */
    wh_buffer branch;   /* [rows][hidden]: what goes into attention or the MLP, and comes out */
    wh_buffer beside;   /* [rows][hidden]: attention's output, if the MLP runs beside it */
    wh_buffer scratch;  /* for the MLP and the head */
};

wh_status wh_pass_create(wh_pass **pass) {
    WH_REQUIRE(pass);
    wh_pass *made = wh_calloc(1, sizeof *made, "a pass");
    wh_status status = made ? WH_OK : WH_NO_MEMORY;
    for (int i = 0; status == WH_OK && i < WH_ATTENTION_KINDS; i++)
        status = wh_step_create(&made->steps[i]);
    if (status == WH_OK) *pass = made;
    else wh_pass_destroy(made);
    return status;
}

void wh_pass_destroy(wh_pass *pass) {
    if (!pass) return;
    for (int i = 0; i < WH_ATTENTION_KINDS; i++) wh_step_destroy(pass->steps[i]);
    wh_buffer_free(&pass->starts);
    wh_buffer_free(&pass->places);
    wh_buffer_free(&pass->alibi);
    wh_buffer_free(&pass->residual);
    wh_buffer_free(&pass->branch);
    wh_buffer_free(&pass->beside);
    wh_buffer_free(&pass->scratch);
    free(pass);
}

/* ---- Before the pass ---- */

static wh_status check_tokens(const wh_model_config *c, const wh_batch *batch, int64_t *rows) {
    WH_TRY(wh_check_range("the batch's count", batch->count, 1, WH_MAX_BATCH));
    WH_REQUIRE(batch->sequences);
    WH_REQUIRE(batch->token_counts);
    WH_REQUIRE(batch->ids);
    *rows = 0;
    for (int b = 0; b < batch->count; b++) {
        WH_REQUIRE(batch->sequences[b]);
        WH_TRY(wh_check_range("a token count", batch->token_counts[b], 1, WH_MAX_TOKENS));
        int64_t length = (int64_t)wh_sequence_length(batch->sequences[b]) + batch->token_counts[b];
        if (length > c->context)
            return WH_FAIL(WH_INVALID,
                           "sequence %d would have %lld tokens; the model's context is %d", b,
                           (long long)length, c->context);
        *rows += batch->token_counts[b];
    }
    for (int64_t row = 0; row < *rows; row++)
        WH_TRY(wh_check_range("a token id", batch->ids[row], 0, c->vocabulary - 1));
    return WH_OK;
}

static wh_status check_outputs(const wh_batch *batch, int64_t rows) {
    WH_TRY(wh_check_range("outputs", batch->outputs, 0, rows));
    if (batch->outputs == 0) return WH_OK;
    WH_REQUIRE(batch->output_rows);
    WH_REQUIRE(batch->logits);
    for (int i = 0; i < batch->outputs; i++) {
        int64_t least = i ? batch->output_rows[i - 1] + 1LL : 0;
        WH_TRY(wh_check_range("an output row", batch->output_rows[i], least, rows - 1));
    }
    return WH_OK;
}

static wh_status reserve(const wh_model_config *c, wh_pass *pass, int sequences, int64_t rows) {
    const char *what = "a forward pass";
    size_t bytes = wh_size_mul(rows, c->hidden * sizeof(float));
    WH_TRY(wh_buffer_reserve(&pass->starts, sequences * sizeof(int), what));
    WH_TRY(wh_buffer_reserve(&pass->places, rows * sizeof(int32_t), what));
    WH_TRY(wh_buffer_reserve(&pass->residual, bytes, what));
    WH_TRY(wh_buffer_reserve(&pass->branch, bytes, what));
    if (c->family.parallel) WH_TRY(wh_buffer_reserve(&pass->beside, bytes, what));
    WH_TRY(wh_buffer_reserve(&pass->scratch, wh_linear_scratch_bytes(c->hidden, rows), what));
    for (const wh_layer_config *l = c->layers; l < c->layers + c->layer_count; l++)
        WH_TRY(
            wh_buffer_reserve(&pass->scratch, wh_feed_forward_scratch_bytes(&l->mlp, rows), what));
    return WH_OK;
}

/* Notes where each sequence starts, and prepares a step for each kind of attention. */
static wh_status prepare(const wh_model *model, wh_pass *pass, const wh_batch *batch, int threads) {
    const wh_model_config *c = &model->config;
    int *starts = pass->starts.data, longest = 0;
    for (int b = 0; b < batch->count; b++) {
        starts[b] = wh_sequence_length(batch->sequences[b]);
        longest = (int)wh_max(longest, starts[b] + batch->token_counts[b]);
    }
    wh_step_desc step = {
        .batch = batch->count,
        .token_counts = batch->token_counts,
        .sequences = batch->sequences,
        .causal = true,
        .threads = threads,
    };
    if (c->family.alibi)
        WH_TRY(wh_alibi_mask(c->layers[0].heads, c->layers[0].head_dim, longest, &pass->alibi,
                             &step.mask));
    bool prepared[WH_ATTENTION_KINDS] = {false};
    for (int layer = 0; layer < c->layer_count; layer++) {
        wh_attention_kind kind = c->layers[layer].attention_kind;
        if (prepared[kind]) continue;
        prepared[kind] = true;
        step.cache_layer = layer;
        int window = c->layers[layer].window;
        bool sparse = batch->sparse > 0 && (!window || window >= WH_SPARSE_MIN_KEYS);
        step.sparse = sparse ? batch->sparse : 0;
        step.sparse_from = sparse ? batch->sparse_from : NULL;
        step.keys_read = sparse ? batch->keys_read : NULL;
        WH_TRY(wh_step_prepare(pass->steps[kind], model->weights->blocks[layer].attention, &step));
    }
    return WH_OK;
}

/* ---- The pass ---- */

/* Puts each token's embedding in the residual, and its position's, if learned, in the branch. */
static void embed(const wh_model *model, wh_pass *pass, const wh_batch *batch, float *residual,
                  int threads) {
    const wh_weights *weights = model->weights;
    const int *starts = pass->starts.data;
    int32_t *places = pass->places.data;
    int64_t hidden = model->config.hidden, rows = 0;
    for (int b = 0; b < batch->count; b++)
        for (int t = 0; t < batch->token_counts[b]; t++) places[rows++] = starts[b] + t;
    wh_linear_get_rows(weights->embedding, batch->ids, rows, residual, threads);
    if (weights->positions)
        wh_linear_get_rows(weights->positions, places, rows, pass->branch.data, threads);
    if (!model->config.family.scaled_embedding) return;
    float scale = sqrtf((float)hidden);
    for (int64_t i = 0; i < rows * hidden; i++) residual[i] *= scale;
}

/* Moves the output rows of x, which is [rows][width], to its front. */
static void keep_outputs(const wh_batch *batch, float *x, int64_t width) {
    for (int i = 0; i < batch->outputs; i++)
        memmove(x + i * width, x + batch->output_rows[i] * width, width * sizeof *x);
}

/* y = norm(x), if the family has that norm. */
static void normalize(const wh_norm *norm, float *x, int64_t rows, float *y, int threads) {
    if (norm->weight) wh_add_and_normalize(norm, x, NULL, rows, y, threads);
}

/* Adds attention's output to the residual, and leaves the MLP's in the branch. In a parallel
 * block the MLP reads a norm of the layer's input: the MLP's own, or else the one that attention
 * read. */
static void finish_block(const wh_model_config *c, const wh_block_weights *block, wh_pass *pass,
                         float *residual, float *attended, int64_t rows, int threads) {
    float *branch = pass->branch.data;
    normalize(&block->attention_output_norm, attended, rows, attended, threads);
    if (c->family.parallel) {
        normalize(&block->mlp_norm, residual, rows, branch, threads);
        wh_add_rows(residual, attended, rows, c->hidden, threads);
    } else {
        wh_add_and_normalize(&block->mlp_norm, residual, attended, rows, branch, threads);
    }
    wh_feed_forward_apply(&block->feed_forward, branch, rows, pass->scratch.data, threads);
    normalize(&block->mlp_output_norm, branch, rows, branch, threads);
}

/* The MLP's output stays in the branch until the next norm adds it to the residual. */
static wh_status run(const wh_model *model, wh_pass *pass, const wh_batch *batch, int64_t rows,
                     int threads) {
    const wh_model_config *c = &model->config;
    const wh_weights *weights = model->weights;
    float *residual = pass->residual.data, *branch = pass->branch.data;
    float *attended = c->family.parallel ? pass->beside.data : branch;

    embed(model, pass, batch, residual, threads);
    for (int layer = 0; layer < c->layer_count; layer++) {
        const wh_block_weights *block = &weights->blocks[layer];
        const float *addend = layer > 0 || weights->positions ? branch : NULL;
        wh_add_and_normalize(&block->attention_norm, residual, addend, rows, branch, threads);
        wh_step *step = pass->steps[c->layers[layer].attention_kind];
        bool last = layer == c->layer_count - 1;
        if (last && !batch->outputs) return wh_layer_append(block->attention, step, layer, branch);
        WH_TRY(wh_layer_forward(block->attention, step, layer, branch, attended));

        if (last) { /* no row reads another from here on */
            keep_outputs(batch, residual, c->hidden);
            keep_outputs(batch, branch, c->hidden);
            if (attended != branch) keep_outputs(batch, attended, c->hidden);
            rows = batch->outputs;
        }
        finish_block(c, block, pass, residual, attended, rows, threads);
    }
    wh_add_and_normalize(&weights->final_norm, residual, branch, rows, branch, threads);
    wh_linear_apply(weights->head, branch, rows, batch->logits, pass->scratch.data, threads);
    return WH_OK;
}

typedef struct running {
    const wh_model *model;
    wh_pass *pass;
    const wh_batch *batch;
    int64_t rows;
    int threads;
    wh_status status;
} running;

static void lead_team(void *context) {
    running *r = context;
    r->status = run(r->model, r->pass, r->batch, r->rows, r->threads);
}

wh_status wh_model_forward(const wh_model *model, wh_pass *pass, const wh_batch *batch) {
    WH_TRY(wh_model_check_loaded(model));
    WH_REQUIRE(pass);
    WH_REQUIRE(batch);
    int threads;
    int64_t rows;
    WH_TRY(wh_resolve_threads(batch->threads, &threads));
    WH_TRY(check_tokens(&model->config, batch, &rows));
    WH_TRY(check_outputs(batch, rows));
    WH_TRY(wh_model_check_sparse(batch->sparse));
    if (batch->sparse > 0) WH_REQUIRE(batch->sparse_from);
    WH_TRY(reserve(&model->config, pass, batch->count, rows));
    WH_TRY(prepare(model, pass, batch, threads));

    const int *starts = pass->starts.data;
    running r = {model, pass, batch, rows, threads};
    wh_with_team(threads, lead_team, &r);
    wh_status status = r.status;
    /* A sequence's length counts the tokens that every layer holds, so it has not moved if the pass
     * failed, or if the cache has layers that the model lacks. */
    if (status == WH_OK && wh_sequence_length(batch->sequences[0]) == starts[0])
        status = WH_FAIL(WH_INVALID, "the cache has more layers than the model's %d",
                         model->config.layer_count);
    if (status != WH_OK)
        for (int b = 0; b < batch->count; b++) wh_sequence_truncate(batch->sequences[b], starts[b]);
    return status;
}

/* ---- In stages ---- */

wh_status wh_pass_embed(const wh_model *model, wh_pass *pass, const wh_batch *batch, int64_t rows,
                        float *residual) {
    const wh_model_config *c = &model->config;
    WH_TRY(reserve(c, pass, batch->count, rows));
    memset(pass->starts.data, 0, batch->count * sizeof(int));
    embed(model, pass, batch, residual, batch->threads);
    if (model->weights->positions)
        wh_add_rows(residual, pass->branch.data, rows, c->hidden, batch->threads);
    return WH_OK;
}

wh_status wh_pass_finish_layer(const wh_model *model, wh_pass *pass, int layer, float *residual,
                               float *attended, int64_t rows, int threads) {
    const wh_model_config *c = &model->config;
    WH_TRY(reserve(c, pass, 1, rows));
    finish_block(c, &model->weights->blocks[layer], pass, residual, attended, rows, threads);
    wh_add_rows(residual, pass->branch.data, rows, c->hidden, threads);
    return WH_OK;
}

const float *wh_pass_head_inputs(const wh_pass *pass) { return pass->branch.data; }
