/* Copies a weight matrix into tiles, a band of its source at a time. */
#include <string.h>

#include "base/parallel.h"
#include "nn/linear_tiles.h"

enum { BAND_BYTES = 8 << 20 }; /* of the source, packed between evictions */

/* A run of the source's lines, which are its outputs or, if it is transposed, its inputs. */
typedef struct source_band {
    const wh_linear *linear;
    const wh_linear_part *part;
    int head;
    int first_tile, tile_step; /* the part's */
    bool by_output;
    int64_t line_bytes, used_bytes; /* from one line to the next, and the part's share of that */
    const char *from;
    int first, count;
    const wh_weight_reader *reader; /* if the lines must be read into its staging buffer first */
    bool slot_per_worker;           /* that buffer has WH_TILE lines for each worker, or else all */
} source_band;

static char *staged_lines(const source_band *b, int64_t index, int worker) {
    int64_t slot = b->slot_per_worker ? worker : index;
    return (char *)b->reader->staging.data + slot * WH_TILE * b->used_bytes;
}

/* Reads the band's index-th run of WH_TILE lines. */
static void stage_lines(void *context, int64_t index, int worker) {
    const source_band *b = context;
    const wh_weight_reader *r = b->reader;
    int64_t first = index * WH_TILE, count = wh_min(WH_TILE, b->count - first);
    char *to = staged_lines(b, index, worker);
    int64_t together = b->used_bytes == b->line_bytes ? count : 1;
    for (int64_t i = 0; i < count; i += together)
        r->read(r->source, b->from + (first + i) * b->line_bytes, together * b->used_bytes,
                to + i * b->used_bytes);
}

/* p holds some of a tile's weights, as floats would be packed. */
static void quantize_groups(const source_band *b, int64_t tile, wh_packing p) {
    const wh_kernels *kernels = b->linear->kernels;
    int inputs = b->by_output ? p.width : p.count, index = p.first / b->linear->group_inputs;
    for (int done = 0; done < inputs; done += b->linear->group_inputs, index++) {
        int width = (int)wh_min(b->linear->group_inputs, inputs - done);
        wh_packing rows = p;
        _Alignas(WH_LINE) float transposed[WH_TILE][WH_MAX_GROUP];
        if (b->by_output) {
            rows.from += (int64_t)done * wh_type_bytes(p.from_type);
        } else {
            wh_panel floats = wh_panel_of(WH_F32, WH_TILE, WH_MAX_GROUP);
            kernels->pack_columns(&(wh_packing){p.from + done * p.from_stride, p.from_type,
                                                p.from_stride, width, p.width, (char *)transposed,
                                                &floats});
            rows = (wh_packing){(char *)transposed, WH_F32, sizeof *transposed, .count = p.width};
        }
        if (b->linear->plane_bytes) {
            wh_strips strips =
                wh_strips_from(wh_strips_at(b->linear, b->head, tile), index * WH_SLICE);
            kernels->quantize_strips(&strips, &rows);
        } else {
            wh_input_group group = wh_group_of(b->linear, b->head, index);
            rows.to = p.to + wh_group_offset(b->linear, index);
            kernels->quantize_weights(&group, &rows);
        }
    }
}

static void pack_tile(void *context, int64_t index, int worker) {
    const source_band *b = context;
    const wh_linear *linear = b->linear;
    int offset = (int)index * WH_TILE;
    int64_t tile = b->first_tile + (index + (b->by_output ? b->first / WH_TILE : 0)) * b->tile_step;
    wh_packing packing = {.from_type = b->part->weight.type,
                          .from_stride = b->reader ? b->used_bytes : b->line_bytes,
                          .to = wh_panel_at(linear, b->head, tile),
                          .panel = &linear->panel};
    if (b->by_output) {
        /* The lines are packed while they are still in the cache of the core that read them. */
        if (b->reader) stage_lines(context, index, worker);
        packing.from =
            b->reader ? staged_lines(b, index, worker) : b->from + offset * b->line_bytes;
        packing.count = (int)wh_min(WH_TILE, b->count - offset);
        packing.width = linear->inputs;
    } else {
        const char *lines = b->reader ? b->reader->staging.data : b->from;
        packing.from = lines + offset * wh_type_bytes(packing.from_type);
        packing.first = b->first;
        packing.count = b->count;
        packing.width = (int)wh_min(WH_TILE, b->part->outputs - offset);
    }
    if (linear->panel.integer) quantize_groups(b, tile, packing);
    else if (b->by_output) linear->kernels->pack_columns(&packing);
    else linear->kernels->pack_depths(&packing);
}

/* Reserves memory for a band's lines. A transposed one is read now: every tile needs each line. */
static wh_status stage_band(const wh_store *store, source_band *b) {
    int64_t runs = wh_ceil_div(b->count, WH_TILE);
    b->reader = store->reader;
    b->slot_per_worker = b->by_output && store->threads < runs;
    int64_t lines = b->slot_per_worker ? store->threads * WH_TILE : b->count;
    WH_TRY(wh_buffer_reserve(&store->reader->staging, lines * b->used_bytes, b->part->name));
    if (!b->by_output) wh_parallel_for(store->threads, runs, stage_lines, b);
    return WH_OK;
}

/* b gives the matrix, the part, the head and the first tile. */
static wh_status pack_weights(const wh_store *store, source_band b) {
    const wh_weight *w = &b.part->weight;
    int element = wh_type_bytes(w->type);
    b.by_output = w->input_stride == 1;
    b.line_bytes = (b.by_output ? w->output_stride : w->input_stride) * element;
    int lines = b.by_output ? b.part->outputs : b.linear->inputs;
    int width = b.by_output ? b.linear->inputs : b.part->outputs;
    b.used_bytes = (int64_t)width * element;
    int multiple = b.linear->panel.integer && !b.by_output ? b.linear->group_inputs : WH_TILE;
    int64_t most = wh_round_up(wh_ceil_div(BAND_BYTES, b.line_bytes), multiple);
    for (; b.first < lines; b.first += b.count) {
        b.count = (int)wh_min(most, lines - b.first);
        b.from = (const char *)w->data + b.first * b.line_bytes;
        if (store->reader) WH_TRY(stage_band(store, &b));
        int outputs = b.by_output ? b.count : b.part->outputs;
        wh_parallel_for(store->threads, wh_ceil_div(outputs, WH_TILE), pack_tile, &b);
        if (w->evict) w->evict(b.from, (b.count - 1) * b.line_bytes + b.used_bytes);
        if (store->packed) store->packed(store->context, (int64_t)b.count * width);
    }
    return WH_OK;
}

/* The matrices that are stacked into one. */
typedef struct stack {
    const wh_linear_part *parts;
    int count, heads, inputs;
    int64_t head_stride;
} stack;

/* A gate's tiles alternate with those that they multiply, so that one thread makes both. */
static int tile_step_of(const stack *s) {
    return s->count == 2 && s->parts[0].outputs == s->parts[1].outputs ? 2 : 1;
}

/* From a part's first tile to the next part's. */
static int tiles_to_next(const stack *s, int part) {
    return tile_step_of(s) == 2 ? 1 : (int)wh_ceil_div(s->parts[part].outputs, WH_TILE);
}

/* Of a part of a matrix of strips. */
static const wh_grouping *grouping_of(const wh_store *store, const stack *s, int part) {
    const wh_grouping *kept = wh_kept_grouping(store, &s->parts[part], s->inputs);
    return kept ? kept : &wh_int4_grouping;
}

/* Checks the parts, and fills in the sizes of a matrix. */
static wh_status measure(const wh_store *store, const stack *s, wh_linear *shape) {
    *shape = (wh_linear){.heads = s->heads, .inputs = s->inputs};
    WH_TRY(wh_get_kernels(&shape->kernels));
    WH_TRY(wh_check_range("a matrix's inputs", s->inputs, 1, WH_MAX_FEATURES));
    for (int i = 0; i < s->count; i++) {
        wh_linear_part part = s->parts[i];
        WH_TRY(wh_resolve_part(&part, s->inputs));
        shape->tile_count += (int)wh_ceil_div(part.outputs, WH_TILE);
    }
    wh_store resolved = *store;
    WH_TRY(wh_resolve_weight_type(store->type, &resolved.type));
    wh_type type = wh_kept_type(&resolved, s->parts, s->count, s->inputs);
    shape->panel = wh_panel_of(type, s->inputs, WH_TILE);
    if (!shape->panel.integer) return WH_OK;
    shape->group_inputs = type == WH_INT4 ? WH_SLICE : wh_formats[type].weight_group;
    shape->groups = (int)wh_ceil_div(s->inputs, shape->group_inputs);
    for (int i = 0; type == WH_INT4 && i < s->count; i++)
        shape->plane_bytes += s->heads * wh_ceil_div(s->parts[i].outputs, WH_TILE) *
                              wh_strip_bytes(grouping_of(store, s, i), s->inputs);
    shape->panel.bytes = shape->plane_bytes
                             ? 0
                             : wh_group_offset(shape, shape->groups - 1) +
                                   wh_group_bytes(type, (s->inputs - 1) % shape->group_inputs + 1);
    return WH_OK;
}

static void count_weights(wh_arena *arena, wh_type type, const wh_grouping *g, size_t weights) {
    arena->weight_bytes +=
        g ? (double)weights * wh_grouping_bits(g) / 8 : (double)wh_weight_bytes(type, weights);
    if (!wh_formats[type].integer) return;
    arena->quantized_weights += (double)weights;
    arena->quantized_bits += (double)weights * (g ? g->bits : wh_formats[type].bits);
}

/* Gives each tile its outputs and, if groupings[count] is not NULL, its strips. */
static void lay_out_tiles(const wh_store *store, const stack *s, wh_grouping *groupings,
                          wh_linear *linear) {
    for (int i = 0, tile = 0; i < s->count; tile += tiles_to_next(s, i++)) {
        int outputs = s->parts[i].outputs;
        wh_grouping *g = groupings ? &groupings[i] : NULL;
        if (g) *g = *grouping_of(store, s, i);
        for (int first = 0; first < outputs; first += WH_TILE)
            linear->tiles[tile + first / WH_TILE * tile_step_of(s)] =
                (wh_outputs){linear->outputs + first, (int)wh_min(WH_TILE, outputs - first), g};
        linear->outputs += outputs;
        count_weights(store->arena, linear->panel.type, g, (size_t)s->heads * outputs * s->inputs);
    }
    for (wh_outputs *t = linear->tiles + 1; groupings && t < linear->tiles + linear->tile_count;
         t++)
        t->offset = t[-1].offset + wh_strip_bytes(t[-1].grouping, s->inputs);
}

static wh_status allocate(const wh_store *store, const stack *s, wh_linear **linear) {
    wh_linear shape;
    WH_TRY(measure(store, s, &shape));
    bool biased = false, strips = shape.plane_bytes > 0;
    for (int i = 0; i < s->count; i++) biased |= s->parts[i].weight.bias != NULL;
    size_t bytes = 0;
    wh_carve(&bytes, 1, sizeof shape + shape.tile_count * sizeof(wh_outputs));
    size_t groupings = wh_carve(&bytes, strips ? s->count : 0, sizeof(wh_grouping));
    size_t stats =
        wh_carve(&bytes, strips ? 0 : (size_t)shape.heads * shape.groups, sizeof(wh_channel_stats));
    size_t bias = wh_carve(&bytes, biased ? shape.tile_count : 0, WH_TILE * sizeof(float));
    size_t weights =
        strips ? wh_carve(&bytes, WH_PLANES, shape.plane_bytes)
               : wh_carve(&bytes, (size_t)shape.heads * shape.tile_count, shape.panel.bytes);
    char *memory = wh_arena_take(store->arena, bytes, s->parts[0].name);
    if (!memory) return WH_NO_MEMORY;
    shape.stats = (wh_channel_stats *)(memory + stats);
    shape.weights = memory + weights;
    if (biased) shape.bias = (float *)(memory + bias);
    *linear = memcpy(memory, &shape, sizeof shape);
    lay_out_tiles(store, s, strips ? (wh_grouping *)(memory + groupings) : NULL, *linear);
    if (store->arena->last_matrix) store->arena->last_matrix->next = *linear;
    store->arena->last_matrix = *linear;
    return WH_OK;
}

static wh_status create(const wh_store *store, const stack *s, const wh_linear **linear) {
    wh_linear *made;
    WH_TRY(allocate(store, s, &made));
    if (made->panel.integer && !made->plane_bytes)
        WH_TRY(wh_find_channel_stats(made, store->reader, s->parts, s->count, s->head_stride));
    for (int i = 0, tile = 0, step = tile_step_of(s); i < s->count; tile += tiles_to_next(s, i++)) {
        wh_linear_part part = s->parts[i];
        wh_resolve_part(&part, s->inputs);
        bool kept = made->plane_bytes && wh_kept_grouping(store, &part, s->inputs);
        int64_t head_bytes = s->head_stride * wh_type_bytes(part.weight.type);
        for (int head = 0; head < s->heads; head++) {
            wh_linear_part own = part;
            own.weight.data = (const char *)part.weight.data + head * head_bytes;
            WH_TRY(kept ? wh_copy_quants(store, made, own, head, tile, step)
                        : pack_weights(store, (source_band){made, &own, head, tile, step}));
        }
        if (part.weight.bias)
            WH_TRY(wh_read_floats(store->reader, part.weight.bias, part.weight.bias_type,
                                  part.outputs, made->bias + made->tiles[tile].first));
    }
    *linear = made;
    return WH_OK;
}

wh_status wh_linear_create(const wh_store *store, const wh_linear_part *parts, int count,
                           int inputs, const wh_linear **linear) {
    return create(store, &(stack){parts, count, 1, inputs}, linear);
}

wh_status wh_linear_create_per_head(const wh_store *store, const wh_linear_part *part, int heads,
                                    int64_t head_stride, int inputs, const wh_linear **linear) {
    return create(store, &(stack){part, 1, heads, inputs, head_stride}, linear);
}
