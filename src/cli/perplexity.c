/* writehead perplexity: how well a model predicts a text. */
#include <math.h>

#include "base/error.h"
#include "base/sizes.h"
#include "cli/commands.h"
#include "cli/runner.h"

enum { DEFAULT_CONTEXT = 2048, MAX_LOGIT_BYTES = 64 << 20 };

typedef struct score {
    int context;    /* tokens in a window */
    int chunk;      /* tokens in a pass */
    int64_t tokens; /* predicted so far */
    int64_t total;  /* to predict */
    double loss;    /* the sum of their negative log-probabilities */
} score;

/* Predicts each token of ids[count] but the first, from those before it. */
static wh_status score_window(runner *r, const int32_t *ids, int count, score *s) {
    WH_TRY(wh_sequence_truncate(r->sequence, 0));
    for (int done = 0, rows; done < count - 1; done += rows) {
        rows = (int)wh_min(s->chunk, count - 1 - done);
        WH_TRY(runner_feed(r, ids + done, rows, rows));
        for (int row = 0; row < rows; row++) {
            double logprob;
            WH_TRY(runner_logprob(r, row, ids[done + row + 1], &logprob));
            s->loss -= logprob;
        }
        s->tokens += rows;

        char detail[32];
        snprintf(detail, sizeof detail, "perplexity %.6g", exp(s->loss / (double)s->tokens));
        progress_show(&r->progress, "scoring", s->tokens, s->total, detail);
    }
    return WH_OK;
}

static wh_status score_file(runner *r, const char *path, score *s) {
    int64_t count = (int64_t)r->id_count;
    if (!s->context) s->context = (int)wh_max(2, wh_min(DEFAULT_CONTEXT, r->info->context));
    if (s->context > r->info->context)
        return WH_FAIL(WH_INVALID, "--context is %d, but the model's context is %d", s->context,
                       r->info->context);
    if (count < 2) return WH_FAIL(WH_INVALID, "%s is too short: it must have 2 tokens", path);

    int longest = (int)wh_min(s->context, count);
    int64_t logit_rows = wh_max(1, MAX_LOGIT_BYTES / (r->info->vocabulary * (int)sizeof(float)));
    s->chunk = (int)wh_min(wh_min(r->options.prefill_chunk, longest), logit_rows);
    s->total = count - wh_ceil_div(count, s->context);
    WH_TRY(runner_load(r, longest, s->chunk));
    for (int64_t start = 0; start < count; start += s->context)
        WH_TRY(score_window(r, r->ids + start, (int)wh_min(s->context, count - start), s));
    return WH_OK;
}

static wh_status print_score(const runner *r, const score *s, bool json) {
    double perplexity = exp(s->loss / (double)s->tokens);
    if (json)
        return cli_print_json(json_pack("{sf sI sI si}", "perplexity", perplexity, "tokens",
                                        (json_int_t)s->tokens, "file_tokens",
                                        (json_int_t)r->id_count, "context", s->context));
    printf("perplexity %.4f over %lld tokens, in windows of %d\n", perplexity, (long long)s->tokens,
           s->context);
    return WH_OK;
}

int cli_perplexity(int argc, const char **argv) {
    runner_options options = {0};
    const char *path = NULL;
    score s = {0};
    bool json = false;
    cli_syntax syntax = {
        .about = "Measures how well a model predicts a UTF-8 text; lower is better. The text is\n"
                 "cut into windows that do not overlap, and each token but a window's first is\n"
                 "scored. MODEL is a folder or a Hugging Face name; a FILE of - is standard input.",
        .example = "writehead perplexity gpt2 README.md --context 512",
        .operands = {{"MODEL", &options.model}, {"FILE", &path}},
        .options =
            {
                {"context", "N", "tokens in a window (default: the model's context, up to 2048)",
                 .integer = &s.context, .low = 2, .high = WH_MAX_TOKENS},
                runner_weights_option(&options),
                runner_kv_option(&options),
                runner_chunk_option(&options),
                cli_threads_option(&options.threads),
                cli_json_option(&json),
            },
    };
    int code;
    if (!cli_parse(&syntax, argc, argv, &code)) return code;

    runner r = {0};
    wh_status status = runner_open(&r, &options, NULL, path);
    if (status == WH_OK) status = score_file(&r, path, &s);
    if (status == WH_OK) status = print_score(&r, &s, json);
    runner_close(&r);
    return cli_finish(status);
}
