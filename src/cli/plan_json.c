/* A plan as JSON. What is not known, or was not asked for, is null. */
#include <math.h>

#include "cli/cli.h"
#include "cli/plan_report.h"

static json_t *integer_if(bool known, int64_t value) {
    return known ? json_integer(value) : json_null();
}
static json_t *real_if(bool known, double value) { return known ? json_real(value) : json_null(); }

/* Where any context fits, scripts still get a number: the longest that a sequence can be. */
static json_t *tokens_json(bool known, wh_fit fit) {
    return integer_if(known, fit.tokens == WH_UNLIMITED ? WH_MAX_TOKENS : fit.tokens);
}

/* Takes both over. NULL if either is, so that a failure reaches the top. */
static json_t *append(json_t *array, json_t *value) {
    if (json_array_append_new(array, value) == 0) return array;
    json_decref(array);
    return NULL;
}

static json_t *merge(json_t *object, json_t *more) {
    if (json_object_update_new(object, more) == 0) return object;
    json_decref(object);
    return NULL;
}

static json_t *groups_json(const plan_report *report) {
    static const char *const caches[] = {
        [WH_LAYER_CACHED] = "own", [WH_LAYER_BORROWED] = "borrowed", [WH_LAYER_UNCACHED] = "none"};
    json_t *groups = json_array();
    for (int i = 0; i < report->group_count; i++) {
        const wh_layer_outline *l = report->groups[i].layer;
        groups = append(
            groups, json_pack("{si ss si si si si si sb sb}", "layers", report->groups[i].count,
                              "cache", caches[l->kind], "heads", l->heads, "kv_heads", l->kv_heads,
                              "head_dim", l->head_dim, "value_dim", l->value_dim, "window",
                              l->window, "chunked", l->chunked, "recurrent", l->recurrent));
    }
    return groups;
}

static json_t *model_json(const plan_report *report) {
    const wh_outline *outline = &report->outline;
    const wh_layer_outline *typical = wh_typical_layer(outline);
    int cached = 0;
    for (int i = 0; i < outline->layer_count; i++)
        cached += outline->layers[i].kind == WH_LAYER_CACHED;
    return json_pack("{ss ss? si si si si si si so so}", "kind", wh_kind_name(wh_kind_of(typical)),
                     "model_type", *outline->model_type ? outline->model_type : NULL, "layers",
                     outline->layer_count, "cached_layers", cached, "heads", typical->heads,
                     "kv_heads", typical->kv_heads, "head_dim", typical->head_dim, "value_dim",
                     typical->value_dim, "context", integer_if(outline->context, outline->context),
                     "layer_groups", groups_json(report));
}

static json_t *cache_json(const plan_report *report) {
    const wh_workload *w = &report->workload;
    const wh_footprint *f = &report->footprint;
    return json_pack("{si si ss sI sI sI sI}", "tokens", w->tokens, "batch", w->batch, "kv",
                     cli_format_kv_types((cli_kv_types){w->type, w->value_type}).text,
                     "bytes_per_token", (json_int_t)f->token_bytes, "total_bytes",
                     (json_int_t)f->total_bytes, "allocated_bytes", (json_int_t)f->allocated_bytes,
                     "unwindowed_bytes", (json_int_t)f->unwindowed_bytes);
}

static json_t *memory_json(const plan_report *report) {
    const wh_parameters *p = &report->parameters;
    bool given = report->memory, weighed = report->weight_bytes, counted = p->total > 0;
    return json_pack(
        "{so so ss? so so so so so so}", "parameters", integer_if(counted, (int64_t)p->total),
        "active_parameters", integer_if(counted, llround(wh_parameters_active(p, 1))), "weights",
        weighed ? wh_type_name(report->weight_type) : NULL, "weight_bytes",
        integer_if(weighed, report->weight_bytes), "memory_bytes",
        integer_if(given, report->memory), "max_tokens", tokens_json(given, report->fit),
        "max_sequences", integer_if(given, report->fit.sequences), "max_tokens_after_weights",
        tokens_json(given && weighed, report->fit_after_weights), "max_sequences_after_weights",
        integer_if(given && weighed, report->fit_after_weights.sequences));
}

static json_t *alternatives_json(const plan_report *report) {
    json_t *rows = json_array();
    for (wh_kind kind = 0; kind < WH_KINDS; kind++) {
        const plan_variant *v = &report->variants[kind];
        for (wh_type type = WH_F32; v->outline.layer_count && type <= WH_INT4; type++)
            rows = append(
                rows, json_pack("{ss si ss sI sI so}", "kind", wh_kind_name(kind), "kv_heads",
                                wh_typical_layer(&v->outline)->kv_heads, "kv", wh_type_name(type),
                                "bytes_per_token", (json_int_t)v->footprints[type].token_bytes,
                                "total_bytes", (json_int_t)v->footprints[type].total_bytes,
                                "max_tokens", tokens_json(report->memory, v->fits[type])));
    }
    return rows;
}

static json_t *part_json(const plan_report *report, plan_part part) {
    wh_work work = report->work[part], rates = report->rates[part];
    if (work.bytes == 0) return json_null();
    return json_pack("{sf sf so so so ss?}", "bytes", work.bytes, "operations", work.operations,
                     "bytes_per_second", real_if(rates.bytes > 0, rates.bytes),
                     "operations_per_second", real_if(rates.operations > 0, rates.operations),
                     "seconds",
                     rates.bytes > 0 ? json_real(wh_least_seconds(work, rates)) : json_null(),
                     "bound", plan_bound(report, part));
}

json_t *plan_json(const plan_report *report) {
    double seconds = report->step_seconds;
    json_t *rest =
        json_pack("{so s{so so} so sO sO}", "tokens_per_second",
                  seconds > 0 ? json_real(report->workload.batch / seconds) : json_null(), "step",
                  "weights", part_json(report, PLAN_WEIGHTS), "attention",
                  part_json(report, PLAN_ATTENTION), "alternatives", alternatives_json(report),
                  "assumed", report->outline.assumed, "notes", report->outline.notes);
    return merge(merge(merge(model_json(report), cache_json(report)), memory_json(report)), rest);
}
