/* Sets up a model for one sequence and feeds it tokens. */
#include "cli/runner.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "cli/text_file.h"
#include "layer/rowwise.h"

enum { DEFAULT_PREFILL_CHUNK = 256 };

cli_option runner_weights_option(runner_options *options) {
    return (cli_option){"weights", "TYPE", "f32, f16 or bf16 (default: the checkpoint's)",
                        .float_type = &options->weights};
}

cli_option runner_kv_option(runner_options *options) {
    return (cli_option){"kv", "TYPE",
                        "the cache's type: f32, f16, bf16, int8 or int4, or KEYS,VALUES such as "
                        "int8,int4 (default: the checkpoint's)",
                        .kv_types = &options->kv};
}

cli_option runner_chunk_option(runner_options *options) {
    const char *help = "the most tokens in one pass (default: 256)";
    return (cli_option){
        "prefill-chunk",      "N", help, .integer = &options->prefill_chunk, .low = 1,
        .high = WH_MAX_TOKENS};
}

static wh_status open_and_encode(runner *r, const char *text, const char *source) {
    wh_model_desc desc = {r->options.model, progress_download, &r->progress, r->options.identify};
    WH_TRY(wh_model_open(&desc, &r->model));
    r->info = wh_model_get_info(r->model);
    WH_TRY(wh_model_open_tokenizer(r->model, &r->tokenizer));
    wh_status status =
        wh_tokenizer_encode(r->tokenizer, text, strlen(text), true, &r->ids, &r->id_count);
    if (status != WH_OK) return WH_FAIL(status, "%s: %s", source, wh_last_error());

    for (size_t i = 0; i < r->id_count; i++)
        if (r->ids[i] >= r->info->vocabulary)
            return WH_FAIL(WH_INVALID, "%s has token %d, but the model's vocab_size is %d", source,
                           r->ids[i], r->info->vocabulary);
    return WH_OK;
}

wh_status runner_open(runner *r, const runner_options *options, const char *text,
                      const char *path) {
    r->options = *options;
    if (!options->prefill_chunk) r->options.prefill_chunk = DEFAULT_PREFILL_CHUNK;
    WH_TRY(wh_resolve_threads(options->threads, &r->options.threads));
    if (text) return open_and_encode(r, text, "the prompt");

    char *content = NULL;
    wh_status status = text_file_read(path, &content);
    if (status == WH_OK) status = open_and_encode(r, content, path);
    free(content);
    return status;
}

static wh_status create_state(const runner *r, cli_kv_types kv, int max_tokens, int max_outputs,
                              runner_state *state) {
    WH_TRY(wh_model_create_cache(r->model, kv.keys, kv.values, max_tokens, &state->cache));
    WH_TRY(wh_sequence_create(state->cache, &state->sequence));
    state->logits = wh_calloc(max_outputs, r->info->vocabulary * sizeof(float), "the logits");
    return state->logits ? WH_OK : WH_NO_MEMORY;
}

static void destroy_state(runner_state *state) {
    free(state->logits);
    wh_cache_destroy(state->cache);
}

wh_status runner_load(runner *r, int max_tokens, int max_outputs) {
    runner_options *o = &r->options;
    WH_TRY(wh_model_load(r->model, o->weights, o->threads));
    if (!o->kv.keys) o->kv.keys = o->kv.values = r->info->checkpoint_type;
    WH_TRY(create_state(r, o->kv, max_tokens, max_outputs, &r->state));
    if (o->baseline_kv.keys)
        WH_TRY(create_state(r, o->baseline_kv, max_tokens, max_outputs, &r->baseline));
    WH_TRY(wh_pass_create(&r->pass));
    r->output_rows = wh_calloc(max_outputs, sizeof *r->output_rows, "the logits");
    return r->output_rows ? WH_OK : WH_NO_MEMORY;
}

wh_status runner_feed(runner *r, const int32_t *ids, int count, int outputs) {
    for (int i = 0; i < outputs; i++) r->output_rows[i] = count - outputs + i;
    wh_batch batch = {
        .count = 1,
        .sequences = &r->state.sequence,
        .token_counts = &count,
        .ids = ids,
        .outputs = outputs,
        .output_rows = r->output_rows,
        .logits = r->state.logits,
        .threads = r->options.threads,
    };
    WH_TRY(wh_model_forward(r->model, r->pass, &batch));
    if (!r->baseline.cache) return WH_OK;
    batch.sequences = &r->baseline.sequence;
    batch.logits = r->baseline.logits;
    return wh_model_forward(r->model, r->pass, &batch);
}

wh_status runner_logprob(const runner *r, const float *logits, int32_t id, double *logprob) {
    *logprob = logits[id] - wh_log_sum_exp(logits, r->info->vocabulary);
    if (isfinite(*logprob)) return WH_OK;
    return WH_FAIL(WH_INVALID, "a logit is not a finite number; " RUNNER_NOT_FINITE);
}

void runner_close(runner *r) {
    progress_end(&r->progress);
    free(r->output_rows);
    wh_pass_destroy(r->pass);
    destroy_state(&r->baseline);
    destroy_state(&r->state);
    free(r->ids);
    wh_tokenizer_destroy(r->tokenizer);
    wh_model_destroy(r->model);
}
