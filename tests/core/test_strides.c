/* Tensors in any layout give the bits of dense ones, and nothing around them is touched. */
#include "support.h"

enum { BATCH, TOKENS, HEADS, AXES };

/* A tensor and the buffer that it spans. */
typedef struct layout {
    wh_tensor tensor;
    int64_t sizes[AXES], strides[AXES], origin;
    int dim;
    char *buffer;
    size_t bytes;
} layout;

/* Axes in any order, direction and spacing. The buffer is NaN, and an inaccessible page lies right
 * at one of its ends, unless it is made unaligned. */
static layout random_layout(wh_type type, int batch, int tokens, int heads, int dim) {
    static const int orders[][AXES] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2},
                                       {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
    layout l = {.sizes = {batch, tokens, heads}, .dim = dim};
    const int *order = RANDOM_OF(orders);
    int64_t span = dim;
    for (int i = 0; i < AXES; i++) {
        int64_t step = span + random_int(0, 1) * random_int(1, 5);
        int64_t reach = step * (l.sizes[order[i]] - 1);
        bool backwards = random_int(0, 2) == 0;
        l.strides[order[i]] = backwards ? -step : step;
        l.origin += backwards ? reach : 0;
        span += reach;
    }
    int unaligned = random_int(0, 3) == 0;
    l.bytes = span * bytes_of(type);
    l.buffer = allocate_fenced(l.bytes + unaligned, unaligned ? FENCE_BEFORE : random_int(0, 1));
    l.buffer = memset(l.buffer + unaligned, 0xff, l.bytes);
    l.tensor = (wh_tensor){l.buffer + l.origin * bytes_of(type), type, l.strides[BATCH],
                           l.strides[TOKENS], l.strides[HEADS]};
    return l;
}

/* Copies a dense ragged array into the layout, or into another buffer like its own. */
static void scatter(const layout *l, char *buffer, const char *dense, const int32_t *counts) {
    int size = bytes_of(l->tensor.type);
    for (int b = 0; b < l->sizes[BATCH]; b++)
        for (int t = 0; t < counts[b]; t++)
            for (int h = 0; h < l->sizes[HEADS]; h++, dense += l->dim * size) {
                int64_t at = b * l->strides[BATCH] + t * l->strides[TOKENS] + h * l->strides[HEADS];
                memcpy(buffer + (l->origin + at) * size, dense, l->dim * size);
            }
}

static wh_tensor rearranged(wh_tensor dense, int batch, const int32_t *counts, int heads, int dim) {
    layout l = random_layout(dense.type, batch, counts[batch - 1], heads, dim);
    scatter(&l, l.buffer, dense.data, counts);
    return l.tensor;
}

/* The last sequence is the longest, so that it reaches the buffers' ends. */
static problem random_ragged_pair(wh_type type) {
    int32_t queries[2], keys[2];
    queries[0] = random_int(0, queries[1] = random_int(1, 9));
    keys[0] = random_int(0, keys[1] = random_int(1, 140));
    int kv_heads = random_int(1, 3);
    int value_dim = random_int(0, 1) ? random_int(1, 70) : 16 * random_int(1, 4);
    return make_problem((wh_attention_desc){.batch = 2,
                                            .heads = kv_heads * random_int(1, 4),
                                            .kv_heads = kv_heads,
                                            .head_dim = random_int(1, 70),
                                            .value_dim = value_dim,
                                            .query_counts = queries,
                                            .key_counts = keys,
                                            .causal = random_int(0, 1),
                                            .threads = 1},
                        type);
}

static void any_layout_gives_the_bits_of_a_dense_one(void **state) {
    for (int trial = 0; trial < 200; trial++, free_all()) {
        seed_random(trial);
        problem p = random_ragged_pair(TYPE);
        const wh_attention_desc *d = &p.desc;
        layout out =
            random_layout(RANDOM_OF(float_types), 2, d->query_counts[1], d->heads, d->value_dim);
        wh_tensor dense = filled_tensor(out.tensor.type, p.outputs, NAN);
        assert_ok(wh_attention(d, &p.q, &(wh_kv){.k = p.k, .v = p.v}, &dense, NULL));
        char *want = memset(allocate(out.bytes, 1), 0xff, out.bytes);
        scatter(&out, want, dense.data, d->query_counts);

        p.q = rearranged(p.q, 2, d->query_counts, d->heads, d->head_dim);
        p.k = rearranged(p.k, 2, d->key_counts, d->kv_heads, d->head_dim);
        p.v = rearranged(p.v, 2, d->key_counts, d->kv_heads, d->value_dim);
        wh_pages pages = poisoned_pages(&p);
        const wh_kv sources[] = {{.k = p.k, .v = p.v}, {.pages = &pages}};
        for (int s = 0; s < COUNT(sources); s++) {
            memset(out.buffer, 0xff, out.bytes);
            assert_ok(wh_attention(d, &p.q, &sources[s], &out.tensor, NULL));
            assert_memory_equal(out.buffer, want, out.bytes);
        }
    }
}

static void assert_views_give_the_same(const problem *views, const problem *dense) {
    const float *want = attend_tensors(dense);
    wh_pages pages = poisoned_pages(views);
    assert_source_gives(views, &(wh_kv){.k = views->k, .v = views->v}, want);
    assert_source_gives(views, &(wh_kv){.pages = &pages}, want);
}

/* Makes a dense [3][tokens][heads][dim] tensor constant along the axes whose bits are set, and
 * gives a view that broadcasts along them. */
static wh_tensor broadcast(wh_tensor dense, int axes, int tokens, int heads, int dim) {
    int64_t strides[AXES] = {tokens * heads * dim, heads * dim, dim}, given[AXES];
    for (int a = 0; a < AXES; a++) given[a] = axes >> a & 1 ? WH_BROADCAST : strides[a];
    wh_tensor view = filled_tensor(dense.type, 3 * strides[BATCH], NAN);
    for (int64_t i = 0; i < 3 * strides[BATCH]; i++) {
        int64_t index[AXES] = {i / strides[BATCH], i / strides[TOKENS] % tokens, i / dim % heads};
        int64_t source = i % dim;
        for (int a = 0; a < AXES; a++) source += axes >> a & 1 ? 0 : index[a] * strides[a];
        set_element(dense.data, dense.type, i, element(dense.data, dense.type, source));
        set_element(view.data, dense.type, source, element(dense.data, dense.type, source));
    }
    return (wh_tensor){view.data, dense.type, given[BATCH], given[TOKENS], given[HEADS]};
}

/* Values that are 16 wide are read in place, and those that are 9 wide are copied. */
static void broadcast_axes_give_the_bits_of_repeated_ones(void **state) {
    for (int dim = 9; dim <= 16; dim += 7) {
        for (int axes = 1; axes < 1 << AXES; axes++) {
            wh_attention_desc desc = {
                .batch = 3, .heads = 4, .kv_heads = 2, .head_dim = dim, .queries = 2, .keys = 70};
            problem p = make_problem(desc, TYPE), views = p;
            views.q = broadcast(p.q, (axes + 2) % 8, 2, 4, dim);
            views.k = broadcast(p.k, axes, 70, 2, dim);
            views.v = broadcast(p.v, (axes + 1) % 8, 70, 2, dim);
            assert_views_give_the_same(&views, &p);
        }
    }
}

static void strides_may_reach_past_4_gib(void **state) {
    const int64_t far = ((int64_t)1 << 31) + 8; /* elements */
    problem p = make_problem(
        (wh_attention_desc){.batch = 2, .heads = 2, .head_dim = 8, .queries = 2, .keys = 2}, TYPE);
    for (int axis = 0; axis < AXES; axis++) {
        problem strided = p;
        wh_tensor *inputs[] = {&strided.q, &strided.k, &strided.v};
        layout l = {.tensor.type = TYPE, .sizes = {2, 2, 2}, .strides = {32, 16, 8}, .dim = 8};
        l.strides[axis] = far;
        char *buffer = allocate_fenced((far + 3 * 64) * bytes_of(TYPE), FENCE_AFTER);
        for (int i = 0; i < 3; i++, buffer += 64 * bytes_of(TYPE)) {
            scatter(&l, buffer, inputs[i]->data, p.desc.key_counts);
            *inputs[i] = (wh_tensor){buffer, TYPE, l.strides[0], l.strides[1], l.strides[2]};
        }
        assert_views_give_the_same(&strided, &p);
    }
}

static void a_latent_given_as_both_k_and_v_keeps_its_strides(void **state) {
    problem p = make_problem((wh_attention_desc){.batch = 2,
                                                 .heads = 4,
                                                 .kv_heads = 2,
                                                 .head_dim = 24,
                                                 .value_dim = 16,
                                                 .queries = 1,
                                                 .keys = 70},
                             TYPE);
    make_latent(&p);
    const float *want = attend(&p, &(wh_kv){.k = p.k, .v = p.v});
    for (int stated = 0; stated < 4; stated++) { /* the default strides, or the same spelled out */
        wh_tensor k = {p.k.data, TYPE, stated > 0 ? 70 * 2 * 24 : 0, stated > 1 ? 2 * 24 : 0,
                       stated > 2 ? 24 : 0};
        assert_source_gives(&p, &(wh_kv){.k = k, .v = k}, want);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_EACH_TYPE(any_layout_gives_the_bits_of_a_dense_one),
        IN_EACH_TYPE(broadcast_axes_give_the_bits_of_repeated_ones),
        IN_EACH_TYPE(strides_may_reach_past_4_gib),
        IN_EACH_TYPE(a_latent_given_as_both_k_and_v_keeps_its_strides),
    };
    return RUN_TESTS(tests);
}
