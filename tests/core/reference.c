/* Attention as its equation reads, in float64. It shares nothing with the library. */
#include "support.h"

/* One query against keys 0 to seen - 1 of one KV head. */
static void attend_one(const wh_attention_desc *d, const double *q, const double *k,
                       const double *v, int seen, wh_type rounding, double *weights, double *out) {
    double scale = d->scale ? d->scale : 1 / sqrt(d->head_dim), largest = -INFINITY, sum = 0;
    for (int64_t j = 0; j < seen; j++) {
        double dot = 0;
        for (int i = 0; i < d->head_dim; i++) dot += q[i] * k[j * d->kv_heads * d->head_dim + i];
        weights[j] = round_to(rounding, round_to(rounding, dot) * scale);
        largest = fmax(largest, weights[j]);
    }
    for (int j = 0; j < seen; j++) sum += weights[j] = exp(weights[j] - largest);
    for (int64_t j = 0; j < seen; j++) {
        double weight = round_to(rounding, weights[j] / sum);
        for (int i = 0; i < d->value_dim; i++)
            out[i] += weight * v[j * d->kv_heads * d->value_dim + i];
    }
    for (int i = 0; i < d->value_dim; i++) out[i] = round_to(rounding, out[i]);
}

double *reference_attention(const wh_attention_desc *d, const double *q, const double *k,
                            const double *v, wh_type rounding) {
    int64_t total = 0;
    for (int b = 0; b < d->batch; b++) total += d->query_counts[b];
    double *result = allocate(total * d->heads * d->value_dim, sizeof *result), *out = result;
    for (int b = 0; b < d->batch; b++) {
        int queries = d->query_counts[b], keys = d->key_counts[b];
        double *weights = allocate(keys, sizeof *weights);
        for (int i = 0; i < queries; i++) {
            for (int h = 0; h < d->heads; h++, q += d->head_dim, out += d->value_dim) {
                int kv_head = h / (d->heads / d->kv_heads);
                attend_one(d, q, k + kv_head * d->head_dim, v + kv_head * d->value_dim,
                           d->causal ? i + 1 + keys - queries : keys, rounding, weights, out);
            }
        }
        k += (int64_t)keys * d->kv_heads * d->head_dim;
        v += (int64_t)keys * d->kv_heads * d->value_dim;
    }
    return result;
}
