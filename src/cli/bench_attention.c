/* writehead bench attention: chooses the cases from the command line and measures them. */
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "cli/bench_report.h"
#include "cli/cli.h"
#include "cli/commands.h"

typedef struct options {
    bench_case shape; /* a size that was not given is 0 */
    const char *name;
    bench_method method;
    bool list, compare, json;
} options;

static bool parse(options *o, int argc, const char **argv, int *code) {
    bench_case *s = &o->shape;
    cli_syntax syntax = {
        .about = "Times one layer of causal attention on random data, and the floor that this\n"
                 "machine's memory bandwidth and arithmetic rate set for it.",
        .example = "writehead bench attention --heads 32 --kv-heads 8 --head-dim 128 --tokens 8192",
        .options = {
            {"case", "NAME", "a standard shape, or 'all'", .text = &o->name},
            {"list", NULL, "show the standard shapes, and time nothing", .flag = &o->list},
            {"compare", NULL, "show MHA, GQA and MQA side by side", .flag = &o->compare},
            {"batch", "N", "sequences (default: 1)", .integer = &s->batch, .low = 1, WH_MAX_BATCH},
            {"heads", "N", "query heads (default: 32)", .integer = &s->heads, .low = 1,
             WH_MAX_HEADS},
            {"kv-heads", "N", "key and value heads (default: --heads; GQA's with --compare)",
             .integer = &s->kv_heads, .low = 1, WH_MAX_HEADS},
            {"head-dim", "N", "width of a key (default: 128)", .integer = &s->head_dim, .low = 1,
             WH_MAX_DIM},
            {"value-dim", "N", "width of a value (default: --head-dim)", .integer = &s->value_dim,
             .low = 1, WH_MAX_DIM},
            {"queries", "N", "new tokens in a sequence (default: 1)", .integer = &s->queries,
             .low = 1, WH_MAX_TOKENS},
            {"tokens", "N", "keys in a sequence, the new tokens' included (default: 8192)",
             .integer = &s->tokens, .low = 1, WH_MAX_TOKENS},
            {"layers", "N", "caches to read in turn (default: 256 MiB of them; prefill: 1)",
             .integer = &s->layers, .low = 1, BENCH_MAX_LAYERS},
            {"latent", NULL, "MLA: the values are the front of the keys", .flag = &s->latent},
            {"window", "N", "keys that a query sees (default: all)", .integer = &s->window,
             .low = 1, WH_MAX_TOKENS},
            {"shared", "N", "leading tokens that the sequences share (default: 0)",
             .integer = &s->shared, .low = 0, WH_MAX_TOKENS},
            {"kv", "TYPE", "f32, f16, bf16 (default), int8 or int4", .type = &s->type},
            {"plain", NULL, "use row-major tensors, not the paged cache", .flag = &o->method.plain},
            {"seconds", "S", "time to spend timing a shape (default: 0.4)",
             .real = &o->method.seconds, .low = 0, 3600},
            cli_threads_option(&o->method.threads),
            cli_json_option(&o->json),
        }};
    return cli_parse(&syntax, argc, argv, code);
}

/* ---- Choosing the cases ---- */

static wh_status add_case(bench_report *report, const options *o, bench_case shape) {
    shape.type = o->shape.type;
    if (o->shape.layers) shape.layers = o->shape.layers;
    WH_TRY(bench_case_complete(&shape));
    report->cases[report->count++] = shape;
    return WH_OK;
}

static wh_status add_standard_cases(bench_report *report, const options *o) {
    const bench_case *s = &o->shape;
    if (o->compare || s->batch || s->heads || s->kv_heads || s->head_dim || s->value_dim ||
        s->queries || s->tokens || s->latent || s->window || s->shared)
        return WH_FAIL(WH_INVALID, "%s has its own shapes; leave out --compare and the sizes",
                       o->list ? "--list" : "--case");
    bool all = !o->name || strcmp(o->name, "all") == 0;
    for (const bench_case *c = bench_cases; c < bench_cases + BENCH_CASES; c++)
        if (all || strcmp(o->name, c->name) == 0) WH_TRY(add_case(report, o, *c));
    if (report->count) return WH_OK;
    return WH_FAIL(WH_INVALID, "--case is '%s'; it must be 'all' or a name from --list", o->name);
}

static bench_case given_shape(bench_case shape, const char *name, int kv_heads) {
    shape.name = name;
    if (!shape.batch) shape.batch = 1;
    if (!shape.heads) shape.heads = 32;
    shape.kv_heads = kv_heads ? kv_heads : shape.heads;
    if (!shape.head_dim) shape.head_dim = 128;
    if (!shape.value_dim) shape.value_dim = shape.head_dim;
    if (!shape.queries) shape.queries = 1;
    if (!shape.tokens) shape.tokens = 8192;
    return shape;
}

/* The most KV heads that leave groups of at least four, or else two KV heads; 1 if none divide. */
static int usual_kv_heads(int heads) {
    int kv_heads = (int)wh_max(2, heads / 4);
    while (heads % kv_heads) kv_heads--;
    return kv_heads;
}

static wh_status add_comparison(bench_report *report, const options *o) {
    if (o->shape.queries > 1)
        return WH_FAIL(WH_INVALID, "--compare times one new token; leave out --queries");
    bench_case mha = given_shape(o->shape, "MHA", 0);
    int grouped = o->shape.kv_heads ? o->shape.kv_heads : usual_kv_heads(mha.heads);
    WH_TRY(add_case(report, o, mha));
    if (grouped != 1 && grouped != mha.heads)
        WH_TRY(add_case(report, o, given_shape(o->shape, "GQA", grouped)));
    return add_case(report, o, given_shape(o->shape, "MQA", 1));
}

static wh_status add_cases(bench_report *report, const options *o) {
    if (o->method.plain && (o->shape.shared || !wh_is_float(o->shape.type)))
        return WH_FAIL(WH_INVALID, "--plain has no pages to share or to quantise");
    if (o->name || o->list) return add_standard_cases(report, o);
    if (o->compare) return add_comparison(report, o);
    return add_case(report, o, given_shape(o->shape, "custom", o->shape.kv_heads));
}

/* ---- The command ---- */

static wh_status run(bench_report *report, const options *o) {
    if (!o->list) {
        WH_TRY(wh_isa(&report->isa));
        for (int i = 0; i < report->count; i++)
            WH_TRY(bench_measure(&report->cases[i], &report->method, &report->results[i]));
    }
    if (o->json) {
        bool single = report->count == 1 && !o->list;
        return cli_print_json(single ? bench_report_case_json(report, 0)
                                     : bench_report_json(report));
    }
    if (o->compare) bench_report_print_comparison(report);
    else bench_report_print(report);
    return WH_OK;
}

int cli_bench_attention(int argc, const char **argv) {
    options o = {.shape.type = WH_BF16,
                 .method = {.threads = wh_default_threads(), .seconds = 0.4}};
    int code;
    if (!parse(&o, argc, argv, &code)) return code;
    bench_report report = {.method = o.method};
    if (add_cases(&report, &o) != WH_OK) return cli_usage_error(argv[0], "%s", wh_last_error());
    return cli_finish(run(&report, &o));
}
