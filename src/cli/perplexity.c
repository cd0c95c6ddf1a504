/* writehead perplexity: how well a model predicts a text. */
#include <math.h>

#include "base/error.h"
#include "base/sizes.h"
#include "cli/commands.h"
#include "cli/runner.h"
#include "layer/rowwise.h"

enum { DEFAULT_CONTEXT = 2048, MAX_LOGIT_BYTES = 64 << 20 };

typedef struct score {
    int context;    /* tokens in a window */
    int chunk;      /* tokens in a pass */
    int64_t tokens; /* predicted so far */
    int64_t total;  /* to predict */
    double loss;    /* the sum of their negative log-probabilities */
    double baseline_loss;
    double divergence; /* the sum of KL(baseline || ours) */
} score;

/* KL(p || q) in nats, from their logits[count]. */
static double divergence(const float *p, const float *q, int count) {
    double p_total = wh_log_sum_exp(p, count), q_total = wh_log_sum_exp(q, count), sum = 0;
    for (int i = 0; i < count; i++) {
        double log_p = p[i] - p_total, log_q = q[i] - q_total;
        if (log_p > -INFINITY) sum += exp(log_p) * (log_p - log_q);
    }
    return fmax(sum, 0); /* rounding can leave it just below */
}

static wh_status score_token(const runner *r, int row, int32_t id, score *s) {
    size_t at = (size_t)row * r->info->vocabulary;
    double logprob;
    WH_TRY(runner_logprob(r, r->state.logits + at, id, &logprob));
    s->loss -= logprob;
    s->tokens++;
    if (!r->baseline.cache) return WH_OK;
    WH_TRY(runner_logprob(r, r->baseline.logits + at, id, &logprob));
    s->baseline_loss -= logprob;
    s->divergence += divergence(r->baseline.logits + at, r->state.logits + at, r->info->vocabulary);
    return WH_OK;
}

/* Predicts each token of ids[count] but the first, from those before it. */
static wh_status score_window(runner *r, const int32_t *ids, int count, score *s) {
    WH_TRY(wh_sequence_truncate(r->state.sequence, 0));
    if (r->baseline.cache) WH_TRY(wh_sequence_truncate(r->baseline.sequence, 0));
    for (int done = 0, rows; done < count - 1; done += rows) {
        rows = (int)wh_min(s->chunk, count - 1 - done);
        WH_TRY(runner_feed(r, ids + done, rows, rows));
        for (int row = 0; row < rows; row++) WH_TRY(score_token(r, row, ids[done + row + 1], s));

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
    int64_t row_bytes =
        r->info->vocabulary * (r->options.baseline_kv.keys ? 2L : 1L) * (int)sizeof(float);
    int64_t logit_rows = wh_max(1, MAX_LOGIT_BYTES / row_bytes);
    s->chunk = (int)wh_min(wh_min(r->options.prefill_chunk, longest), logit_rows);
    s->total = count - wh_ceil_div(count, s->context);
    WH_TRY(runner_load(r, longest, s->chunk));
    for (int64_t start = 0; start < count; start += s->context)
        WH_TRY(score_window(r, r->ids + start, (int)wh_min(s->context, count - start), s));
    return WH_OK;
}

static double bytes_ratio(const runner *r) {
    return (double)wh_cache_get_usage(r->state.cache).total_bytes /
           (double)wh_cache_get_usage(r->baseline.cache).total_bytes;
}

static wh_status print_json(const runner *r, const score *s) {
    double tokens = (double)s->tokens;
    /* clang-format off */
    json_t *result = json_pack("{sf sI sI si ss}",
        "perplexity", exp(s->loss / tokens),
        "tokens", (json_int_t)s->tokens,
        "file_tokens", (json_int_t)r->id_count,
        "context", s->context,
        "kv", cli_format_kv_types(r->options.kv).text);
    if (r->baseline.cache && json_object_update_new(result, json_pack("{ss sf sf sf}",
        "baseline_kv", cli_format_kv_types(r->options.baseline_kv).text,
        "baseline_perplexity", exp(s->baseline_loss / tokens),
        "kl", s->divergence / tokens,
        "bytes_ratio", bytes_ratio(r))) != 0) {
        json_decref(result);
        result = NULL;
    }
    /* clang-format on */
    return cli_print_json(result);
}

static wh_status print_text(const runner *r, const score *s) {
    double tokens = (double)s->tokens;
    printf("perplexity %.4f over %lld tokens, in windows of %d\n", exp(s->loss / tokens),
           (long long)s->tokens, s->context);
    if (r->baseline.cache)
        printf("%s against %s: perplexity %+.2f%% from %.4f, mean KL %.3g, %.1f%% of the bytes\n",
               cli_format_kv_types(r->options.kv).text,
               cli_format_kv_types(r->options.baseline_kv).text,
               100 * expm1((s->loss - s->baseline_loss) / tokens), exp(s->baseline_loss / tokens),
               s->divergence / tokens, 100 * bytes_ratio(r));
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
                {"baseline-kv", "TYPE", "also run a cache of this type, and compare --kv with it",
                 .kv_types = &options.baseline_kv},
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
    if (status == WH_OK) status = json ? print_json(&r, &s) : print_text(&r, &s);
    runner_close(&r);
    return cli_finish(status);
}
