/* Finds the mean and the standard deviation of each input's weights, which a quantised matrix takes
 * out before it rounds. They change only the rounding of the product, so a sample will do. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "nn/linear_tiles.h"

/* Neighbours are taken together, since they share pages and cache lines. */
enum { SAMPLES = 128, NEIGHBOURS = 4 };

/* Of the mean deviation. The sample may have missed an input's few large weights. */
#define LEAST_DEVIATION (1.0f / 64)

typedef struct group_sample {
    int count, width;
    float weights[SAMPLES][WH_MAX_GROUP];
} group_sample;

/* The sampled outputs with all their inputs, each in its part's own type. */
typedef struct sampled_rows {
    const wh_weight_reader *reader;
    int count, inputs;
    int64_t outputs[SAMPLES]; /* rising */
    wh_type types[SAMPLES];
    float *rows; /* [count][inputs] */
    float *line; /* one input's weights in a transposed part */
} sampled_rows;

/* The nth of the sample. Each run lies in its own share of the outputs, at a place that follows no
 * period of the heads. */
static int64_t sampled_output(int64_t outputs, int n) {
    if (outputs <= SAMPLES) return n;
    int run = n / NEIGHBOURS, runs = SAMPLES / NEIGHBOURS;
    uint64_t place = wh_hash(&run, sizeof run, 0) % (outputs / runs - NEIGHBOURS + 1);
    return outputs * run / runs + (int64_t)place + n % NEIGHBOURS;
}

static void copy_weights(const sampled_rows *s, const char *from, size_t bytes, void *to) {
    if (s->reader) s->reader->read(s->reader->source, from, bytes, to);
    else memcpy(to, from, bytes);
}

/* Fills rows first to end - 1 from a part, whose outputs follow `earlier` others. */
static void gather_part(sampled_rows *s, const wh_linear_part *part, int64_t earlier, int first,
                        int end) {
    const wh_weight *w = &part->weight;
    const char *data = w->data;
    int64_t element = wh_type_bytes(w->type), inputs = s->inputs;
    for (int n = first; n < end; n++) s->types[n] = w->type;
    for (int n = first; w->input_stride == 1 && n < end; n++)
        copy_weights(s, data + (s->outputs[n] - earlier) * w->output_stride * element,
                     inputs * element, s->rows + n * inputs);
    for (int64_t i = 0; w->input_stride != 1 && first < end && i < inputs; i++) {
        const char *line = data + i * w->input_stride * element;
        if (s->reader) {
            copy_weights(s, line, part->outputs * element, s->line);
            line = (const char *)s->line;
        }
        for (int n = first; n < end; n++) {
            char *to = (char *)(s->rows + n * inputs) + i * element;
            const char *from = line + (s->outputs[n] - earlier) * element;
            if (element == sizeof(float)) memcpy(to, from, sizeof(float));
            else memcpy(to, from, sizeof(uint16_t));
        }
    }
}

/* offset counts elements. */
static void gather(sampled_rows *s, const wh_linear_part *parts, int count, int64_t offset) {
    int64_t earlier = 0;
    for (int i = 0, end = 0; i < count; earlier += parts[i++].outputs) {
        wh_linear_part part = parts[i];
        wh_resolve_part(&part, s->inputs);
        part.weight.data =
            (const char *)part.weight.data + offset * wh_type_bytes(part.weight.type);
        int first = end;
        while (end < s->count && s->outputs[end] < earlier + part.outputs) end++;
        gather_part(s, &part, earlier, first, end);
    }
}

static int by_value(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* Each output's share in the statistics. Outputs are scaled separately, so one that is larger than
 * the median is shrunk to it. One of zeros, or not finite, gets 0. The shares total 1, or are all
 * 0. */
static void weigh_outputs(const group_sample *s, float shares[SAMPLES]) {
    float squares[SAMPLES], sorted[SAMPLES], total = 0;
    int counted = 0;
    for (int n = 0; n < s->count; n++) {
        float sums[16] = {0};
        for (int i = 0; i < wh_padded_width(s->width); i += 16)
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

/* `to` starts as zeros. The deviations get a mean size of about 1, and signs at random, so that H
 * also mixes inputs that are all alike. */
static void standardize(const group_sample *s, wh_channel_stats *restrict to) {
    float shares[SAMPLES], variances[WH_MAX_GROUP] = {0}, mean_deviation = 0;
    weigh_outputs(s, shares);
    for (int n = 0; n < s->count; n++)
        for (int i = 0; shares[n] > 0 && i < s->width; i++)
            to->means[i] += shares[n] * s->weights[n][i];
    for (int n = 0; n < s->count; n++) {
        for (int i = 0; shares[n] > 0 && i < s->width; i++) {
            float deviation = s->weights[n][i] - to->means[i];
            variances[i] += shares[n] * deviation * deviation;
        }
    }
    for (int i = 0; i < s->width; i++) mean_deviation += sqrtf(variances[i]) / (float)s->width;
    for (int i = 0; i < WH_MAX_GROUP; i++) {
        float size = isnormal(mean_deviation) ? sqrtf(variances[i]) / mean_deviation : 1;
        to->deviations[i] =
            fmaxf(size, LEAST_DEVIATION) * (wh_hash(&i, sizeof i, 0) % 2 ? 1.0f : -1.0f);
    }
}

static void standardize_groups(const wh_linear *linear, const sampled_rows *from,
                               wh_channel_stats *to) {
    for (int input = 0; input < from->inputs; input += linear->group_inputs) {
        group_sample s = {from->count, (int)wh_min(linear->group_inputs, from->inputs - input)};
        for (int n = 0; n < s.count; n++) {
            const char *row = (const char *)(from->rows + (int64_t)n * from->inputs);
            linear->kernels->convert(s.weights[n], WH_F32,
                                     row + input * wh_type_bytes(from->types[n]), from->types[n],
                                     s.width);
        }
        standardize(&s, to++);
    }
}

wh_status wh_find_channel_stats(const wh_linear *linear, const wh_weight_reader *reader,
                                const wh_linear_part *parts, int count, int64_t head_stride) {
    int64_t outputs = 0;
    for (int i = 0; i < count; i++) outputs += parts[i].outputs;
    sampled_rows s = {reader, (int)wh_min(SAMPLES, outputs), linear->inputs};
    for (int n = 0; n < s.count; n++) s.outputs[n] = sampled_output(outputs, n);
    int64_t row_floats = (int64_t)s.count * s.inputs;
    s.rows = wh_malloc(row_floats + outputs, sizeof(float), "a sample of a matrix");
    if (!s.rows) return WH_NO_MEMORY;
    s.line = s.rows + row_floats;
    for (int head = 0; head < linear->heads; head++) {
        gather(&s, parts, count, head * head_stride);
        standardize_groups(linear, &s, linear->stats + (int64_t)head * linear->groups);
    }
    free(s.rows);
    return WH_OK;
}
