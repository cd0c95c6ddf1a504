/* Random layers for the tests, and the objects that run them. */
#include "layer_support.h"

static void *random_unaligned(wh_type type, int count, double mean) {
    int skew = random_int(0, 1);
    char *data = (char *)allocate(count * bytes_of(type) + skew, 1) + skew;
    for (int i = 0; i < count; i++) set_element(data, type, i, mean + 0.3 * random_normal());
    return data;
}

wh_weight random_weight(wh_type type, int outputs, int inputs) {
    bool transposed = random_int(0, 1);
    int lines = transposed ? inputs : outputs, width = transposed ? outputs : inputs;
    int stride = width + 3 * random_int(0, 1), skew = random_int(0, 1);
    size_t bytes = ((size_t)(lines - 1) * stride + width) * bytes_of(type) + skew;
    char *data = (char *)memset(allocate(bytes, 1), 0xff, bytes) + skew;
    for (int line = 0; line < lines; line++)
        for (int i = 0; i < width; i++)
            set_element(data, type, line * stride + i, random_normal() / sqrt(inputs));

    wh_weight w = {.data = data, .type = type};
    if (transposed) w.output_stride = 1, w.input_stride = stride;
    else if (stride != width) w.output_stride = stride;
    if (random_int(0, 1)) {
        w.bias_type = random_int(0, 1) ? RANDOM_OF(float_types) : WH_TYPE_DEFAULT;
        w.bias = random_unaligned(w.bias_type ? w.bias_type : type, outputs, 0);
    }
    return w;
}

static wh_low_rank random_low_rank(wh_type type, int rank, int extra, int hidden) {
    wh_low_rank low = {.rank = rank, .down = random_weight(type, rank + extra, hidden)};
    low.norm_type = random_int(0, 1) ? RANDOM_OF(float_types) : WH_TYPE_DEFAULT;
    low.norm = random_unaligned(low.norm_type ? low.norm_type : type, rank, 1);
    low.epsilon = random_int(0, 1) ? 0.1f : 0;
    return low;
}

wh_layer_desc with_weights(wh_layer_desc d, wh_type type) {
    if (!d.head_dim) d.head_dim = d.hidden / d.heads;
    if (!d.value_dim) d.value_dim = d.head_dim;
    int q_rank = d.latent ? d.latent->q.rank : 0;
    d.q = random_weight(type, d.heads * d.head_dim, q_rank ? q_rank : d.hidden);
    d.o = random_weight(type, d.hidden, d.heads * d.value_dim);
    if (!d.latent) {
        if (!d.kv_heads) d.kv_heads = d.heads;
        d.k = random_weight(type, d.kv_heads * d.head_dim, d.hidden);
        d.v = random_weight(type, d.kv_heads * d.value_dim, d.hidden);
        return d;
    }
    wh_latent *latent = allocate(1, sizeof *latent);
    int rank = d.latent->kv.rank, up_width = d.head_dim - d.rope.dims + d.value_dim;
    latent->kv = random_low_rank(type, rank, d.rope.dims, d.hidden);
    if (q_rank) latent->q = random_low_rank(type, q_rank, 0, d.hidden);
    latent->kv_up = random_weight(type, d.heads * up_width, rank);
    latent->kv_up.bias = NULL;
    d.latent = latent;
    return d;
}

static wh_rope random_rope(int most_dims) {
    wh_rope rope = {.style = random_int(WH_ROPE_NONE, WH_ROPE_INTERLEAVED)};
    if (!rope.style) return rope;
    rope.dims = 2 * random_int(1, most_dims / 2);
    int kind = random_int(0, 2);
    if (kind == 1) rope.theta = 500000;
    if (kind == 2) rope.frequencies = random_tensor(WH_F32, rope.dims / 2, 0.2).data;
    return rope;
}

wh_layer_desc random_layer(wh_type type, bool latent) {
    static const int groups[][2] = {{1, 1}, {4, 4}, {6, 2}, {5, 1}, {9, 3}};
    const int *heads = RANDOM_OF(groups);
    wh_layer_desc d = {.heads = heads[0], .kv_heads = latent ? 0 : heads[1]};
    d.hidden = random_int(8, 300);
    d.head_dim = random_int(3, 80);
    d.value_dim = random_int(0, 1) ? random_int(1, 80) : 0;
    d.scale = random_int(0, 1) ? 0.11f : 0;
    d.rope = random_rope(d.head_dim - latent);
    wh_latent ranks = {.kv.rank = random_int(4, 150)};
    ranks.q.rank = random_int(0, 1) ? random_int(4, 330) : 0;
    d.latent = latent ? &ranks : NULL;
    return with_weights(d, type);
}

static struct owned {
    wh_layer *layer;
    wh_step *step;
    wh_cache *cache;
} owned[1024];
static int owned_count;

static struct owned *next_owned(void) {
    assert_true(owned_count < COUNT(owned));
    return memset(&owned[owned_count++], 0, sizeof *owned);
}

int clean_up_layers(void **state) {
    while (owned_count) {
        const struct owned *o = &owned[--owned_count];
        wh_layer_destroy(o->layer);
        wh_step_destroy(o->step);
        wh_cache_destroy(o->cache);
    }
    return clean_up(state);
}

wh_layer *make_layer(const wh_layer_desc *desc) {
    struct owned *o = next_owned();
    assert_ok(wh_layer_create(desc, &o->layer));
    return o->layer;
}

wh_step *make_step(void) {
    struct owned *o = next_owned();
    assert_ok(wh_step_create(&o->step));
    return o->step;
}

wh_cache *make_cache(wh_cache_desc desc) {
    struct owned *o = next_owned();
    assert_ok(wh_cache_create(&desc, &o->cache));
    return o->cache;
}

wh_cache *cache_for(const wh_layer *layer, wh_type type) {
    wh_cache_desc desc = {.shape = wh_layer_kv_shape(layer), .max_tokens = 4096};
    desc.shape.type = type;
    return make_cache(desc);
}

wh_sequence **make_sequences(wh_cache *cache, int count) {
    wh_sequence **sequences = allocate(count, sizeof(wh_sequence *));
    for (int b = 0; b < count; b++) assert_ok(wh_sequence_create(cache, &sequences[b]));
    return sequences;
}

float *random_floats(int64_t count) { return random_tensor(WH_F32, count, 1).data; }

float *run_layer(const wh_layer *layer, int hidden, wh_step_desc desc, const float *x) {
    int64_t tokens = 0;
    for (int b = 0; b < (desc.batch ? desc.batch : 1); b++)
        tokens += desc.token_counts ? desc.token_counts[b] : desc.tokens;
    float *y = filled_tensor(WH_F32, tokens * hidden, NAN).data;
    wh_step *step = make_step();
    assert_ok(wh_step_prepare(step, layer, &desc));
    assert_ok(wh_layer_forward(layer, step, 0, x, y));
    return y;
}

double tolerance_of(wh_type weights, wh_type cache) {
    if (weights == WH_BF16 || cache == WH_BF16) return 1e-2;
    return cache == WH_F16 ? 1e-3 : 1e-5;
}

void assert_close(const float *got, const double *want, int64_t count, double tolerance) {
    double error = relative_error(doubles_of((wh_tensor){.data = (void *)got}, count), want, count);
    if (!(error <= tolerance)) fail_msg("the error is %g, above %g", error, tolerance);
}
