/* A plan as a report for people. */
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/sizes.h"
#include "cli/cli.h"
#include "cli/plan_report.h"

void plan_write_text(FILE *stream, const char *text, bool as_xml) {
    while (*text) {
        utf8proc_int32_t code;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)text, -1, &code);
        if (length < 1 || utf8proc_category(code) == UTF8PROC_CATEGORY_CC || code == 0xFFFE ||
            code == 0xFFFF)
            fputs("\xEF\xBF\xBD", stream);
        else if (as_xml && strchr("<>&", *text)) fprintf(stream, "&#%d;", *text);
        else fwrite(text, 1, length, stream);
        text += wh_max(length, 1);
    }
}

plan_label plan_format_number(int64_t number) {
    char digits[24];
    int count = snprintf(digits, sizeof digits, "%lld", (long long)number), used = 0;
    plan_label grouped = {0};
    for (int i = 0; i < count; i++) {
        if (i > 0 && (count - i) % 3 == 0) grouped.text[used++] = ',';
        grouped.text[used++] = digits[i];
    }
    return grouped;
}

/* To three digits, with a decimal prefix: "16.1 G" and then the unit. */
static plan_label format_decimal(double amount, const char *unit) {
    static const char *const prefixes[] = {"", "k", "M", "G", "T", "P", "E"};
    size_t power = 0;
    for (; amount >= 999.5 && power + 1 < WH_COUNT(prefixes); power++) amount /= 1000;
    plan_label number;
    snprintf(number.text, sizeof number.text, "%.3g %s%s", amount, prefixes[power], unit);
    return number;
}

plan_label plan_format_kind(const wh_layer_outline *layer) {
    plan_label label;
    if (layer->latent)
        snprintf(label.text, sizeof label.text, "MLA, a latent of %d", layer->head_dim);
    else
        snprintf(label.text, sizeof label.text, "%s, %d KV head%s", wh_kind_name(wh_kind_of(layer)),
                 layer->kv_heads, cli_plural(layer->kv_heads));
    return label;
}

/* ---- The model and its cache ---- */

static void print_group(const plan_group *group) {
    const wh_layer_outline *l = group->layer;
    printf("  %3d layer%-2s", group->count, group->count == 1 ? ":" : "s:");
    if (l->kind == WH_LAYER_UNCACHED) {
        printf(" %s, no cache\n", l->recurrent ? "recurrent"
                                  : l->cross   ? "cross-attention"
                                               : "without attention");
        return;
    }
    printf(" %d query head%s, ", l->heads, cli_plural(l->heads));
    if (l->latent) printf("a latent of %d + %d", l->value_dim, l->head_dim - l->value_dim);
    else printf("%d KV head%s of %d", l->kv_heads, cli_plural(l->kv_heads), l->head_dim);
    if (!l->latent && l->value_dim != l->head_dim) printf(" and %d", l->value_dim);
    if (l->window)
        printf(", %s of %s", l->chunked ? "chunks" : "a window",
               plan_format_number(l->window).text);
    printf("%s\n", l->kind == WH_LAYER_BORROWED ? ", on an earlier layer's cache" : "");
}

static void print_model(const plan_report *report) {
    const wh_outline *outline = &report->outline;
    if (report->name) {
        plan_write_text(stdout, report->name, false);
        fputs(": ", stdout);
    }
    fputs(wh_kind_name(wh_kind_of(wh_typical_layer(outline))), stdout);
    if (*outline->model_type) fputs(", ", stdout);
    plan_write_text(stdout, outline->model_type, false);
    if (outline->context)
        printf(", a context of %s tokens", plan_format_number(outline->context).text);
    putchar('\n');
    for (int i = 0; i < report->group_count; i++) print_group(&report->groups[i]);
}

static void print_bytes(const char *label, int64_t bytes) {
    printf("  %-24s%11s %21s bytes\n", label, cli_format_size((double)bytes).text,
           plan_format_number(bytes).text);
}

static void print_cache(const plan_report *report) {
    const wh_workload *w = &report->workload;
    const wh_footprint *f = &report->footprint;
    printf("\nKV cache in %s, for %s sequence%s of %s token%s\n",
           cli_format_kv_types((cli_kv_types){w->type, w->value_type}).text,
           plan_format_number(w->batch).text, cli_plural(w->batch),
           plan_format_number(w->tokens).text, cli_plural(w->tokens));
    print_bytes("one token", f->token_bytes);
    print_bytes("total", f->total_bytes);
    print_bytes("allocated, in pages", f->allocated_bytes);
    if (f->unwindowed_bytes != f->total_bytes)
        print_bytes("if windows kept it all", f->unwindowed_bytes);
}

static void print_variants(const plan_report *report) {
    static const wh_type types[] = {WH_F32, WH_BF16, WH_INT8, WH_INT4};
    wh_kind own = wh_kind_of(wh_typical_layer(&report->outline));
    printf("\n%-26s%11s %11s %11s %11s\n", "The total as", "f32", "f16, bf16", "int8", "int4");
    for (wh_kind kind = 0; kind < WH_KINDS; kind++) {
        const plan_variant *variant = &report->variants[kind];
        if (!variant->outline.layer_count) continue;
        const wh_layer_outline *layer = wh_typical_layer(&variant->outline);
        printf("%c %-23s", kind == own ? '*' : ' ', plan_format_kind(layer).text);
        for (size_t i = 0; i < WH_COUNT(types); i++)
            printf(" %11s",
                   cli_format_size((double)variant->footprints[types[i]].total_bytes).text);
        putchar('\n');
    }
}

/* ---- Weights, memory and speed ---- */

static void print_parameters(double count, const char *words) {
    if (count >= 1e9) printf(", %.2f billion %s", count / 1e9, words);
    else if (count >= 1e6) printf(", %.1f million %s", count / 1e6, words);
    else printf(", %s %s", plan_format_number((int64_t)count).text, words);
}

static void print_weights(const plan_report *report) {
    const wh_parameters *p = &report->parameters;
    printf("\nWeights");
    if (!report->weight_bytes_given) printf(" in %s", wh_type_name(report->weight_type));
    if (p->total > 0) print_parameters(p->total, "parameters");
    if (p->routed > 0) print_parameters(wh_parameters_active(p, 1), "active");
    putchar('\n');
    print_bytes("total", report->weight_bytes);
}

static void print_fit(const char *label, wh_fit fit) {
    printf("  %-22s%23s %23s\n", label,
           fit.tokens == WH_UNLIMITED ? "any number" : plan_format_number(fit.tokens).text,
           plan_format_number(fit.sequences).text);
}

static void print_memory(const plan_report *report) {
    char title[64], tokens[64], sequences[64];
    const wh_workload *w = &report->workload;
    snprintf(title, sizeof title, "What fits in %s", cli_format_size((double)report->memory).text);
    if (w->batch == 1) snprintf(tokens, sizeof tokens, "tokens");
    else snprintf(tokens, sizeof tokens, "tokens in each of %s", plan_format_number(w->batch).text);
    snprintf(sequences, sizeof sequences, "sequences of %s", plan_format_number(w->tokens).text);
    printf("\n%-24s%23s %23s\n", title, tokens, sequences);
    print_fit("the cache alone", report->fit);
    if (report->weight_bytes > report->memory)
        printf("  %-22s%23s\n", "after the weights", "the weights do not fit");
    else if (report->weight_bytes) print_fit("after the weights", report->fit_after_weights);
}

static void print_part(const plan_report *report, plan_part part) {
    wh_work work = report->work[part], rates = report->rates[part];
    printf("  %-24s%11s %11s", plan_part_name(part), cli_format_size(work.bytes).text,
           format_decimal(work.operations, "op").text);
    if (rates.bytes > 0) {
        printf(" %8.2f ms  ", 1e3 * wh_least_seconds(work, rates));
        if (rates.operations > 0)
            printf("%s, with %s", plan_bound(report, part),
                   format_decimal(rates.operations, "op/s").text);
        else
            printf("bytes, given %s or more",
                   format_decimal(work.operations / work.bytes * rates.bytes, "op/s").text);
    }
    putchar('\n');
}

static void print_speed(const plan_report *report) {
    double seconds = report->step_seconds;
    printf("\n%-26s%11s %11s", "One decode step", "reads", "computes");
    if (seconds > 0) printf(" %11s  bound by", "takes");
    putchar('\n');
    for (plan_part part = 0; part < PLAN_PARTS; part++)
        if (report->work[part].bytes > 0) print_part(report, part);
    if (seconds == 0) {
        printf("  --bandwidth or --measure turns these into a bound on speed.\n");
        return;
    }
    int batch = report->workload.batch;
    printf("  At %s: at most %.*f tokens/s",
           format_decimal(report->rates[PLAN_ATTENTION].bytes, "B/s").text,
           batch / seconds < 1 ? 3 : 1, batch / seconds);
    if (batch > 1) printf(", or %.*f for each sequence", seconds > 1 ? 3 : 1, 1 / seconds);
    printf("%s\n", report->weight_bytes ? "" : ", without the weights");
}

/* ---- What was assumed ---- */

static void print_assumed(const char *key, const json_t *value) {
    printf("  %s = ", key);
    if (json_is_string(value)) fputs(json_string_value(value), stdout);
    else json_dumpf(value, stdout, JSON_ENCODE_ANY);
    putchar('\n');
}

static void print_remarks(const wh_outline *outline) {
    const char *key;
    json_t *value;
    if (json_object_size(outline->assumed)) printf("\nAssumed\n");
    json_object_foreach(outline->assumed, key, value) print_assumed(key, value);
    if (json_array_size(outline->notes)) printf("\nNotes\n");
    for (size_t i = 0; i < json_array_size(outline->notes); i++) {
        fputs("  ", stdout);
        plan_write_text(stdout, json_string_value(json_array_get(outline->notes, i)), false);
        putchar('\n');
    }
}

void plan_print(const plan_report *report) {
    print_model(report);
    print_cache(report);
    print_variants(report);
    if (report->weight_bytes) print_weights(report);
    if (report->memory) print_memory(report);
    print_speed(report);
    print_remarks(&report->outline);
}
