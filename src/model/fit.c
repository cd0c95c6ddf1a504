/* Counts a model's weights, in doubles, which no configuration can overflow. */
#include "model/fit.h"

#include <math.h>
#include <stdio.h>

/* For the program, the pieces of the file being packed, a pass and a small cache. */
#define WORKING_BYTES ((size_t)128 << 20)

static double attention_weights(const wh_architecture *a) {
    const wh_latent_outline *latent = &a->latent;
    double hidden = a->hidden, heads = a->heads;
    double q = latent->query_rank ? latent->query_rank * (hidden + heads * a->head_dim)
                                  : hidden * heads * a->head_dim;
    double kv = latent->kv_rank ? hidden * (latent->kv_rank + latent->rope_dim) +
                                      heads * latent->kv_rank * (latent->nope_dim + a->value_dim)
                                : hidden * a->kv_heads * (a->head_dim + a->value_dim);
    return q + kv + hidden * heads * a->value_dim;
}

/* With this share of the experts. */
static double feed_forward_weights(const wh_feed_forward_shape *s, double share) {
    double experts = s->routing.experts, width = s->width + share * experts * s->expert_width;
    return ((s->gated ? 3 : 2) * width + experts) * s->hidden;
}

/* The layers and the head. */
static double multiplied_weights(const wh_architecture *a, double expert_share) {
    double weights = (double)a->vocabulary * a->hidden;
    for (int layer = 0; layer < a->layers; layer++)
        weights +=
            attention_weights(a) + feed_forward_weights(wh_feed_forward_of(a, layer), expert_share);
    return weights;
}

static size_t saturate(double count) { return count < 0x1p63 ? (size_t)count : SIZE_MAX; }

size_t wh_count_weights(const wh_architecture *a) {
    double table_rows = a->traits.tied ? 0 : a->vocabulary;
    if (a->family->model->positions) table_rows += a->context;
    return saturate(multiplied_weights(a, 1) + table_rows * a->hidden);
}

size_t wh_count_read_weights(const wh_architecture *a, int tokens) {
    const wh_routing *routing = &a->sparse.routing;
    double passed_over = routing->experts ? 1 - (double)routing->chosen / routing->experts : 0;
    return saturate(multiplied_weights(a, 1 - pow(passed_over, tokens)));
}

static size_t needed_bytes(const wh_architecture *a, wh_type type) {
    return wh_size_add(wh_weight_bytes(type, wh_count_weights(a)), WORKING_BYTES);
}

typedef struct size_text {
    char text[32];
} size_text;

/* In integers, since the caller's locale would change a decimal point. */
static size_text in_gib(size_t bytes) {
    size_text size;
    size_t hundredths = (size_t)llround((double)bytes / 0x1p30 * 100);
    snprintf(size.text, sizeof size.text, "%zu.%02zu GiB", hundredths / 100, hundredths % 100);
    return size;
}

wh_status wh_check_fit(const wh_architecture *a, const char *name, wh_type type, size_t available) {
    size_t needed = needed_bytes(a, type), least = needed_bytes(a, WH_INT8);
    if (needed <= available) return WH_OK;
    wh_set_error("%s needs %s of memory with %s weights, but only %s is available", name,
                 in_gib(needed).text, wh_type_name(type), in_gib(available).text);
    if (least <= available)
        return WH_FAIL(WH_NO_MEMORY, "%s; with --weights int8 it needs %s", wh_last_error(),
                       in_gib(least).text);
    if (type != WH_INT8)
        wh_set_error("%s, and even --weights int8 needs %s", wh_last_error(), in_gib(least).text);
    return WH_FAIL(WH_NO_MEMORY, "%s; free some memory, or choose a smaller model",
                   wh_last_error());
}
