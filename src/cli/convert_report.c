/* The report of a conversion, as text and as JSON. */
#include "cli/convert_report.h"

#include "cli/cli.h"

/* In nats a token, which is about 10% of perplexity. */
static const double NOTICEABLE_DIVERGENCE = 0.1;

/* A cache this many times the size of another counts as similar. */
static const double SIMILAR_BYTES = 1.25;

static double bytes_ratio(const wh_quality *a, const wh_quality *b) {
    return (double)a->token_bytes / (double)b->token_bytes;
}

static bool needs_uptraining(const wh_conversion_report *r) {
    return r->converted[0].divergence > NOTICEABLE_DIVERGENCE;
}

/* The original's most faithful quantised cache that is about as small as the result's, or else its
 * smallest. */
static const wh_quality *rival_of(const wh_conversion_report *r) {
    const wh_quality *rival = &r->original[1];
    while (rival < &r->original[WH_ORIGINAL_CACHES - 1] &&
           bytes_ratio(rival, r->converted) > SIMILAR_BYTES)
        rival++;
    return rival;
}

static bool quantising_is_better(const wh_conversion_report *r) {
    const wh_quality *rival = rival_of(r);
    return bytes_ratio(rival, r->converted) <= SIMILAR_BYTES &&
           rival->divergence < r->converted[0].divergence;
}

/* ---- Text ---- */

static void print_rows(const char *name, int kv_heads, const wh_quality *qualities, int count) {
    for (const wh_quality *q = qualities; q < qualities + count; q++)
        printf("%-9s  %8d  %-5s  %11zu  %10.*f  %8.4f  %8.1f\n", name, kv_heads,
               wh_type_name(q->kv_type), q->token_bytes, q->perplexity < 1000 ? 2 : 0,
               q->perplexity, q->divergence, q->decode_speed);
}

static void print_method(const wh_conversion_desc *desc, const wh_conversion_report *r) {
    long long given = r->given_tokens, sampled = r->sampled_tokens;
    if (r->kv_heads == r->kv_heads_before) puts("The weights are the original's.");
    else if (desc->mean) puts("Neighbouring heads were pooled by their mean.");
    else if (!sampled) printf("Calibrated on %lld tokens of %s.\n", given, desc->calibration.name);
    else if (!given) printf("Calibrated on %lld tokens sampled from the original.\n", sampled);
    else
        printf("Calibrated on %lld tokens of %s, and %lld sampled from the original.\n", given,
               desc->calibration.name, sampled);
}

static void print_legend(const wh_conversion_desc *desc, const wh_conversion_report *r) {
    printf("Scored on %lld tokens ", (long long)r->scored_tokens);
    if (r->text == WH_REPORT_GIVEN) printf("of %s", desc->evaluation.name);
    else if (r->text == WH_REPORT_HELD_OUT) printf("from the end of %s", desc->calibration.name);
    else printf("sampled from the original");
    printf("%s.\nKL is from the original, in nats a token. Speed is of decoding one sequence of %d "
           "tokens.\n",
           r->given_tokens + r->sampled_tokens ? ", none used for calibration" : "",
           r->decode_context);
}

static void print_advice(const wh_conversion_desc *desc, const char *folder,
                         const wh_conversion_report *r) {
    const wh_quality *rival = rival_of(r), *result = r->converted;
    if (rival->divergence < result->divergence)
        printf("Quantising is the better choice%s:\n  the original with --kv %s has a KL of %.2g "
               "against %.2g, in %.2f times the bytes.\n",
               quantising_is_better(r) ? "" : ", unless you need the last bytes",
               wh_type_name(rival->kv_type), rival->divergence, result->divergence,
               bytes_ratio(rival, result));
    else
        printf("The result is closer to the original than --kv %s is, which takes %.2f times its "
               "bytes.\n",
               wh_type_name(rival->kv_type), bytes_ratio(rival, result));
    if (needs_uptraining(r))
        printf("The result needs uptraining before use:\n"
               "  python -m writehead.uptrain %s %s OUT --text FILE\n",
               desc->model.name, folder);
}

void convert_print_text(const wh_conversion_desc *desc, const char *folder,
                        const wh_conversion_report *r) {
    printf("Wrote %s: %s, %d heads, KV heads from %d to %d.\n", folder, r->family, r->heads,
           r->kv_heads_before, r->kv_heads);
    print_method(desc, r);
    puts("\nmodel      KV heads  cache  bytes/token  perplexity        KL  tokens/s");
    print_rows("original", r->kv_heads_before, r->original, WH_ORIGINAL_CACHES);
    print_rows("converted", r->kv_heads, r->converted, WH_CONVERTED_CACHES);
    putchar('\n');
    print_legend(desc, r);
    if (r->kv_heads == r->kv_heads_before) return;
    putchar('\n');
    print_advice(desc, folder, r);
}

/* ---- JSON ---- */

/* clang-format off */
static json_t *json_rows(const wh_quality *qualities, int count) {
    json_t *rows = json_object();
    for (const wh_quality *q = qualities; q < qualities + count; q++) {
        json_t *row = json_pack("{sI sf sf sf}",
            "bytes_per_token", (json_int_t)q->token_bytes,
            "perplexity", q->perplexity,
            "kl", q->divergence,
            "tokens_per_second", q->decode_speed);
        if (json_object_set_new(rows, wh_type_name(q->kv_type), row) == 0) continue;
        json_decref(rows);
        return NULL;
    }
    return rows;
}

wh_status convert_print_json(const wh_conversion_desc *desc, const wh_conversion_report *r) {
    static const char *const texts[] = {[WH_REPORT_SAMPLED] = "sampled",
        [WH_REPORT_HELD_OUT] = "held out", [WH_REPORT_GIVEN] = "evaluation"};
    return cli_print_json(json_pack("{ss ss si si sf sf sf sI sI sb sb sI sI sI ss ss so so}",
        "method", desc->mean ? "mean" : "calibrated",
        "model_type", r->family,
        "kv_heads_before", r->kv_heads_before,
        "kv_heads_after", r->kv_heads,
        "perplexity_before", r->original[0].perplexity,
        "perplexity_after", r->converted[0].perplexity,
        "kl", r->converted[0].divergence,
        "bytes_per_token_before", (json_int_t)r->original[0].token_bytes,
        "bytes_per_token_after", (json_int_t)r->converted[0].token_bytes,
        "needs_uptraining", needs_uptraining(r),
        "quantising_is_better", quantising_is_better(r),
        "calibration_file_tokens", (json_int_t)r->given_tokens,
        "calibration_sampled_tokens", (json_int_t)r->sampled_tokens,
        "tokens", (json_int_t)r->scored_tokens,
        "text", texts[r->text],
        "kv", wh_type_name(r->original[0].kv_type),
        "original", json_rows(r->original, WH_ORIGINAL_CACHES),
        "converted", json_rows(r->converted, WH_CONVERTED_CACHES)));
}
/* clang-format on */
