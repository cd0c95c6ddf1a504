/* A weight matrix as tiles of WH_TILE outputs, and its product with a batch of rows. */
#include "layer/linear.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "base/tensor.h"
#include "kernels/kernels.h"

enum {
    BLOCK_ROWS = 192,    /* rows that share one pass over the weights */
    CHUNK_BYTES = 16384, /* of a tile, held in the first-level cache across those rows */
    TASKS_PER_THREAD = 4,
    MIN_PARALLEL_COST = 1 << 16, /* weights x rows */
};

/* Each part starts a new tile, so a part's last tile may have fewer outputs. */
typedef struct tile {
    int first_output, outputs;
    float bias[WH_TILE];
} tile;

struct wh_linear {
    const wh_kernels *kernels;
    int inputs, outputs;
    wh_panel panel;
    char *weights; /* [tile_count][panel.bytes] */
    int tile_count;
    tile tiles[];
};

static wh_status resolve_part(const wh_linear_part *part, int inputs, wh_weight *weight) {
    *weight = part->weight;
    if (!weight->data) return WH_FAIL(WH_INVALID, "%s has no data", part->name);
    if (!weight->output_stride) weight->output_stride = inputs;
    if (!weight->input_stride) weight->input_stride = 1;
    if (weight->output_stride != 1 && weight->input_stride != 1)
        return WH_FAIL(WH_INVALID, "%s has strides %lld and %lld; one of them must be 1",
                       part->name, (long long)weight->output_stride,
                       (long long)weight->input_stride);
    WH_TRY(wh_check_range("a weight's output_stride", weight->output_stride, 1, INT32_MAX));
    WH_TRY(wh_check_range("a weight's input_stride", weight->input_stride, 1, INT32_MAX));
    WH_TRY(wh_check_range("a matrix's outputs", part->outputs, 1, WH_MAX_FEATURES));
    WH_TRY(wh_resolve_type(part->name, weight->type, WH_F32, &weight->type));
    return wh_resolve_type(part->name, weight->bias_type, weight->type, &weight->bias_type);
}

typedef struct packer {
    wh_linear *linear;
    wh_weight weight;
    int outputs, first_tile;
} packer;

static void pack_tile(void *context, int64_t index, int worker) {
    (void)worker;
    const packer *p = context;
    wh_linear *linear = p->linear;
    const wh_weight *w = &p->weight;
    int first = (int)index * WH_TILE, bytes = wh_type_bytes(w->type);
    tile *t = &linear->tiles[p->first_tile + index];
    t->first_output = linear->outputs + first;
    t->outputs = (int)wh_min(WH_TILE, p->outputs - first);
    if (w->bias)
        linear->kernels->convert(t->bias, WH_F32,
                                 (const char *)w->bias + first * wh_type_bytes(w->bias_type),
                                 w->bias_type, t->outputs);

    bool by_output = w->input_stride == 1;
    wh_packing packing = {
        .from = (const char *)w->data + first * w->output_stride * bytes,
        .from_type = w->type,
        .from_stride = (by_output ? w->output_stride : w->input_stride) * bytes,
        .count = by_output ? t->outputs : linear->inputs,
        .width = by_output ? linear->inputs : t->outputs,
        .to = linear->weights + (p->first_tile + index) * linear->panel.bytes,
        .panel = &linear->panel,
    };
    (by_output ? linear->kernels->pack_columns : linear->kernels->pack_depths)(&packing);
}

wh_status wh_linear_create(const wh_linear_part *parts, int count, int inputs, wh_type type,
                           int threads, wh_linear **linear) {
    const wh_kernels *kernels;
    WH_TRY(wh_get_kernels(&kernels));
    WH_TRY(wh_resolve_threads(threads, &threads));
    WH_TRY(wh_check_range("a matrix's inputs", inputs, 1, WH_MAX_FEATURES));
    packer p = {0};
    int tile_count = 0;
    for (int i = 0; i < count; i++) {
        WH_TRY(resolve_part(&parts[i], inputs, &p.weight));
        WH_TRY(wh_resolve_type("the packed weight", type, p.weight.type, &type));
        tile_count += (int)wh_ceil_div(parts[i].outputs, WH_TILE);
    }

    wh_linear *made = p.linear = wh_calloc(1, sizeof *made + tile_count * sizeof(tile), "a matrix");
    if (!made) return WH_NO_MEMORY;
    *made = (wh_linear){.kernels = kernels,
                        .inputs = inputs,
                        .tile_count = tile_count,
                        .panel = wh_panel_of(type, inputs, WH_TILE)};
    made->weights = wh_map(wh_size_mul(tile_count, made->panel.bytes), parts[0].name);
    if (!made->weights) {
        wh_linear_destroy(made);
        return WH_NO_MEMORY;
    }
    for (int i = 0; i < count; i++) {
        resolve_part(&parts[i], inputs, &p.weight);
        p.outputs = parts[i].outputs;
        wh_parallel_for(threads, wh_ceil_div(p.outputs, WH_TILE), pack_tile, &p);
        p.first_tile += (int)wh_ceil_div(p.outputs, WH_TILE);
        made->outputs += p.outputs;
    }
    *linear = made;
    return WH_OK;
}

void wh_linear_destroy(wh_linear *linear) {
    if (linear) wh_unmap(linear->weights, linear->tile_count * linear->panel.bytes);
    free(linear);
}

size_t wh_linear_scratch_bytes(int inputs, int64_t rows) {
    return wh_size_mul(rows, wh_operand_bytes(inputs, WH_F32));
}

typedef struct application {
    const wh_linear *linear;
    const float *x;
    int64_t rows;
    float *y;
    char *operands; /* [rows][operand_stride]: x, as the products take it */
    wh_type operand_type;
    int64_t operand_stride;
    int64_t blocks, runs; /* of rows, and of tiles */
} application;

static void copy_row(void *context, int64_t row) {
    const application *a = context;
    int inputs = a->linear->inputs;
    char *operand = a->operands + row * a->operand_stride;
    a->linear->kernels->convert(operand, a->operand_type, a->x + row * inputs, WH_F32, inputs);
    memset(operand + inputs * wh_type_bytes(a->operand_type), 0, sizeof(float));
}

static void apply_tile(const application *a, int64_t first_row, int rows, int index, int end) {
    const wh_linear *linear = a->linear;
    const tile *t = &linear->tiles[index];
    const wh_panel *panel = &linear->panel;
    const char *limit = linear->weights + end * panel->bytes;
    int chunk = CHUNK_BYTES / panel->step_bytes * panel->pack;
    _Alignas(WH_LINE) float sums[BLOCK_ROWS][WH_TILE];
    wh_product product = {.rows = rows,
                          .columns = t->outputs,
                          .a_type = a->operand_type,
                          .a_stride = a->operand_stride,
                          .panel = panel,
                          .b = linear->weights + index * panel->bytes,
                          .c = sums[0],
                          .c_stride = WH_TILE};
    for (int depth = 0; depth < linear->inputs; depth += chunk) {
        product.depth = (int)wh_min(chunk, linear->inputs - depth);
        product.a =
            a->operands + first_row * a->operand_stride + depth * wh_type_bytes(a->operand_type);
        product.accumulate = depth > 0;
        int64_t bytes = wh_ceil_div(product.depth, panel->pack) * panel->step_bytes;
        int64_t ahead = wh_min(CHUNK_BYTES, limit - product.b);
        product.prefetch =
            (wh_span){product.b + ahead, wh_min(bytes, limit - product.b - ahead), true};
        linear->kernels->multiply(&product);
        product.b += bytes;
    }
    for (int row = 0; row < rows; row++) {
        float *y = a->y + (first_row + row) * linear->outputs + t->first_output;
        for (int i = 0; i < t->outputs; i++) y[i] = sums[row][i] + t->bias[i];
    }
}

static void apply_task(void *context, int64_t index, int worker) {
    (void)worker;
    const application *a = context;
    int64_t block = index / a->runs, run = index % a->runs, tiles = a->linear->tile_count;
    int64_t first_row = a->rows * block / a->blocks, end_row = a->rows * (block + 1) / a->blocks;
    int end = (int)(tiles * (run + 1) / a->runs);
    for (int t = (int)(tiles * run / a->runs); t < end; t++)
        apply_tile(a, first_row, (int)(end_row - first_row), t, end);
}

void wh_linear_apply(const wh_linear *linear, const float *x, int64_t rows, float *y, void *scratch,
                     int threads) {
    if (rows * linear->outputs < MIN_PARALLEL_COST / linear->inputs) threads = 1;
    application a = {.linear = linear,
                     .x = x,
                     .rows = rows,
                     .y = y,
                     .operands = scratch,
                     .operand_type = wh_operand_type(linear->kernels, linear->panel.type),
                     .blocks = wh_ceil_div(rows, BLOCK_ROWS),
                     .runs = wh_min(linear->tile_count, TASKS_PER_THREAD * threads)};
    a.operand_stride = wh_operand_bytes(linear->inputs, a.operand_type);
    wh_for_rows(rows, linear->inputs, threads, copy_row, &a);
    wh_parallel_for(threads, a.blocks * a.runs, apply_task, &a);
}

void wh_linear_get_row(const wh_linear *linear, int output, float *row) {
    const wh_panel *panel = &linear->panel;
    int index = output / WH_TILE;
    while (output >= linear->tiles[index].first_output + linear->tiles[index].outputs) index++;
    int lane_bytes = panel->step_bytes / WH_TILE;
    const char *lane = linear->weights + index * panel->bytes +
                       (output - linear->tiles[index].first_output) * lane_bytes;
    enum { RUN = 256 };
    for (int input = 0; input < linear->inputs; input += RUN) {
        char gathered[RUN * sizeof(float)];
        int count = (int)wh_min(RUN, linear->inputs - input);
        for (int step = 0; step * panel->pack < count; step++, lane += panel->step_bytes)
            memcpy(gathered + step * lane_bytes, lane, lane_bytes);
        linear->kernels->convert(row + input, WH_F32, gathered, panel->type, count);
    }
}
