/* The attention layer: project, rotate, append, attend, project. */
#include <stdlib.h>

#include "attention/plan.h"
#include "base/parallel.h"
#include "cache/sequence.h"
#include "layer/linear.h"
#include "layer/rope.h"

/* What layers must have in common to share a step. */
typedef struct layer_shape {
    int hidden;
    wh_attention_desc attention; /* the heads, their width and the scale */
    wh_rotation rotation;
} layer_shape;

struct wh_layer {
    layer_shape shape;
    wh_linear *qkv, *o;
};

struct wh_step {
    bool prepared;
    layer_shape shape;
    wh_plan *plan;
    int batch, threads;
    int64_t tokens;
    bool cached;

    wh_buffer memory;        /* holds all that follows */
    wh_sequence **sequences; /* [batch] */
    int32_t *token_counts;   /* [batch] */
    int32_t *key_counts;     /* [batch], once the tokens have joined */
    float *angles;           /* [tokens][2][pairs] */
    float *qkv;              /* [tokens][heads + 2 kv_heads][head_dim] */
    float *mixed;            /* [tokens][heads][head_dim]: attention's output */
    void *scratch;           /* for the projections, and between them for rounded queries */
};

static int query_width(const layer_shape *s) { return s->attention.heads * s->attention.head_dim; }
static int kv_width(const layer_shape *s) { return s->attention.kv_heads * s->attention.head_dim; }
static int qkv_width(const layer_shape *s) { return query_width(s) + 2 * kv_width(s); }

static wh_status shape_of(const wh_layer_desc *desc, layer_shape *shape) {
    WH_TRY(wh_check_range("hidden", desc->hidden, 1, WH_MAX_FEATURES));
    WH_TRY(wh_check_range("heads", desc->heads, 1, WH_MAX_HEADS));
    if (!desc->head_dim && desc->hidden % desc->heads)
        return WH_FAIL(WH_INVALID, "%d heads do not divide a hidden width of %d; give head_dim",
                       desc->heads, desc->hidden);
    shape->hidden = desc->hidden;
    shape->attention = (wh_attention_desc){
        .heads = desc->heads,
        .kv_heads = desc->kv_heads,
        .head_dim = desc->head_dim ? desc->head_dim : desc->hidden / desc->heads,
        .scale = desc->scale,
    };
    WH_TRY(wh_resolve_heads(&shape->attention));
    return wh_rotation_of(&desc->rope, shape->attention.head_dim, &shape->rotation);
}

static wh_status pack_weights(const wh_layer_desc *desc, wh_layer *layer) {
    const layer_shape *s = &layer->shape;
    wh_type type;
    WH_TRY(wh_resolve_type("W_Q", desc->q.type, WH_F32, &type));
    WH_TRY(wh_resolve_type("weight_type", desc->weight_type, type, &type));
    wh_linear_part qkv[] = {{"W_Q", desc->q, query_width(s)},
                            {"W_K", desc->k, kv_width(s)},
                            {"W_V", desc->v, kv_width(s)}};
    wh_linear_part o = {"W_O", desc->o, s->hidden};
    WH_TRY(wh_linear_create(qkv, 3, s->hidden, type, desc->threads, &layer->qkv));
    return wh_linear_create(&o, 1, query_width(s), type, desc->threads, &layer->o);
}

wh_status wh_layer_create(const wh_layer_desc *desc, wh_layer **layer) {
    WH_REQUIRE(desc);
    WH_REQUIRE(layer);
    wh_layer *made = wh_calloc(1, sizeof *made, "a layer");
    if (!made) return WH_NO_MEMORY;
    wh_status status = shape_of(desc, &made->shape);
    if (status == WH_OK) status = pack_weights(desc, made);
    if (status == WH_OK) *layer = made;
    else wh_layer_destroy(made);
    return status;
}

void wh_layer_destroy(wh_layer *layer) {
    if (!layer) return;
    wh_linear_destroy(layer->qkv);
    wh_linear_destroy(layer->o);
    free(layer);
}

wh_status wh_step_create(wh_step **step) {
    WH_REQUIRE(step);
    wh_step *made = wh_calloc(1, sizeof *made, "a step");
    wh_status status = made ? wh_plan_create(&made->plan) : WH_NO_MEMORY;
    if (status == WH_OK) *step = made;
    else wh_step_destroy(made);
    return status;
}

void wh_step_destroy(wh_step *step) {
    if (!step) return;
    wh_plan_destroy(step->plan);
    wh_buffer_free(&step->memory);
    free(step);
}

static wh_status allocate(wh_step *step) {
    const layer_shape *s = &step->shape;
    size_t bytes = 0, tokens = step->tokens;
    size_t sequences = wh_carve(&bytes, step->batch, sizeof(wh_sequence *));
    size_t token_counts = wh_carve(&bytes, step->batch, sizeof(int32_t));
    size_t key_counts = wh_carve(&bytes, step->batch, sizeof(int32_t));
    size_t angles = wh_carve(&bytes, tokens, sizeof(float) * 2 * s->rotation.pairs);
    size_t qkv = wh_carve(&bytes, tokens, sizeof(float) * qkv_width(s));
    size_t mixed = wh_carve(&bytes, tokens, sizeof(float) * query_width(s));
    size_t scratch = wh_carve(
        &bytes, 1, wh_linear_scratch_bytes((int)wh_max(s->hidden, query_width(s)), step->tokens));
    WH_TRY(wh_buffer_reserve(&step->memory, bytes, "a step's activations"));
    char *memory = step->memory.data;
    step->sequences = (wh_sequence **)(memory + sequences);
    step->token_counts = (int32_t *)(memory + token_counts);
    step->key_counts = (int32_t *)(memory + key_counts);
    step->angles = (float *)(memory + angles);
    step->qkv = (float *)(memory + qkv);
    step->mixed = (float *)(memory + mixed);
    step->scratch = memory + scratch;
    return WH_OK;
}

static wh_status place_tokens(wh_step *step, const wh_step_desc *desc, wh_counts counts) {
    const wh_rotation *rotation = &step->shape.rotation;
    float *angles = step->angles;
    for (int b = 0; b < step->batch; b++) {
        step->sequences[b] = step->cached ? desc->sequences[b] : NULL;
        int start = step->cached ? wh_sequence_length(desc->sequences[b]) : 0;
        int count = step->token_counts[b] = wh_count(counts, b);
        WH_TRY(wh_check_range("a sequence's new length", (int64_t)start + count, 0, WH_MAX_TOKENS));
        step->key_counts[b] = start + count;
        for (int i = 0; i < count; i++, angles += 2 * rotation->pairs)
            wh_rotation_angles(rotation, start + i, angles);
    }
    return WH_OK;
}

wh_status wh_step_prepare(wh_step *step, const wh_layer *like, const wh_step_desc *desc) {
    WH_REQUIRE(step);
    step->prepared = false;
    WH_REQUIRE(like);
    WH_REQUIRE(desc);
    wh_counts counts = {desc->tokens, desc->token_counts};
    step->shape = like->shape;
    step->cached = desc->sequences != NULL;
    WH_TRY(wh_resolve_batch(desc->batch, &step->batch));
    WH_TRY(wh_resolve_threads(desc->threads, &step->threads));
    WH_TRY(wh_check_counts("tokens", counts, step->batch, &step->tokens));
    if (step->cached)
        WH_TRY(wh_paged_of_sequences(desc->sequences, step->batch, 0, &(wh_paged){0}));
    WH_TRY(allocate(step));
    WH_TRY(place_tokens(step, desc, counts));

    wh_attention_desc attention = like->shape.attention;
    attention.batch = step->batch;
    attention.query_counts = step->token_counts;
    attention.key_counts = step->key_counts;
    attention.causal = desc->causal;
    attention.threads = step->threads;
    WH_TRY(wh_plan_prepare(step->plan, &attention, &(wh_kv){.sequences = desc->sequences}));
    step->prepared = true;
    return WH_OK;
}

static bool same_shape(const layer_shape *a, const layer_shape *b) {
    const wh_attention_desc *x = &a->attention, *y = &b->attention;
    return a->hidden == b->hidden && x->heads == y->heads && x->kv_heads == y->kv_heads &&
           x->head_dim == y->head_dim && x->scale == y->scale &&
           wh_rotation_equal(&a->rotation, &b->rotation);
}

/* Checks that the cache is where the step expects it, and picks the queries' type to suit it. */
static wh_status check_cache(const wh_step *step, int cache_layer, wh_type *query_type) {
    wh_paged paged;
    WH_TRY(wh_paged_of_sequences(step->sequences, step->batch, cache_layer, &paged));
    WH_TRY(wh_check_kv_shape(&step->shape.attention, &paged.layout.shape));
    for (int b = 0; b < step->batch; b++) {
        int held = wh_sequence_layer_length(step->sequences[b], cache_layer);
        int start = step->key_counts[b] - step->token_counts[b];
        if (held != start)
            return WH_FAIL(WH_INVALID,
                           "sequence %d holds %d tokens in layer %d, but the step was prepared at "
                           "%d; prepare it again",
                           b, held, cache_layer, start);
    }
    *query_type = paged.layout.shape.type == WH_BF16 ? WH_BF16 : WH_F32;
    return WH_OK;
}

typedef struct rotating {
    const wh_kernels *kernels;
    const wh_step *step;
    wh_type query_type;
} rotating;

/* Turns a token's queries and keys, which are neighbours, and rounds its queries if need be. */
static void rotate_token(void *context, int64_t token) {
    const rotating *r = context;
    const layer_shape *s = &r->step->shape;
    int pairs = s->rotation.pairs, width = query_width(s);
    float *row = r->step->qkv + token * qkv_width(s);
    const float *angles = r->step->angles + token * 2 * pairs;
    for (int at = 0; pairs && at < width + kv_width(s); at += s->attention.head_dim)
        r->kernels->rotate(row + at, angles, angles + pairs, pairs,
                           s->rotation.style == WH_ROPE_INTERLEAVED);
    if (r->query_type == WH_BF16)
        r->kernels->convert((uint16_t *)r->step->scratch + token * width, WH_BF16, row, WH_F32,
                            width);
}

wh_status wh_layer_forward(const wh_layer *layer, wh_step *step, int cache_layer, const float *x,
                           float *y) {
    WH_REQUIRE(layer);
    WH_REQUIRE(step);
    WH_REQUIRE(x);
    WH_REQUIRE(y);
    const layer_shape *s = &layer->shape;
    if (!step->prepared) return WH_FAIL(WH_INVALID, "the step has not been prepared");
    if (!same_shape(s, &step->shape))
        return WH_FAIL(WH_INVALID,
                       "the step was prepared for a layer of other sizes, RoPE or scale");
    rotating r = {wh_chosen_kernels(), step, WH_F32};
    if (step->cached) WH_TRY(check_cache(step, cache_layer, &r.query_type));

    wh_linear_apply(layer->qkv, x, step->tokens, step->qkv, step->scratch, step->threads);
    wh_for_rows(step->tokens, qkv_width(s), step->threads, rotate_token, &r);

    wh_tensor q = {.data = step->qkv, .token_stride = qkv_width(s)};
    wh_kv kv = {.k = q, .v = q};
    kv.k.data = step->qkv + query_width(s);
    kv.v.data = step->qkv + query_width(s) + kv_width(s);
    if (r.query_type == WH_BF16) q = (wh_tensor){.data = step->scratch, .type = WH_BF16};
    if (step->cached) {
        wh_new_tokens tokens = {.batch = step->batch,
                                .token_counts = step->token_counts,
                                .k = kv.k,
                                .v = kv.v,
                                .threads = step->threads};
        WH_TRY(wh_cache_append(step->sequences, cache_layer, &tokens));
        kv = (wh_kv){.sequences = step->sequences, .layer = cache_layer};
    }
    WH_TRY(wh_plan_run(step->plan, &q, &kv, &(wh_tensor){.data = step->mixed}, NULL));

    wh_linear_apply(layer->o, step->mixed, step->tokens, y, step->scratch, step->threads);
    return WH_OK;
}
