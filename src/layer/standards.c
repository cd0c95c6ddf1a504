/* Finds the mean and the spread of each input's weights, which an int8 matrix takes out before it
 * rounds. Any values would give the same product but for the rounding, so a sample will do. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "layer/matrix.h"

/* Reading an output may make 2 MiB of a mapped file resident, so neighbours are taken together. */
enum { SAMPLES = 128, NEIGHBOURS = 4 };

/* Of the mean spread. The sample may have missed an input's few large weights. */
#define LEAST_SPREAD (1.0f / 64)

typedef struct sample {
    int count, width;
    float weights[SAMPLES][WH_GROUP];
} sample;

/* `from` counts elements. */
static void read_weights(const wh_kernels *kernels, const wh_weight *w, int64_t from, int width,
                         float *to) {
    int element = wh_type_bytes(w->type);
    const char *first = (const char *)w->data + from * element;
    char gathered[WH_GROUP * sizeof(float)];
    for (int i = 0; w->input_stride != 1 && i < width; i++)
        memcpy(gathered + i * element, first + i * w->input_stride * element, element);
    kernels->convert(to, WH_F32, w->input_stride == 1 ? first : gathered, w->type, width);
}

/* The nth of the sample. Each run lies in its own share of the outputs, at a place that follows no
 * period of the heads. */
static int64_t sampled_output(int64_t outputs, int n) {
    if (outputs <= SAMPLES) return n;
    int run = n / NEIGHBOURS, runs = SAMPLES / NEIGHBOURS;
    uint64_t place = wh_hash(&run, sizeof run, 0) % (outputs / runs - NEIGHBOURS + 1);
    return outputs * run / runs + (int64_t)place + n % NEIGHBOURS;
}

static void take_sample(const wh_linear *linear, const wh_linear_part *parts, int count,
                        int64_t offset, int first_input, sample *s) {
    int64_t outputs = 0, earlier = 0;
    for (int i = 0; i < count; i++) outputs += parts[i].outputs;
    s->count = (int)wh_min(SAMPLES, outputs);
    for (int n = 0; n < s->count; n++) {
        int64_t output = sampled_output(outputs, n);
        for (; output >= earlier + parts->outputs; parts++) earlier += parts->outputs;
        wh_linear_part part = *parts;
        wh_resolve_part(&part, linear->inputs);
        const wh_weight *w = &part.weight;
        int64_t from =
            offset + (output - earlier) * w->output_stride + first_input * w->input_stride;
        read_weights(linear->kernels, w, from, s->width, s->weights[n]);
    }
}

static int by_value(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* Each output has its own scale, so a large one counts for no more than the median one. One that is
 * all zeros, or not finite, does not count. The shares total 1, or are all 0. */
static void share_out(const sample *s, float shares[SAMPLES]) {
    float squares[SAMPLES], sorted[SAMPLES], total = 0;
    int counted = 0;
    for (int n = 0; n < s->count; n++) {
        float sums[16] = {0};
        for (int i = 0; i < wh_coded_width(s->width); i += 16)
            for (int lane = 0; lane < 16; lane++)
                sums[lane] += s->weights[n][i + lane] * s->weights[n][i + lane];
        squares[n] = 0;
        for (int lane = 0; lane < 16; lane++) squares[n] += sums[lane];
        if (isnormal(squares[n])) sorted[counted++] = squares[n];
    }
    qsort(sorted, counted, sizeof *sorted, by_value);
    for (int n = 0; n < s->count; n++) {
        shares[n] = isnormal(squares[n]) ? fminf(1, sorted[counted / 2] / squares[n]) : 0;
        total += shares[n];
    }
    for (int n = 0; total > 0 && n < s->count; n++) shares[n] /= total;
}

/* `to` starts as zeros. The spreads get a mean size of about 1, and signs at random, so that H also
 * spreads out inputs that are all alike. */
static void standardize(const sample *s, wh_standards *restrict to) {
    float shares[SAMPLES], variances[WH_GROUP] = {0}, mean_spread = 0;
    share_out(s, shares);
    for (int n = 0; n < s->count; n++)
        for (int i = 0; shares[n] > 0 && i < s->width; i++)
            to->means[i] += shares[n] * s->weights[n][i];
    for (int n = 0; n < s->count; n++) {
        for (int i = 0; shares[n] > 0 && i < s->width; i++) {
            float deviation = s->weights[n][i] - to->means[i];
            variances[i] += shares[n] * deviation * deviation;
        }
    }
    for (int i = 0; i < s->width; i++) mean_spread += sqrtf(variances[i]) / (float)s->width;
    for (int i = 0; i < WH_GROUP; i++) {
        float size = isnormal(mean_spread) ? sqrtf(variances[i]) / mean_spread : 1;
        to->spreads[i] = fmaxf(size, LEAST_SPREAD) * (wh_hash(&i, sizeof i, 0) % 2 ? 1.0f : -1.0f);
    }
}

void wh_find_standards(const wh_linear *linear, const wh_linear_part *parts, int count,
                       int64_t head_stride) {
    wh_standards *next = linear->standards;
    for (int head = 0; head < linear->heads; head++) {
        for (int input = 0; input < linear->inputs; input += WH_GROUP) {
            sample s = {.width = (int)wh_min(WH_GROUP, linear->inputs - input)};
            take_sample(linear, parts, count, head * head_stride, input, &s);
            standardize(&s, next++);
        }
    }
}
