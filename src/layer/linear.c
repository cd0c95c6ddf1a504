/* A weight matrix as tiles of WH_TILE outputs, and its product with a batch of rows. */
#include "layer/linear.h"

#include <string.h>

#include "base/tensor.h"
#include "kernels/kernels.h"
#include "layer/spread.h"

enum {
    BAND_BYTES = 8 << 20, /* of the source, packed between evictions */
    BLOCK_ROWS = 144,     /* rows that share one pass over the weights */
    SLICE_BYTES = 32768,  /* of a tile, held in the CPU's cache across those rows */
    MAX_SLICE_DEPTH = SLICE_BYTES / WH_TILE / sizeof(uint16_t),
    FEW_ROWS = 12, /* so few that reading the weights takes the time, and half slices are quicker */
    MIN_PARALLEL_COST = 1 << 16, /* weights x rows */
};

/* Each part starts a new tile, so a part's last tile may have fewer outputs. */
typedef struct tile {
    int first_output, outputs;
    float bias[WH_TILE];
} tile;

struct wh_linear {
    const wh_kernels *kernels;
    int heads;                       /* 1 for a plain matrix */
    int inputs, outputs, tile_count; /* of each head */
    wh_panel panel;
    char *weights; /* [heads][tile_count][panel.bytes] */
    tile tiles[];
};

/* ---- Packing ---- */

wh_status wh_resolve_part(wh_linear_part *part, int inputs) {
    wh_weight *weight = &part->weight;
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

/* A run of the source's lines, which are its outputs or, if it is transposed, its inputs. */
typedef struct band {
    const wh_linear *linear;
    const wh_linear_part *part;
    char *panels; /* the part's */
    bool by_output;
    int64_t line_bytes;
    const char *from;
    int first, count;
} band;

static void pack_tile(void *context, int64_t index, int worker) {
    (void)worker;
    const band *b = context;
    const wh_linear *linear = b->linear;
    int offset = (int)index * WH_TILE;
    wh_packing packing = {.from_type = b->part->weight.type,
                          .from_stride = b->line_bytes,
                          .to = b->panels + index * linear->panel.bytes,
                          .panel = &linear->panel};
    if (b->by_output) {
        packing.from = b->from + offset * b->line_bytes;
        packing.to += b->first / WH_TILE * linear->panel.bytes;
        packing.count = (int)wh_min(WH_TILE, b->count - offset);
        packing.width = linear->inputs;
        linear->kernels->pack_columns(&packing);
    } else {
        packing.from = b->from + offset * wh_type_bytes(packing.from_type);
        packing.first = b->first;
        packing.count = b->count;
        packing.width = (int)wh_min(WH_TILE, b->part->outputs - offset);
        linear->kernels->pack_depths(&packing);
    }
}

static void pack_weights(const wh_linear *linear, const wh_linear_part *part, int64_t offset,
                         char *panels, int threads) {
    const wh_weight *w = &part->weight;
    int element = wh_type_bytes(w->type);
    band b = {linear, part, panels, .by_output = w->input_stride == 1};
    b.line_bytes = (b.by_output ? w->output_stride : w->input_stride) * element;
    int lines = b.by_output ? part->outputs : linear->inputs;
    int width = b.by_output ? linear->inputs : part->outputs;
    int64_t most = wh_round_up(wh_ceil_div(BAND_BYTES, b.line_bytes), WH_TILE);
    for (; b.first < lines; b.first += b.count) {
        b.count = (int)wh_min(most, lines - b.first);
        b.from = (const char *)w->data + offset * element + b.first * b.line_bytes;
        int outputs = b.by_output ? b.count : part->outputs;
        wh_parallel_for(threads, wh_ceil_div(outputs, WH_TILE), pack_tile, &b);
        if (w->evict) w->evict(b.from, (b.count - 1) * b.line_bytes + width * element);
    }
}

/* Gives the part the tiles from `t` on, and returns the next free one. */
static tile *add_tiles(wh_linear *linear, const wh_linear_part *part, tile *t) {
    const wh_weight *w = &part->weight;
    for (int first = 0; first < part->outputs; first += WH_TILE, t++) {
        t->first_output = linear->outputs;
        t->outputs = (int)wh_min(WH_TILE, part->outputs - first);
        linear->outputs += t->outputs;
        if (!w->bias) continue;
        const char *bias = (const char *)w->bias + first * wh_type_bytes(w->bias_type);
        linear->kernels->convert(t->bias, WH_F32, bias, w->bias_type, t->outputs);
    }
    return t;
}

static wh_status allocate(const wh_store *store, const wh_linear_part *parts, int count,
                          wh_linear shape, wh_linear **linear) {
    WH_TRY(wh_get_kernels(&shape.kernels));
    WH_TRY(wh_check_range("a matrix's inputs", shape.inputs, 1, WH_MAX_FEATURES));
    for (int i = 0; i < count; i++) {
        wh_linear_part part = parts[i];
        WH_TRY(wh_resolve_part(&part, shape.inputs));
        shape.tile_count += (int)wh_ceil_div(part.outputs, WH_TILE);
    }
    wh_type type;
    WH_TRY(wh_resolve_type("weight_type", store->type, WH_F32, &type));
    shape.panel = wh_panel_of(type, shape.inputs, WH_TILE);
    size_t bytes = 0;
    wh_carve(&bytes, 1, sizeof shape + shape.tile_count * sizeof(tile));
    size_t weights = wh_carve(&bytes, (size_t)shape.heads * shape.tile_count, shape.panel.bytes);
    *linear = wh_arena_take(store->arena, bytes, parts[0].name);
    if (!*linear) return WH_NO_MEMORY;
    shape.weights = (char *)*linear + weights;
    **linear = shape;
    return WH_OK;
}

static char *panel_of(const wh_linear *linear, int head, int64_t index) {
    return linear->weights + ((int64_t)head * linear->tile_count + index) * linear->panel.bytes;
}

static wh_status create(const wh_store *store, const wh_linear_part *parts, int count, int heads,
                        int64_t head_stride, int inputs, const wh_linear **linear) {
    wh_linear *made;
    WH_TRY(allocate(store, parts, count, (wh_linear){.heads = heads, .inputs = inputs}, &made));
    tile *next = made->tiles;
    for (int i = 0; i < count; i++) {
        wh_linear_part part = parts[i];
        wh_resolve_part(&part, inputs);
        for (int head = 0; head < heads; head++)
            pack_weights(made, &part, head * head_stride, panel_of(made, head, next - made->tiles),
                         store->threads);
        next = add_tiles(made, &part, next);
    }
    *linear = made;
    return WH_OK;
}

wh_status wh_linear_create(const wh_store *store, const wh_linear_part *parts, int count,
                           int inputs, const wh_linear **linear) {
    return create(store, parts, count, 1, 0, inputs, linear);
}

wh_status wh_linear_create_per_head(const wh_store *store, const wh_linear_part *part, int heads,
                                    int64_t head_stride, int inputs, const wh_linear **linear) {
    return create(store, part, 1, heads, head_stride, inputs, linear);
}

/* ---- The product ---- */

size_t wh_linear_scratch_bytes(int inputs, int64_t rows) {
    return wh_size_mul(rows, wh_round_up(inputs, MAX_SLICE_DEPTH) * sizeof(float));
}

/* The depth is taken a slice at a time, against a block of rows. */
typedef struct application {
    const wh_linear *linear;
    wh_rows x, y;
    const wh_activation *f; /* NULL: x is taken as it is */
    bool gated;
    int64_t rows, blocks;
    int slices, slice_depth;
    char *operands; /* [heads][slices][rows][slice_depth]: x, as the products take it */
    wh_type operand_type;
} application;

static char *operand_of(const application *a, int head, int slice, int64_t row) {
    int64_t index = ((int64_t)head * a->slices + slice) * a->rows + row;
    return a->operands + index * a->slice_depth * wh_type_bytes(a->operand_type);
}

static int depth_of(const application *a, int slice) {
    return (int)wh_min(a->slice_depth, a->linear->inputs - slice * a->slice_depth);
}

static void copy_slice(const application *a, const float *x, int depth, char *operand) {
    const wh_kernels *kernels = a->linear->kernels;
    _Alignas(WH_LINE) float activated[MAX_SLICE_DEPTH];
    if (a->f)
        kernels->activate(*a->f, x, a->gated ? x + a->linear->inputs : NULL, depth, activated);
    kernels->convert(operand, a->operand_type, a->f ? activated : x, WH_F32, depth);
    int element = wh_type_bytes(a->operand_type);
    if (depth % 2) memset(operand + depth * element, 0, element);
}

static void copy_row(void *context, int64_t row) {
    const application *a = context;
    for (int head = 0; head < a->linear->heads; head++)
        for (int slice = 0; slice < a->slices; slice++)
            copy_slice(a, wh_row_of(a->x, row, head) + slice * a->slice_depth, depth_of(a, slice),
                       operand_of(a, head, slice, row));
}

/* Rounding errors grow with the length of a running sum, so in f32 each slice is summed apart. That
 * would be lost in the rounding of bf16 operands. */
static void multiply_tile(const application *a, int head, int index, int64_t first_row, int rows,
                          float *sums) {
    const wh_linear *linear = a->linear;
    _Alignas(WH_LINE) float apart[BLOCK_ROWS * WH_TILE];
    wh_product product = {.rows = rows,
                          .columns = linear->tiles[index].outputs,
                          .a_type = a->operand_type,
                          .a_stride = a->slice_depth * wh_type_bytes(a->operand_type),
                          .panel = &linear->panel,
                          .b = panel_of(linear, head, index),
                          .c = sums,
                          .c_stride = WH_TILE};
    for (int slice = 0; slice < a->slices; slice++) {
        product.depth = depth_of(a, slice);
        product.a = operand_of(a, head, slice, first_row);
        int64_t bytes = wh_ceil_div(product.depth, linear->panel.pack) * linear->panel.step_bytes;
        int64_t ahead = rows == 1 ? SLICE_BYTES / 2 : bytes;
        product.prefetch = (wh_span){product.b + ahead, bytes, true};
        linear->kernels->multiply(&product);
        if (product.c == apart) linear->kernels->add(sums, apart, rows * WH_TILE, sums);
        if (a->operand_type == WH_F32) product.c = apart;
        else product.accumulate = true;
        product.b += bytes;
    }
}

/* One of [blocks][heads][tiles]. */
static void apply_tile(void *context, int64_t number) {
    const application *a = context;
    int heads = a->linear->heads, tiles = a->linear->tile_count;
    int index = (int)(number % tiles), head = (int)(number / tiles % heads);
    int64_t block = number / tiles / heads;
    const tile *t = &a->linear->tiles[index];
    int64_t first_row = a->rows * block / a->blocks;
    int rows = (int)(a->rows * (block + 1) / a->blocks - first_row);
    _Alignas(WH_LINE) float sums[BLOCK_ROWS][WH_TILE];
    multiply_tile(a, head, index, first_row, rows, sums[0]);
    for (int row = 0; row < rows; row++) {
        float *y = wh_row_of(a->y, first_row + row, head) + t->first_output;
        for (int i = 0; i < WH_TILE; i += WH_LINE / sizeof *y)
            __builtin_prefetch(y + WH_TILE + i, 1, 2); /* the next tile's */
        a->linear->kernels->add(sums[row], t->bias, t->outputs, y);
    }
}

/* Equal slices of whole cache lines. In f32 they decide the bits, so they ignore the rows. */
static void choose_slices(application *a) {
    const wh_linear *linear = a->linear;
    bool halve = a->operand_type != WH_F32 && a->rows > 1 && a->rows <= FEW_ROWS;
    int most = SLICE_BYTES / (halve ? 2 : 1) / linear->panel.step_bytes * linear->panel.pack;
    a->slices = (int)wh_ceil_div(linear->inputs, most);
    a->slice_depth =
        (int)wh_round_up(wh_ceil_div(linear->inputs, a->slices), WH_LINE / sizeof(uint16_t));
}

/* `a` gives the matrix, x, y, the rows, the activation and the scratch memory. */
static void apply(application a, int threads) {
    const wh_linear *linear = a.linear;
    int64_t heads = linear->heads;
    if (a.rows * heads * linear->outputs < MIN_PARALLEL_COST / linear->inputs) threads = 1;
    a.blocks = wh_ceil_div(a.rows, BLOCK_ROWS);
    a.operand_type = wh_operand_type(linear->kernels, linear->panel.type);
    choose_slices(&a);
    wh_spread_rows(a.rows, heads * linear->inputs, threads, copy_row, &a);
    wh_spread(threads, a.blocks * heads * linear->tile_count, apply_tile, &a);
}

void wh_linear_apply_strided(const wh_linear *linear, wh_rows x, int64_t rows, wh_rows y,
                             void *scratch, int threads) {
    apply((application){linear, x, y, .rows = rows, .operands = scratch}, threads);
}

void wh_linear_apply(const wh_linear *linear, const float *x, int64_t rows, float *y, void *scratch,
                     int threads) {
    wh_linear_apply_strided(linear, (wh_rows){(float *)x, linear->inputs, 0}, rows,
                            (wh_rows){y, linear->outputs, 0}, scratch, threads);
}

void wh_linear_apply_activated(const wh_linear *linear, wh_activation f, bool gated, const float *x,
                               int64_t rows, float *y, void *scratch, int threads) {
    wh_rows from = {(float *)x, linear->inputs * (gated ? 2 : 1), 0}, to = {y, linear->outputs, 0};
    apply((application){linear, from, to, &f, gated, .rows = rows, .operands = scratch}, threads);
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
