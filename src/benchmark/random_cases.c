/* Draws benchmark cases with the heads of published models, and usual batches and contexts. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "benchmark/benchmark.h"

/* A larger case would only take longer. These hold for every type, so a seed's shapes do too. */
#define MOST_ELEMENTS 0x1p26 /* of the keys and values */
#define MOST_OPERATIONS 1e10

typedef struct head_layout {
    int heads, kv_heads, head_dim;
    int latent_values; /* MLA's value_dim; 0: the values are apart, and as wide as the keys */
} head_layout;

// clang-format off
static const head_layout layouts[] = {
    {12, 12,  64}, { 9,  3,  64}, {15,  5,  64}, {32,  8,  64}, {14,  2,  64}, {32,  4,  64},
    {64,  8,  64}, {71,  1,  64}, {32, 32,  80}, {32, 32,  96}, {32, 32, 128}, {16,  8, 128},
    {24,  8, 128}, {32,  8, 128}, {40,  8, 128}, {12,  2, 128}, {28,  4, 128}, {64,  8, 128},
    {32,  2, 128}, {48,  1, 128}, {16,  8, 256}, { 8,  4, 256}, { 8,  1, 256},
    {16,  1, 576, 512}, {128, 1, 576, 512},
};
// clang-format on

/* From low to high, and as likely in each doubling as in any other. */
static int draw_size(unsigned short state[3], int low, int high) {
    return (int)(low * pow((high + 1.0) / low, erand48(state)));
}

static bench_case draw(unsigned short state[3], head_layout l, bool prefill) {
    int value_dim = l.latent_values ? l.latent_values : l.head_dim;
    bench_case c = {
        prefill ? "prefill" : "decode", 1, l.heads, l.kv_heads, l.head_dim, value_dim, 1,
        .latent = l.latent_values > 0};
    if (prefill) c.queries = draw_size(state, 64, 2048);
    else c.batch = draw_size(state, 1, 32);
    c.tokens = draw_size(state, 512, 32768);
    if (prefill && (c.tokens < c.queries || erand48(state) < 0.5)) c.tokens = c.queries;
    return c;
}

static bool is_too_large(const bench_case *c) {
    double width = c->head_dim + (c->latent ? 0 : c->value_dim);
    return width * c->batch * c->tokens * c->kv_heads > MOST_ELEMENTS ||
           bench_case_operations(c) > MOST_OPERATIONS;
}

bench_case bench_random_case(int seed, int index) {
    unsigned short state[3];
    uint64_t mixed = wh_hash((int[]){seed, index}, 2 * sizeof(int), 0);
    memcpy(state, &mixed, sizeof state);
    head_layout layout = layouts[nrand48(state) % WH_COUNT(layouts)];
    for (;;) {
        bench_case c = draw(state, layout, index % 3 == 2);
        if (!is_too_large(&c)) return c;
    }
}
