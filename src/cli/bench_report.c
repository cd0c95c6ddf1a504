/* Prints the attention benchmark's results, for people and for scripts. */
#include "cli/bench_report.h"

#include <stdio.h>

#include "base/sizes.h"
#include "cli/cli.h"

enum { MODEL_LAYERS = 32 }; /* of the model that a comparison stands for */

static const char *binding_limit(const bench_result *result) {
    return result->memory_binds ? "memory" : "arithmetic";
}

/* ---- JSON ---- */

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

json_t *bench_report_case_json(const bench_report *report, int index) {
    json_t *object = shape_json(&report->cases[index]);
    if (!report->isa) return object;
    if (json_object_update_new(object, result_json(report, &report->results[index])) == 0)
        return object;
    json_decref(object);
    return NULL;
}

json_t *bench_report_json(const bench_report *report) {
    json_t *cases = json_array();
    for (int i = 0; i < report->count; i++) {
        if (json_array_append_new(cases, bench_report_case_json(report, i)) == 0) continue;
        json_decref(cases);
        return NULL;
    }
    return json_pack("{so}", "cases", cases);
}

/* ---- Tables ---- */

static void print_method(const bench_report *report) {
    int threads = report->method.threads;
    printf("%s %s, %s, %d thread%s\n\n", wh_type_name(report->cases[0].type),
           report->method.plain ? "plain tensors" : "paged cache", report->isa, threads,
           threads == 1 ? "" : "s");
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

void bench_report_print(const bench_report *report) {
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
}

/* In the largest unit that needs no rounding. */
static void print_exact_size(size_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes % 1024 == 0 && unit + 1 < WH_COUNT(units); unit++) bytes /= 1024;
    printf("%8zu %-3s", bytes, units[unit]);
}

void bench_report_print_comparison(const bench_report *report) {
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
