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
                        .type = &options->weights};
}

cli_option runner_kv_option(runner_options *options) {
    return (cli_option){"kv", "TYPE",
                        "the cache's type: f32, f16 or bf16 (default: the checkpoint's)",
                        .type = &options->kv};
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

wh_status runner_load(runner *r, int max_tokens, int max_outputs) {
    WH_TRY(wh_model_load(r->model, r->options.weights, r->options.threads));
    if (!r->options.kv) r->options.kv = r->info->checkpoint_type;
    WH_TRY(wh_model_create_cache(r->model, r->options.kv, max_tokens, &r->cache));
    WH_TRY(wh_sequence_create(r->cache, &r->sequence));
    WH_TRY(wh_pass_create(&r->pass));
    r->output_rows = wh_calloc(max_outputs, sizeof *r->output_rows, "the logits");
    r->logits = wh_calloc(max_outputs, r->info->vocabulary * sizeof *r->logits, "the logits");
    return r->output_rows && r->logits ? WH_OK : WH_NO_MEMORY;
}

wh_status runner_feed(runner *r, const int32_t *ids, int count, int outputs) {
    for (int i = 0; i < outputs; i++) r->output_rows[i] = count - outputs + i;
    wh_batch batch = {
        .count = 1,
        .sequences = &r->sequence,
        .token_counts = &count,
        .ids = ids,
        .outputs = outputs,
        .output_rows = r->output_rows,
        .logits = r->logits,
        .threads = r->options.threads,
    };
    return wh_model_forward(r->model, r->pass, &batch);
}

wh_status runner_logprob(const runner *r, int row, int32_t id, double *logprob) {
    const float *logits = r->logits + (size_t)row * r->info->vocabulary;
    *logprob = logits[id] - wh_log_sum_exp(logits, r->info->vocabulary);
    if (isfinite(*logprob)) return WH_OK;
    return WH_FAIL(WH_INVALID, "a logit is not a finite number; " RUNNER_NOT_FINITE);
}

void runner_close(runner *r) {
    progress_end(&r->progress);
    free(r->logits);
    free(r->output_rows);
    wh_pass_destroy(r->pass);
    wh_cache_destroy(r->cache);
    free(r->ids);
    wh_tokenizer_destroy(r->tokenizer);
    wh_model_destroy(r->model);
}
