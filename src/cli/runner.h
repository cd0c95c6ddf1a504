/* A model, its tokenizer and one sequence: what generate and perplexity both run on. */
#ifndef WH_CLI_RUNNER_H
#define WH_CLI_RUNNER_H

#include "cli/cli.h"
#include "cli/progress.h"
#include "writehead/model.h"

/* Zero means the default. */
typedef struct runner_options {
    const char *model;
    wh_type weights;
    cli_kv_types kv, baseline_kv; /* by default there is no baseline */
    int threads, prefill_chunk;
    bool identify; /* as in wh_model_desc */
} runner_options;

cli_option runner_weights_option(runner_options *options);
cli_option runner_kv_option(runner_options *options);
cli_option runner_chunk_option(runner_options *options);

/* What to tell the user about a logit that is NaN or infinite. */
#define RUNNER_NOT_FINITE "the weights are broken, or f16 overflowed (try --weights f32 --kv f32)"

/* The text so far in one type of cache, and what the model makes of it. */
typedef struct runner_state {
    wh_cache *cache;
    wh_sequence *sequence;
    float *logits; /* [max_outputs][vocabulary] */
} runner_state;

/* A zeroed runner may be closed, as may one whose opening failed. */
typedef struct runner {
    runner_options options;
    progress_bar progress;
    wh_model *model;
    const wh_model_info *info;
    wh_tokenizer *tokenizer;
    int32_t *ids; /* [id_count]: the user's text */
    size_t id_count;

    runner_state state, baseline; /* the baseline, if any, is fed the same tokens */
    wh_pass *pass;
    int32_t *output_rows; /* [max_outputs] */
} runner;

/* Opens the model and encodes the user's text, which is in the file `path` if text is NULL. The
 * weights are not touched, so that a bad request fails early. */
wh_status runner_open(runner *r, const runner_options *options, const char *text, const char *path);

/* Loads the weights and makes an empty sequence with room for max_tokens. */
wh_status runner_load(runner *r, int max_tokens, int max_outputs);

/* Appends ids[count] in one pass. The logits of the last `outputs` of them go to each state. */
wh_status runner_feed(runner *r, const int32_t *ids, int count, int outputs);

/* The log-probability of a token under one row of logits. */
wh_status runner_logprob(const runner *r, const float *logits, int32_t id, double *logprob);

void runner_close(runner *r);

#endif
