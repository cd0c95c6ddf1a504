/* The steps of a conversion, in order. */
#include "convert/conversion.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "convert/calibration.h"
#include "convert/rewrite.h"
#include "convert/side_files.h"
#include "model/model.h"

enum {
    TOKENS_PER_HIDDEN = 32,
    MOST_DEFAULT_TOKENS = 32768,
    ROPE_WINDOW = 1024, /* longer distances are fitted from RoPE's frequencies */
};

struct wh_conversion {
    wh_conversion_desc desc;
    wh_model *model; /* the original, and in the end the result */
    wh_tokenizer *tokenizer;
    wh_texts texts;
    wh_judge judge;
    wh_rewrite *rewrite;
    wh_calibration *calibration;
};

/* ---- Before the weights ---- */

static wh_status check_family(const wh_model *model) {
    static const char *const covered[] = {"llama", "mistral",    "qwen2", "qwen3",
                                          "gemma", "starcoder2", "gpt2",  "gpt_bigcode"};
    char list[128] = "";
    for (size_t i = 0; i < WH_COUNT(covered); i++) {
        if (strcmp(model->info.family, covered[i]) == 0) return WH_OK;
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", i ? ", " : "",
                 covered[i]);
    }
    return WH_FAIL(WH_UNSUPPORTED, "the model_type of %s is %s; those that can be converted are %s",
                   wh_checkpoint_name(model->checkpoint), model->info.family, list);
}

/* NULL if the model can have that many KV heads. */
static const char *objection_to(const wh_architecture *a, int kv_heads) {
    if (a->heads % kv_heads != 0) return "that does not divide the heads";
    if (kv_heads > a->kv_heads) return "that is more than it has";
    if (a->family->attention->qkv && kv_heads != 1 && kv_heads != a->kv_heads)
        return "its family has only MHA and MQA";
    return NULL;
}

static wh_status check_kv_heads(const wh_architecture *a, int kv_heads) {
    WH_TRY(wh_check_range("the count of KV heads", kv_heads, 1, WH_MAX_HEADS));
    const char *objection = objection_to(a, kv_heads);
    if (!objection) return WH_OK;
    char list[320] = "1";
    for (int count = 2; count <= a->heads; count++)
        if (!objection_to(a, count))
            snprintf(list + strlen(list), sizeof list - strlen(list), ", %d", count);
    return WH_FAIL(WH_INVALID,
                   "a model with %d heads and %d KV heads cannot be given %d: %s; choose from %s",
                   a->heads, a->kv_heads, kv_heads, objection, list);
}

static bool calibrates(const wh_conversion *c) {
    return !c->desc.mean && c->desc.kv_heads != c->model->info.kv_heads;
}

/* Without text to encode, a tokenizer that is missing or unsupported is only copied. */
static wh_status open_tokenizer(wh_conversion *c) {
    wh_status status = wh_model_open_tokenizer(c->model, &c->tokenizer);
    bool needed = c->desc.calibration.text || c->desc.evaluation.text;
    return !needed && (status == WH_NOT_FOUND || status == WH_UNSUPPORTED) ? WH_OK : status;
}

static wh_status open_conversion(wh_conversion *c) {
    wh_conversion_desc *d = &c->desc;
    WH_TRY(wh_resolve_threads(d->threads, &d->threads));
    WH_TRY(wh_model_open(&d->model, &c->model));
    const wh_architecture *a = &c->model->architecture;
    WH_TRY(check_family(c->model));
    WH_TRY(check_kv_heads(a, d->kv_heads));
    if (!d->context)
        d->context = a->traits.rope ? (int)wh_min(a->context, ROPE_WINDOW) : a->context;
    WH_TRY(wh_check_range("the context", d->context, 2, a->context));
    if (!d->tokens)
        d->tokens = (int)wh_min((int64_t)TOKENS_PER_HIDDEN * a->hidden, MOST_DEFAULT_TOKENS);
    if (calibrates(c)) WH_TRY(wh_matrix_load_libraries());
    WH_TRY(open_tokenizer(c));
    c->texts = (wh_texts){
        .source = {c->model, c->tokenizer, .threads = d->threads, .watcher = d->watcher},
        .window = d->context,
        .wanted = calibrates(c) ? d->tokens : 0,
    };
    c->judge = (wh_judge){&c->texts.report, d->threads, d->watcher};
    return wh_texts_read(&c->texts, d->calibration, d->evaluation);
}

wh_status wh_conversion_open(const wh_conversion_desc *desc, wh_conversion **conversion) {
    wh_conversion *c = wh_calloc(1, sizeof *c, "a conversion");
    if (!c) return WH_NO_MEMORY;
    c->desc = *desc;
    wh_status status = open_conversion(c);
    if (status == WH_OK) *conversion = c;
    else wh_conversion_destroy(c);
    return status;
}

static void close_model(wh_conversion *c) {
    wh_calibration_destroy(c->calibration);
    wh_rewrite_destroy(c->rewrite);
    wh_model_destroy(c->model);
    c->calibration = NULL;
    c->rewrite = NULL;
    c->model = NULL;
}

void wh_conversion_destroy(wh_conversion *conversion) {
    if (!conversion) return;
    close_model(conversion);
    free(conversion->judge.reference);
    wh_texts_free(&conversion->texts);
    wh_tokenizer_destroy(conversion->tokenizer);
    free(conversion);
}

/* ---- Converting ---- */

static wh_status convert_layer(wh_conversion *c, wh_workspace *w, int layer) {
    wh_projections p;
    WH_TRY(wh_rewrite_read_layer(c->rewrite, w, layer, &p));
    if (c->desc.mean) wh_projections_pool(&p, c->desc.kv_heads);
    else WH_TRY(wh_calibration_convert_layer(c->calibration, w, c->desc.kv_heads, &p));
    return wh_rewrite_write_layer(c->rewrite, w, layer, &p);
}

static wh_status convert_layers(wh_conversion *c) {
    const wh_conversion_desc *d = &c->desc;
    if (calibrates(c))
        WH_TRY(wh_calibration_create(c->model, &c->texts.calibration, d->threads, &c->calibration));
    int layers = c->model->info.layers;
    wh_watcher_show(d->watcher, "converting layers", 0, layers);
    for (int layer = 0; layer < layers; layer++) {
        wh_workspace w = {.threads = d->threads};
        wh_status status = convert_layer(c, &w, layer);
        wh_arena_free(&w.arena);
        if (status != WH_OK) return WH_FAIL(status, "layer %d: %s", layer, wh_last_error());
        wh_watcher_show(d->watcher, "converting layers", layer + 1, layers);
    }
    return WH_OK;
}

static wh_status score(wh_conversion *c, const char *name, wh_type exact, wh_quality *qualities,
                       int count) {
    wh_type types[] = {exact, WH_INT8, WH_INT4};
    for (int i = 0; i < count; i++) {
        char stage[32];
        snprintf(stage, sizeof stage, "scoring %s, %s", name, wh_type_name(types[i]));
        WH_TRY(wh_judge_score(&c->judge, stage, c->model, types[i], &qualities[i]));
    }
    return WH_OK;
}

wh_status wh_conversion_write(wh_conversion *c, const char *folder, wh_conversion_report *report) {
    wh_conversion_desc *d = &c->desc;
    *report = (wh_conversion_report){c->model->info.heads, c->model->info.kv_heads, d->kv_heads};
    WH_TRY(wh_write_side_files(c->model, d->kv_heads, folder));
    WH_TRY(wh_model_load(c->model, 0, d->threads));
    if (calibrates(c)) WH_TRY(wh_matrix_reserve_buffer());
    if (calibrates(c)) WH_TRY(wh_calibration_check_fit(c->model, c->texts.wanted));
    WH_TRY(wh_rewrite_create(c->model, d->kv_heads, folder, &c->rewrite));
    WH_TRY(wh_texts_complete(&c->texts));
    WH_TRY(score(c, "original", c->model->info.kv_type, report->original, WH_ORIGINAL_CACHES));
    if (d->kv_heads != report->kv_heads_before) WH_TRY(convert_layers(c));
    return wh_rewrite_finish(c->rewrite);
}

wh_status wh_conversion_score(wh_conversion *c, const char *folder, wh_conversion_report *report) {
    wh_conversion_desc *d = &c->desc;
    close_model(c);
    d->model.name = folder;
    WH_TRY(wh_model_open(&d->model, &c->model));
    c->model->knows_tokenizer = true; /* scoring needs none, so loading need not open it */
    WH_TRY(wh_model_load(c->model, 0, d->threads));
    report->family = c->model->info.family;
    report->given_tokens = c->texts.given_tokens;
    report->sampled_tokens = c->texts.sampled_tokens;
    report->text = c->texts.report_text;
    report->scored_tokens = wh_judge_tokens(&c->judge);
    report->decode_context = c->texts.report.lengths[0];
    return score(c, "result", report->original[0].kv_type, report->converted, WH_CONVERTED_CACHES);
}
