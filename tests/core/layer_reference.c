/* The layer's equations in float64. */
#include "layer_support.h"

double *reference_linear(wh_weight w, wh_type stored, int outputs, int inputs, const double *x,
                         int tokens) {
    int64_t output_stride = w.output_stride ? w.output_stride : inputs;
    int64_t input_stride = w.input_stride ? w.input_stride : 1;
    double *y = allocate((size_t)tokens * outputs, sizeof *y), *row = allocate(inputs, sizeof *row);
    for (int o = 0; o < outputs; o++) {
        for (int i = 0; i < inputs; i++)
            row[i] =
                round_to(stored, element(w.data, w.type, o * output_stride + i * input_stride));
        for (int t = 0; t < tokens; t++) {
            double sum = w.bias ? element(w.bias, w.bias_type ? w.bias_type : w.type, o) : 0;
            for (int i = 0; i < inputs; i++) sum += row[i] * x[t * inputs + i];
            y[t * outputs + o] = sum;
        }
    }
    return y;
}

void reference_rope(wh_rope rope, int position, double *x) {
    double theta = rope.theta != 0 ? rope.theta : 10000;
    for (int i = 0; i < rope.dims / 2; i++) {
        double frequency =
            rope.frequencies ? rope.frequencies[i] : pow(theta, -2.0 * i / rope.dims);
        double *a = x + (rope.style == WH_ROPE_HALF ? i : 2 * i);
        double *b = a + (rope.style == WH_ROPE_HALF ? rope.dims / 2 : 1);
        double length = hypot(*a, *b), angle = atan2(*b, *a) + position * frequency;
        *a = length * cos(angle);
        *b = length * sin(angle);
    }
}

/* Each is [tokens][its heads][its width]. */
typedef struct heads {
    double *q, *k, *v;
    int kv_heads;
} heads;

static double *project(const wh_layer_desc *d, wh_weight w, int outputs, int inputs,
                       const double *x, int tokens) {
    return reference_linear(w, d->weight_type, outputs, inputs, x, tokens);
}

/* The RMSNorm of the front of each row of x. */
static double *rms_norm(const wh_low_rank *low, const double *x, int width, int tokens) {
    double *y = allocate((size_t)tokens * low->rank, sizeof *y);
    for (int t = 0; t < tokens; t++, x += width) {
        double squares = 0, epsilon = low->epsilon != 0 ? low->epsilon : 1e-6;
        for (int i = 0; i < low->rank; i++) squares += x[i] * x[i];
        for (int i = 0; i < low->rank; i++)
            y[t * low->rank + i] =
                x[i] / sqrt(squares / low->rank + epsilon) *
                element(low->norm, low->norm_type ? low->norm_type : low->down.type, i);
    }
    return y;
}

static heads latent_heads(const wh_layer_desc *d, const double *x, int tokens) {
    const wh_latent *l = d->latent;
    int shared = d->rope.dims, own = d->head_dim - shared, up_width = own + d->value_dim;
    int rank = l->kv.rank, q_inputs = l->q.rank ? l->q.rank : d->hidden;
    double *down = project(d, l->kv.down, rank + shared, d->hidden, x, tokens);
    double *latent = rms_norm(&l->kv, down, rank + shared, tokens);
    double *up = project(d, l->kv_up, d->heads * up_width, rank, latent, tokens);
    if (l->q.rank)
        x = rms_norm(&l->q, project(d, l->q.down, q_inputs, d->hidden, x, tokens), q_inputs,
                     tokens);
    heads h = {project(d, d->q, d->heads * d->head_dim, q_inputs, x, tokens),
               allocate((size_t)tokens * d->heads, d->head_dim * sizeof(double)),
               allocate((size_t)tokens * d->heads, d->value_dim * sizeof(double)), d->heads};
    for (int row = 0; row < tokens * d->heads; row++, up += up_width) {
        double *key = h.k + row * d->head_dim;
        memcpy(key, up, own * sizeof *up);
        memcpy(key + own, down + row / d->heads * (rank + shared) + rank, shared * sizeof *up);
        memcpy(h.v + row * d->value_dim, up + own, d->value_dim * sizeof *up);
    }
    return h;
}

static heads plain_heads(const wh_layer_desc *d, const double *x, int tokens) {
    return (heads){project(d, d->q, d->heads * d->head_dim, d->hidden, x, tokens),
                   project(d, d->k, d->kv_heads * d->head_dim, d->hidden, x, tokens),
                   project(d, d->v, d->kv_heads * d->value_dim, d->hidden, x, tokens), d->kv_heads};
}

static void attend_row(const wh_layer_desc *d, const wh_step_desc *step, const heads *h, int t,
                       int head, double *out) {
    const double *q = h->q + (t * d->heads + head) * d->head_dim;
    const float *mask = step->mask.data;
    double sum = d->sinks ? exp((double)d->sinks[head]) : 0;
    for (int j = 0; j < (step->causal ? t + 1 : step->tokens); j++) {
        if (d->window && t - j >= d->window) continue;
        int row = j * h->kv_heads + head / (d->heads / h->kv_heads);
        double score = 0;
        for (int i = 0; i < d->head_dim; i++) score += q[i] * h->k[row * d->head_dim + i];
        score *= d->scale != 0 ? d->scale : 1 / sqrt(d->head_dim);
        if (d->softcap != 0) score = d->softcap * tanh(score / d->softcap);
        if (d->alibi_slopes) score -= (double)d->alibi_slopes[head] * abs(t - j);
        double weight = exp(mask ? score + mask[t * step->tokens + j] : score);
        sum += weight;
        for (int i = 0; i < d->value_dim; i++) out[i] += weight * h->v[row * d->value_dim + i];
    }
    for (int i = 0; i < d->value_dim; i++) out[i] /= sum;
}

/* A head's norm, RoPE and gain. */
static void place_head(const wh_layer_desc *d, wh_rope rope, const float *norm, int position,
                       double *x) {
    if (norm) {
        wh_low_rank whole = {d->head_dim, .norm = norm, WH_F32, d->norm_epsilon};
        memcpy(x, rms_norm(&whole, x, d->head_dim, 1), d->head_dim * sizeof *x);
    }
    if (d->latent) x += d->head_dim - rope.dims;
    reference_rope(rope, position, x);
    for (int i = 0; d->rope_gain != 0 && i < rope.dims; i++) x[i] *= d->rope_gain;
}

double *reference_layer(const wh_layer_desc *d, const wh_step_desc *step, const float *x) {
    int tokens = step->tokens;
    const double *inputs = doubles_of((wh_tensor){.data = (void *)x}, tokens * d->hidden);
    heads h = d->latent ? latent_heads(d, inputs, tokens) : plain_heads(d, inputs, tokens);
    wh_rope rope = d->rope;
    if (rope.style && !rope.dims) rope.dims = d->head_dim;
    for (int t = 0; t < tokens; t++) {
        int position = step->positions ? step->positions[t] : t;
        for (int i = 0; i < d->heads; i++)
            place_head(d, rope, d->q_norm, position, h.q + (t * d->heads + i) * d->head_dim);
        for (int i = 0; i < h.kv_heads; i++)
            place_head(d, rope, d->k_norm, position, h.k + (t * h.kv_heads + i) * d->head_dim);
    }
    double *mixed = allocate((size_t)tokens * d->heads, d->value_dim * sizeof *mixed);
    for (int row = 0; row < tokens * d->heads; row++)
        attend_row(d, step, &h, row / d->heads, row % d->heads, mixed + row * d->value_dim);
    return project(d, d->o, d->hidden, d->heads * d->value_dim, mixed, tokens);
}
