/* A weight matrix's product with a batch of rows. */
#include <string.h>

#include "layer/matrix.h"
#include "layer/spread.h"

enum {
    BLOCK_ROWS = 144,    /* rows that share one pass over the weights */
    SLICE_BYTES = 32768, /* of a tile, held in the CPU's cache across those rows */
    MAX_SLICE_DEPTH = SLICE_BYTES / WH_TILE / sizeof(uint16_t),
    FEW_ROWS = 12, /* so few that reading the weights takes the time, and half slices are quicker */
    MIN_PARALLEL_COST = 1 << 16, /* weights x rows */
};
_Static_assert((int)WH_GROUP <= (int)MAX_SLICE_DEPTH, "an int8 matrix's slices are its groups");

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
    int operand_bytes;   /* of one element */
    wh_factors *factors; /* [heads][slices][rows], for int8 */
} application;

static int64_t index_of(const application *a, int head, int slice, int64_t row) {
    return ((int64_t)head * a->slices + slice) * a->rows + row;
}

static char *operand_at(const application *a, int64_t index) {
    return a->operands + index * a->slice_depth * a->operand_bytes;
}

static int depth_of(const application *a, int slice) {
    return (int)wh_min(a->slice_depth, a->linear->inputs - slice * a->slice_depth);
}

static void copy_slice(const application *a, int head, int slice, int64_t row) {
    const wh_kernels *kernels = a->linear->kernels;
    const float *x = wh_row_of(a->x, row, head) + slice * a->slice_depth;
    int depth = depth_of(a, slice);
    _Alignas(WH_LINE) float activated[MAX_SLICE_DEPTH];
    if (a->f) {
        kernels->activate(*a->f, x, a->gated ? x + a->linear->inputs : NULL, depth, activated);
        x = activated;
    }
    int64_t index = index_of(a, head, slice, row);
    char *operand = operand_at(a, index);
    if (wh_is_grouped(a->linear)) {
        wh_input_group group = wh_group_of(a->linear, head, slice);
        kernels->encode_inputs(&group, x, operand, &a->factors[index]);
        /* Only the first slice's product takes an offset. */
        if (slice) a->factors[index_of(a, head, 0, row)].offset += a->factors[index].offset;
    } else {
        kernels->convert(operand, a->operand_type, x, WH_F32, depth);
        if (depth % 2) memset(operand + depth * a->operand_bytes, 0, a->operand_bytes);
    }
}

static void copy_row(void *context, int64_t row) {
    const application *a = context;
    for (int head = 0; head < a->linear->heads; head++)
        for (int slice = 0; slice < a->slices; slice++) copy_slice(a, head, slice, row);
}

/* Rounding errors grow with the length of a running sum, so in f32 each slice is summed apart. That
 * would be lost in the rounding of bf16 operands. */
static void multiply_tile(const application *a, int head, int index, int64_t first_row, int rows,
                          float *sums) {
    const wh_linear *linear = a->linear;
    _Alignas(WH_LINE) float apart[BLOCK_ROWS * WH_TILE];
    wh_product product = {.rows = rows,
                          .columns = linear->tiles[index].count,
                          .a_type = a->operand_type,
                          .a_stride = a->slice_depth * a->operand_bytes,
                          .panel = &linear->panel,
                          .b = wh_panel_at(linear, head, index),
                          .c = sums,
                          .c_stride = WH_TILE,
                          .grouped = wh_is_grouped(linear)};
    for (int slice = 0; slice < a->slices; slice++) {
        product.depth = depth_of(a, slice);
        int64_t first = index_of(a, head, slice, first_row);
        product.a = operand_at(a, first);
        int64_t bytes = wh_ceil_div(product.depth, linear->panel.pack) * linear->panel.step_bytes;
        if (product.grouped) {
            product.depth = wh_coded_width(product.depth);
            product.factors = a->factors + first;
            product.column_scales = product.b + wh_group_scales_offset(product.depth);
            bytes = wh_grouped_bytes(product.depth);
        }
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
    const wh_outputs *t = &a->linear->tiles[index];
    int64_t first_row = a->rows * block / a->blocks;
    int rows = (int)(a->rows * (block + 1) / a->blocks - first_row);
    _Alignas(WH_LINE) float sums[BLOCK_ROWS][WH_TILE];
    multiply_tile(a, head, index, first_row, rows, sums[0]);
    for (int row = 0; row < rows; row++) {
        float *y = wh_row_of(a->y, first_row + row, head) + t->first;
        for (int i = 0; i < WH_TILE; i += WH_LINE / sizeof *y)
            __builtin_prefetch(y + WH_TILE + i, 1, 2); /* the next tile's */
        a->linear->kernels->add(sums[row], t->bias, t->count, y);
    }
}

/* Equal slices of whole cache lines. In f32 they decide the bits, so they ignore the rows. */
static void choose_slices(application *a) {
    const wh_linear *linear = a->linear;
    a->operand_type = wh_operand_type(linear->kernels, linear->panel.type);
    a->operand_bytes = wh_type_bytes(a->operand_type);
    bool halve = a->operand_type != WH_F32 && a->rows > 1 && a->rows <= FEW_ROWS;
    int most = SLICE_BYTES / (halve ? 2 : 1) / linear->panel.step_bytes * linear->panel.pack;
    a->slices = (int)wh_ceil_div(linear->inputs, most);
    a->slice_depth =
        (int)wh_round_up(wh_ceil_div(linear->inputs, a->slices), WH_LINE / sizeof(uint16_t));
}

/* An int8 matrix's slices are its groups. The factors follow the codes in the scratch memory. */
static void choose_groups(application *a) {
    a->operand_type = WH_INT8;
    a->operand_bytes = a->linear->kernels->input_code_bytes;
    a->slices = (int)wh_ceil_div(a->linear->inputs, WH_GROUP);
    a->slice_depth = WH_GROUP;
    a->factors = (wh_factors *)operand_at(a, index_of(a, a->linear->heads, 0, 0));
}

/* `a` gives the matrix, x, y, the rows, the activation and the scratch memory. */
static void divide(application *a) {
    a->blocks = wh_ceil_div(a->rows, BLOCK_ROWS);
    if (wh_is_grouped(a->linear)) choose_groups(a);
    else choose_slices(a);
}

static int useful_threads(const wh_linear *linear, int64_t rows, int threads) {
    return rows * linear->heads * linear->outputs < MIN_PARALLEL_COST / linear->inputs ? 1
                                                                                       : threads;
}

static void apply(application a, int threads) {
    const wh_linear *linear = a.linear;
    int64_t heads = linear->heads;
    threads = useful_threads(linear, a.rows, threads);
    divide(&a);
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

typedef struct run_list {
    const wh_linear_run *runs;
    application whole; /* of the first run's matrix, to all the rows */
} run_list;

static application application_of(const run_list *list, int64_t index) {
    const wh_linear_run *run = &list->runs[index];
    application a = list->whole;
    a.linear = run->linear;
    a.rows = run->rows;
    a.x.data = wh_row_of(a.x, run->first_row, 0);
    a.y.data = wh_row_of(a.y, run->first_row, 0);
    a.operands += wh_linear_scratch_bytes(a.linear->inputs, run->first_row);
    divide(&a);
    return a;
}

static void copy_run(void *context, int64_t index) {
    application a = application_of(context, index);
    for (int64_t row = 0; row < a.rows; row++) copy_row(&a, row);
}

/* One of [runs][tiles]. */
static void apply_run_tile(void *context, int64_t number) {
    const run_list *list = context;
    int tiles = list->whole.linear->tile_count;
    application a = application_of(list, number / tiles);
    for (int64_t block = 0; block < a.blocks; block++)
        apply_tile(&a, block * tiles + number % tiles);
}

void wh_linear_apply_runs(const wh_linear_run *runs, int count, const wh_activation *f, bool gated,
                          const float *x, float *y, void *scratch, int threads) {
    const wh_linear *linear = runs->linear;
    int64_t rows = runs[count - 1].first_row + runs[count - 1].rows;
    wh_rows from = {(float *)x, linear->inputs * (gated ? 2 : 1), 0}, to = {y, linear->outputs, 0};
    run_list list = {runs, {linear, from, to, f, gated, .operands = scratch}};
    threads = useful_threads(linear, rows, threads);
    wh_spread_rows(count, rows / count * linear->inputs, threads, copy_run, &list);
    wh_spread(threads, (int64_t)count * linear->tile_count, apply_run_tile, &list);
}

static void gather_floats(const wh_linear *linear, const char *panel, int column, float *row) {
    enum { RUN = 256 };
    int step_bytes = linear->panel.step_bytes, lane_bytes = step_bytes / WH_TILE;
    const char *lane = panel + column * lane_bytes;
    for (int input = 0; input < linear->inputs; input += RUN) {
        char gathered[RUN * sizeof(float)];
        int count = (int)wh_min(RUN, linear->inputs - input);
        for (int step = 0; step * linear->panel.pack < count; step++, lane += step_bytes)
            memcpy(gathered + step * lane_bytes, lane, lane_bytes);
        linear->kernels->convert(row + input, WH_F32, gathered, linear->panel.type, count);
    }
}

static void gather_codes(const wh_linear *linear, const char *panel, int column, float *row) {
    for (int input = 0; input < linear->inputs; input += WH_GROUP) {
        wh_input_group group = wh_group_of(linear, 0, input / WH_GROUP);
        linear->kernels->decode_weights(&group, panel + wh_grouped_bytes(input), column,
                                        row + input);
    }
}

void wh_linear_get_row(const wh_linear *linear, int output, float *row) {
    int index = output / WH_TILE;
    while (output >= linear->tiles[index].first + linear->tiles[index].count) index++;
    const char *panel = wh_panel_at(linear, 0, index);
    int column = output - linear->tiles[index].first;
    if (wh_is_grouped(linear)) gather_codes(linear, panel, column, row);
    else gather_floats(linear, panel, column, row);
}
