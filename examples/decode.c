/* Decodes four tokens with multi-query attention: four query heads share one cached KV head.
 *
 *   cc decode.c $(pkg-config --cflags --libs writehead) */
#include <stdio.h>
#include <stdlib.h>

#include <writehead/attention.h>

enum { LAYERS = 2, HEADS = 4, HEAD_DIM = 64, TOKENS = 4 };

static void check(wh_status status) {
    if (status == WH_OK) return;
    fprintf(stderr, "decode: %s\n", wh_last_error());
    exit(EXIT_FAILURE);
}

/* Runs one new token through every layer. out is [HEADS][HEAD_DIM]. */
static void step(wh_sequence *sequence, wh_plan *plan, float *out) {
    int position = wh_sequence_length(sequence);

    /* A model would project these from its hidden state. Here token t has the value 10 (t + 1), and
     * head h looks for token h. Until that exists, it gets the mean of all the values. */
    float q[HEADS][HEAD_DIM] = {{0}}, k[HEAD_DIM] = {0}, v[HEAD_DIM] = {0};
    for (int head = 0; head < HEADS; head++) q[head][head] = 16;
    k[position] = 16;
    v[0] = 10 * (float)(position + 1);

    /* Plan once a step, then append and attend once a layer. */
    wh_attention_desc desc = {
        .heads = HEADS, .kv_heads = 1, .head_dim = HEAD_DIM, .queries = 1, .keys = position + 1};
    check(wh_plan_prepare(plan, &desc, NULL));
    for (int layer = 0; layer < LAYERS; layer++) {
        wh_new_tokens token = {.tokens = 1, .k = {.data = k}, .v = {.data = v}};
        check(wh_cache_append(&sequence, layer, &token));

        wh_tensor queries = {.data = q}, outputs = {.data = out};
        wh_kv kv = {.sequences = &sequence, .layer = layer};
        check(wh_plan_run(plan, &queries, &kv, &outputs, NULL));
    }
}

int main(void) {
    const char *isa;
    check(wh_isa(&isa));
    printf("writehead %s on %s\n", wh_version(), isa);

    wh_cache_desc desc = {.layers = LAYERS,
                          .shape = {.kv_heads = 1, .head_dim = HEAD_DIM, .type = WH_BF16},
                          .max_tokens = TOKENS};
    wh_cache *cache;
    wh_sequence *sequence;
    wh_plan *plan;
    check(wh_cache_create(&desc, &cache));
    check(wh_sequence_create(cache, &sequence));
    check(wh_plan_create(&plan));

    for (int token = 0; token < TOKENS; token++) {
        float out[HEADS * HEAD_DIM];
        step(sequence, plan, out);
        printf("token %d:", token);
        for (int head = 0; head < HEADS; head++) printf(" %.1f", out[head * HEAD_DIM]);
        printf("\n");
    }

    wh_plan_destroy(plan);
    wh_cache_destroy(cache); /* and its sequence */
    return EXIT_SUCCESS;
}
