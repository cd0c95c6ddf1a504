/* The forward pass of every family, over a ragged batch. */
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "layer/rowwise.h"
#include "model/model.h"

struct wh_pass {
    wh_step *step;
    wh_buffer starts;   /* [batch]: each sequence's length before the pass */
    wh_buffer residual; /* [rows][hidden] */
    wh_buffer branch;   /* [rows][hidden]: what goes into attention or the MLP, and comes out */
    wh_buffer raised;   /* [rows][mlp_width], twice as wide with a gate */
    wh_buffer scratch;  /* for wh_linear_apply */
};

wh_status wh_pass_create(wh_pass **pass) {
    WH_REQUIRE(pass);
    wh_pass *made = wh_calloc(1, sizeof *made, "a pass");
    if (!made) return WH_NO_MEMORY;
    wh_status status = wh_step_create(&made->step);
    if (status == WH_OK) *pass = made;
    else free(made);
    return status;
}

void wh_pass_destroy(wh_pass *pass) {
    if (!pass) return;
    wh_step_destroy(pass->step);
    wh_buffer_free(&pass->starts);
    wh_buffer_free(&pass->residual);
    wh_buffer_free(&pass->branch);
    wh_buffer_free(&pass->raised);
    wh_buffer_free(&pass->scratch);
    free(pass);
}

static bool is_gated(const wh_architecture *a) { return a->family->names->gate != NULL; }

/* ---- Before the pass ---- */

static wh_status check_tokens(const wh_architecture *a, const wh_batch *batch, int64_t *rows) {
    WH_TRY(wh_check_range("the batch's count", batch->count, 1, WH_MAX_BATCH));
    WH_REQUIRE(batch->sequences);
    WH_REQUIRE(batch->token_counts);
    WH_REQUIRE(batch->ids);
    *rows = 0;
    for (int b = 0; b < batch->count; b++) {
        WH_REQUIRE(batch->sequences[b]);
        WH_TRY(wh_check_range("a token count", batch->token_counts[b], 1, WH_MAX_TOKENS));
        int64_t length = (int64_t)wh_sequence_length(batch->sequences[b]) + batch->token_counts[b];
        if (length > a->context)
            return WH_FAIL(WH_INVALID,
                           "sequence %d would have %lld tokens; the model's context is %d", b,
                           (long long)length, a->context);
        *rows += batch->token_counts[b];
    }
    for (int64_t row = 0; row < *rows; row++)
        WH_TRY(wh_check_range("a token id", batch->ids[row], 0, a->vocabulary - 1));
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

static wh_status reserve(const wh_architecture *a, wh_pass *pass, int sequences, int64_t rows) {
    const char *what = "a forward pass";
    size_t narrow = wh_size_mul(rows, a->hidden * sizeof(float));
    size_t wide = wh_size_mul(rows, a->mlp_width * sizeof(float));
    WH_TRY(wh_buffer_reserve(&pass->starts, sequences * sizeof(int), what));
    WH_TRY(wh_buffer_reserve(&pass->residual, narrow, what));
    WH_TRY(wh_buffer_reserve(&pass->branch, narrow, what));
    WH_TRY(wh_buffer_reserve(&pass->raised, wh_size_mul(wide, is_gated(a) ? 2 : 1), what));
    int most_inputs = (int)wh_max(a->hidden, a->mlp_width);
    return wh_buffer_reserve(&pass->scratch, wh_linear_scratch_bytes(most_inputs, rows), what);
}

/* ---- The pass ---- */

/* Puts each token's embedding in the residual, and its position's, if learned, in the branch. */
static void embed(const wh_model *model, wh_pass *pass, const wh_batch *batch) {
    const wh_weights *weights = model->weights;
    const int *starts = pass->starts.data;
    float *residual = pass->residual.data, *branch = pass->branch.data;
    int64_t hidden = model->architecture.hidden, row = 0;
    for (int b = 0; b < batch->count; b++) {
        for (int t = 0; t < batch->token_counts[b]; t++, row++) {
            wh_linear_get_row(weights->embedding, batch->ids[row], residual + row * hidden);
            if (weights->positions)
                wh_linear_get_row(weights->positions, starts[b] + t, branch + row * hidden);
        }
    }
}

/* Moves the output rows of x, which is [rows][width], to its front. */
static void keep_outputs(const wh_batch *batch, float *x, int64_t width) {
    for (int i = 0; i < batch->outputs; i++)
        memmove(x + i * width, x + batch->output_rows[i] * width, width * sizeof *x);
}

/* branch = W_down f(W_up branch) */
static void apply_mlp(const wh_architecture *a, const wh_block *block, wh_pass *pass, int64_t rows,
                      int threads) {
    float *branch = pass->branch.data, *raised = pass->raised.data;
    wh_linear_apply(block->up, branch, rows, raised, pass->scratch.data, threads);
    wh_linear_apply_activated(block->down, a->activation, is_gated(a), raised, rows, branch,
                              pass->scratch.data, threads);
}

/* Each norm first adds the branch before it to the residual. */
static wh_status run(const wh_model *model, wh_pass *pass, const wh_batch *batch, int64_t rows,
                     int threads) {
    const wh_architecture *a = &model->architecture;
    const wh_weights *weights = model->weights;
    float *residual = pass->residual.data, *branch = pass->branch.data;

    embed(model, pass, batch);
    for (int layer = 0; layer < a->layers; layer++) {
        const wh_block *block = &weights->blocks[layer];
        const float *addend = layer > 0 || weights->positions ? branch : NULL;
        wh_add_and_normalize(&block->attention_norm, residual, addend, rows, branch, threads);
        WH_TRY(wh_layer_forward(block->attention, pass->step, layer, branch, branch));

        if (layer == a->layers - 1) { /* no row reads another from here on */
            if (batch->outputs == 0) return WH_OK;
            keep_outputs(batch, residual, a->hidden);
            keep_outputs(batch, branch, a->hidden);
            rows = batch->outputs;
        }
        wh_add_and_normalize(&block->mlp_norm, residual, branch, rows, branch, threads);
        apply_mlp(a, block, pass, rows, threads);
    }
    wh_add_and_normalize(&weights->final_norm, residual, branch, rows, branch, threads);
    wh_linear_apply(weights->head, branch, rows, batch->logits, pass->scratch.data, threads);
    return WH_OK;
}

wh_status wh_model_forward(const wh_model *model, wh_pass *pass, const wh_batch *batch) {
    WH_TRY(wh_model_check_loaded(model));
    WH_REQUIRE(pass);
    WH_REQUIRE(batch);
    int threads;
    int64_t rows;
    WH_TRY(wh_resolve_threads(batch->threads, &threads));
    WH_TRY(check_tokens(&model->architecture, batch, &rows));
    WH_TRY(check_outputs(batch, rows));
    WH_TRY(reserve(&model->architecture, pass, batch->count, rows));
    wh_step_desc step = {
        .batch = batch->count,
        .token_counts = batch->token_counts,
        .sequences = batch->sequences,
        .causal = true,
        .threads = threads,
    };
    WH_TRY(wh_step_prepare(pass->step, model->weights->blocks[0].attention, &step));

    int *starts = pass->starts.data;
    for (int b = 0; b < batch->count; b++) starts[b] = wh_sequence_length(batch->sequences[b]);
    wh_status status = run(model, pass, batch, rows, threads);
    /* A sequence's length counts the tokens that every layer holds, so it has not moved if the pass
     * failed, or if the cache has layers that the model lacks. */
    if (status == WH_OK && wh_sequence_length(batch->sequences[0]) == starts[0])
        status = WH_FAIL(WH_INVALID, "the cache has more layers than the model's %d",
                         model->architecture.layers);
    if (status != WH_OK)
        for (int b = 0; b < batch->count; b++) wh_sequence_truncate(batch->sequences[b], starts[b]);
    return status;
}
