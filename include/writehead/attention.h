/* The attention operation:  out = softmax(scale * Q K^T + mask) V.
 *
 * One call serves MHA, GQA and MQA, prefill and decode. Query head h reads KV head
 * h / (heads / kv_heads). A query that sees no key gives 0.
 *
 * Scores and sums are f32. Where the queries, keys and values are all bf16 and the CPU has bf16
 * products, the softmax weights are rounded to bf16; in every other case the arithmetic is f32.
 *
 * On one build and instruction set, a query's output has the same bits whatever the batch, the
 * thread count, the prefill chunking, and whether its keys are in pages or in tensors. */
#ifndef WRITEHEAD_ATTENTION_H
#define WRITEHEAD_ATTENTION_H

#include "writehead/cache.h"

typedef struct wh_attention_desc {
    int batch; /* 0: 1 */
    int heads;
    int kv_heads; /* 0: heads. It must divide heads. */
    int head_dim;
    int value_dim; /* 0: head_dim */

    /* Tokens in each sequence. A ragged batch gives the [batch] arrays instead. */
    int queries, keys;
    const int32_t *query_counts, *key_counts;

    bool causal; /* aligned to the last key: query i sees keys 0 .. i + keys - queries */
    float scale; /* 0: 1 / sqrt(head_dim). It must not be negative. */
    int threads; /* 0: wh_default_threads() */
} wh_attention_desc;

/* Where the keys and values are. Set one of the three. */
typedef struct wh_kv {
    /* Tensors: [batch][keys][kv_heads][head_dim] and [...][value_dim]. */
    wh_tensor k, v;

    /* A layer of a cache's sequences[batch]. Each must hold exactly the described keys. */
    wh_sequence *const *sequences;
    int layer;

    /* The caller's own pages. */
    const wh_pages *pages;
} wh_kv;

/* q is [batch][queries][heads][head_dim] and out is [batch][queries][heads][value_dim], each of
 * any type. out must not overlap the inputs. */
WH_API wh_status wh_attention(const wh_attention_desc *desc, const wh_tensor *q, const wh_kv *kv,
                              const wh_tensor *out);

/* The same in two parts, for engines: prepare once a step, then run once a layer.
 * A plan is used by one thread at a time. */
typedef struct wh_plan wh_plan;

WH_API wh_status wh_plan_create(wh_plan **plan);
WH_API void wh_plan_destroy(wh_plan *plan);

/* Checks and copies desc, divides the work and sizes the scratch memory, which it reuses. */
WH_API wh_status wh_plan_prepare(wh_plan *plan, const wh_attention_desc *desc);

/* Allocates nothing. */
WH_API wh_status wh_plan_run(wh_plan *plan, const wh_tensor *q, const wh_kv *kv,
                             const wh_tensor *out);

/* The memory that the plan holds. */
WH_API size_t wh_plan_bytes(const wh_plan *plan);

#endif
