/* writehead bench attention: chooses the cases from the command line, and prints their times. */
#include <math.h>
#include <string.h>

#include "base/error.h"
#include "benchmark/benchmark.h"
#include "cli/cli.h"
#include "formats/formats.h"

enum { MAX_CASES = 256 };

typedef struct attention_bench_options {
    bench_case shape; /* a size that was not given is 0 */
    const char *name;
    int random, seed;
    bench_method method;
    bool list, compare, json;
} attention_bench_options;

typedef struct bench_report {
    bench_method method;
    const char *isa; /* NULL if the cases are only listed, and have no results */
    int count;
    bench_case cases[MAX_CASES];
    bench_result results[MAX_CASES];
} bench_report;

static bool parse(attention_bench_options *o, int argc, const char **argv, int *code) {
    bench_case *s = &o->shape;
    cli_syntax syntax = {
        .about = "Times one layer of causal attention on random data, and the floor that this\n"
                 "machine's memory bandwidth and arithmetic rate set for it.",
        .example = "writehead bench attention --heads 32 --kv-heads 8 --head-dim 128 --tokens 8192",
        .options = {
            {"case", "NAME", "a standard shape, or 'all'", .text = &o->name},
            {"random", "N", "this many shapes, drawn at random", .integer = &o->random, .low = 1,
             MAX_CASES},
            {"seed", "N", "which shapes those are (default: 0)", .integer = &o->seed, .low = 0,
             INT32_MAX},
            {"list", NULL, "show the standard or random shapes, and time nothing",
             .flag = &o->list},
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
            {"kv", "TYPE", "the cache's type (default: bf16)", .type = &s->type},
            {"plain", NULL, "use row-major tensors, not the paged cache", .flag = &o->method.plain},
            {"seconds", "S", "time to spend timing a shape (default: 0.4)",
             .real = &o->method.seconds, .low = 0, 3600},
            cli_threads_option(&o->method.threads),
            cli_json_option(&o->json),
        }};
    return cli_parse(&syntax, argc, argv, code);
}

/* ---- Choosing the cases ---- */

static wh_status check_shape(const bench_case *shape) {
    WH_TRY(wh_check_range("--kv-heads", shape->kv_heads, 1, shape->heads));
    WH_TRY(wh_check_range("--queries", shape->queries, 1, shape->tokens));
    if (shape->heads % shape->kv_heads)
        return WH_FAIL(WH_INVALID, "--kv-heads is %d; it must divide --heads, which is %d",
                       shape->kv_heads, shape->heads);
    WH_TRY(wh_check_range("--shared", shape->shared, 0, shape->tokens - shape->queries));
    if (shape->shared && shape->window)
        return WH_FAIL(WH_INVALID, "give --shared or --window, not both");
    wh_kv_shape kv = bench_case_kv_shape(shape);
    return wh_page_bytes(&kv, &(size_t){0});
}

static wh_status add_case(bench_report *report, const attention_bench_options *o,
                          bench_case shape) {
    shape.type = o->shape.type;
    WH_TRY(check_shape(&shape));
    if (o->shape.layers) shape.layers = o->shape.layers;
    if (!shape.layers) shape.layers = bench_case_usual_layers(&shape);
    report->cases[report->count++] = shape;
    return WH_OK;
}

static wh_status add_ready_cases(bench_report *report, const attention_bench_options *o) {
    const bench_case *s = &o->shape;
    if (o->compare || s->batch || s->heads || s->kv_heads || s->head_dim || s->value_dim ||
        s->queries || s->tokens || s->latent || s->window || s->shared)
        return WH_FAIL(WH_INVALID, "%s has its own shapes; leave out --compare and the sizes",
                       o->random ? "--random"
                       : o->list ? "--list"
                                 : "--case");
    if (o->random && o->name) return WH_FAIL(WH_INVALID, "give --case or --random, not both");
    for (int i = 0; i < o->random; i++) WH_TRY(add_case(report, o, bench_random_case(o->seed, i)));
    if (o->random) return WH_OK;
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

static wh_status add_comparison(bench_report *report, const attention_bench_options *o) {
    if (o->shape.queries > 1)
        return WH_FAIL(WH_INVALID, "--compare times one new token; leave out --queries");
    bench_case mha = given_shape(o->shape, "MHA", 0);
    int grouped = o->shape.kv_heads ? o->shape.kv_heads : usual_kv_heads(mha.heads);
    WH_TRY(add_case(report, o, mha));
    if (grouped != 1 && grouped != mha.heads)
        WH_TRY(add_case(report, o, given_shape(o->shape, "GQA", grouped)));
    return add_case(report, o, given_shape(o->shape, "MQA", 1));
}

static wh_status add_cases(bench_report *report, const attention_bench_options *o) {
    if (o->method.plain && (o->shape.shared || !wh_serves(o->shape.type, WH_FOR_TENSORS)))
        return WH_FAIL(WH_INVALID, "--plain has no pages to share or to quantise");
    if (o->seed && !o->random) return WH_FAIL(WH_INVALID, "--seed needs --random");
    if (o->name || o->list || o->random) return add_ready_cases(report, o);
    if (o->compare) return add_comparison(report, o);
    return add_case(report, o, given_shape(o->shape, "custom", o->shape.kv_heads));
}

/* The geometric mean of the floor's share of the time. */
static double mean_share(const bench_report *report) {
    double logs = 0;
    for (const bench_result *r = report->results; r < report->results + report->count; r++)
        logs += log(r->floor_microseconds / r->microseconds);
    return exp(logs / report->count);
}

/* ---- JSON ---- */

static const char *binding_limit(const bench_result *result) {
    return result->memory_binds ? "memory" : "arithmetic";
}

static json_t *shape_json(const bench_case *shape) {
    return json_pack("{ss si si si si si si si si sb si si ss sI sf}", "name", shape->name, "batch",
                     shape->batch, "heads", shape->heads, "kv_heads", shape->kv_heads, "head_dim",
                     shape->head_dim, "value_dim", shape->value_dim, "queries", shape->queries,
                     "tokens", shape->tokens, "layers", shape->layers, "latent", shape->latent,
                     "window", shape->window, "shared", shape->shared, "kv",
                     wh_type_name(shape->type), "cache_bytes", (json_int_t)bench_case_bytes(shape),
                     "operations", bench_case_operations(shape));
}

static json_t *result_json(const bench_report *report, const bench_result *result) {
    /* The error is null if the output is not finite. */
    return json_pack("{sf sf ss sf sf si so? sb ss si}", "microseconds", result->microseconds,
                     "floor_microseconds", result->floor_microseconds, "bound",
                     binding_limit(result), "bytes_per_second", result->bytes_per_second,
                     "operations_per_second", result->operations_per_second, "passes",
                     result->passes, "relative_error", json_real(result->relative_error), "plain",
                     report->method.plain, "isa", report->isa, "threads", report->method.threads);
}

static json_t *case_json(const bench_report *report, int index) {
    json_t *shape = shape_json(&report->cases[index]);
    return report->isa ? cli_json_merge(shape, result_json(report, &report->results[index]))
                       : shape;
}

static json_t *report_json(const bench_report *report) {
    if (report->count == 1 && report->isa) return case_json(report, 0);
    json_t *cases = json_array();
    for (int i = 0; i < report->count; i++) cases = cli_json_append(cases, case_json(report, i));
    if (!report->isa) return json_pack("{so}", "cases", cases);
    return json_pack("{so sf}", "cases", cases, "mean_share", mean_share(report));
}

/* ---- Tables ---- */

static void print_method(const bench_report *report) {
    int threads = report->method.threads;
    printf("%s %s, %s, %d thread%s\n\n", wh_type_name(report->cases[0].type),
           report->method.plain ? "plain tensors" : "paged cache", report->isa, threads,
           cli_plural(threads));
}

static void print_shape(const bench_case *shape) {
    char heads[32], dims[32], tokens[32];
    snprintf(heads, sizeof heads, "%d/%d", shape->heads, shape->kv_heads);
    snprintf(dims, sizeof dims, "%d/%d", shape->head_dim, shape->value_dim);
    snprintf(tokens, sizeof tokens, "%d x %d", shape->queries, shape->tokens);
    printf("%-11s %5d %8s %8s %14s %6d %10s", shape->name, shape->batch, heads, dims, tokens,
           shape->layers, cli_format_size((double)bench_case_bytes(shape)).text);
}

static void print_result(const bench_result *result) {
    printf(" %10.1f %10.1f %4.0f%% %8.1e  %s, ", result->microseconds, result->floor_microseconds,
           100 * result->floor_microseconds / result->microseconds, result->relative_error,
           binding_limit(result));
    if (result->memory_binds) printf("%.0f GB/s", result->bytes_per_second * 1e-9);
    else printf("%.0f Gop/s", result->operations_per_second * 1e-9);
}

static void print_table(const bench_report *report) {
    if (report->isa) {
        printf("One layer's attention: ");
        print_method(report);
    }
    printf("%-11s %5s %8s %8s %14s %6s %10s", "case", "batch", "heads/KV", "K/V dim",
           "queries x keys", "layers", "cache");
    if (report->isa)
        printf(" %10s %10s %5s %8s  bound by", "time us", "floor us", "share", "error");
    putchar('\n');
    for (int i = 0; i < report->count; i++) {
        print_shape(&report->cases[i]);
        if (report->isa) print_result(&report->results[i]);
        putchar('\n');
    }
    if (report->isa && report->count > 1)
        printf("\nGeometric mean of the shares: %.1f%%\n", 100 * mean_share(report));
}

/* In the largest unit that needs no rounding. */
static void print_exact_size(size_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes % 1024 == 0 && unit + 1 < WH_COUNT(units); unit++) bytes /= 1024;
    printf("%8zu %-3s", bytes, units[unit]);
}

/* Cases that differ only in their KV heads, as a whole model and relative to the first. */
static void print_comparison(const bench_report *report) {
    enum { MODEL_LAYERS = 32 };
    const bench_case *first = &report->cases[0];
    printf("Attention for one new token in a %d-layer model: %d heads of %d, %d tokens of context",
           MODEL_LAYERS, first->heads, first->head_dim, first->tokens);
    if (first->batch > 1) printf(", %d sequences", first->batch);
    printf("\nMeasured here: ");
    print_method(report);
    printf("%-4s %8s %12s %8s %12s %7s %12s\n", "", "KV heads", "KV cache", "smaller", "time",
           "faster", "floor");
    for (int i = 0; i < report->count; i++) {
        const bench_case *shape = &report->cases[i];
        const bench_result *result = &report->results[i];
        printf("%-4s %8d ", shape->name, shape->kv_heads);
        print_exact_size(MODEL_LAYERS * bench_case_bytes(shape));
        printf(" %7.3gx %9.2f ms %6.1fx %9.2f ms (%s)\n", (double)first->kv_heads / shape->kv_heads,
               MODEL_LAYERS * result->microseconds * 1e-3,
               report->results[0].microseconds / result->microseconds,
               MODEL_LAYERS * result->floor_microseconds * 1e-3, binding_limit(result));
    }
    printf(
        "\nThe floor is this machine's time just to read the cache or just to do the arithmetic,\n"
        "whichever is longer.\n");
}

/* ---- The command ---- */

static wh_status run(bench_report *report, const attention_bench_options *o) {
    if (!o->list) WH_TRY(wh_isa(&report->isa));
    for (int i = 0; !o->list && i < report->count; i++) {
        wh_status status = bench_attention(&report->cases[i], &o->method, &report->results[i]);
        if (status == WH_NO_MEMORY)
            return WH_FAIL(status, "%s; lower --batch, --tokens or --queries", wh_last_error());
        WH_TRY(status);
    }
    if (o->json) return cli_print_json(report_json(report));
    if (o->compare) print_comparison(report);
    else print_table(report);
    return WH_OK;
}

int cli_bench_attention(int argc, const char **argv) {
    attention_bench_options o = {.shape.type = WH_BF16,
                                 .method = {.threads = wh_default_threads(), .seconds = 0.4}};
    int code;
    if (!parse(&o, argc, argv, &code)) return code;
    bench_report report = {.method = o.method};
    if (add_cases(&report, &o) != WH_OK) return cli_usage_error(argv[0], "%s", wh_last_error());
    return cli_finish(run(&report, &o));
}
