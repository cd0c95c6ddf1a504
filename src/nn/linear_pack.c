/* Copies a weight matrix into tiles, a band of its source at a time. */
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
static void quantize_groups(const source_band *b, wh_packing p) {
    const wh_kernels *kernels = b->linear->kernels;
    int inputs = b->by_output ? p.width : p.count, index = p.first / b->linear->group_inputs;
    for (int done = 0; done < inputs; done += b->linear->group_inputs, index++) {
        wh_input_group group = wh_group_of(b->linear, b->head, index);
        wh_packing rows = p;
        _Alignas(WH_LINE) float transposed[WH_TILE][WH_MAX_GROUP];
        if (b->by_output) {
            rows.from += (int64_t)done * wh_type_bytes(p.from_type);
        } else {
            wh_panel floats = wh_panel_of(WH_F32, WH_TILE, WH_MAX_GROUP);
            kernels->pack_columns(&(wh_packing){p.from + done * p.from_stride, p.from_type,
                                                p.from_stride, group.width, p.width,
                                                (char *)transposed, &floats});
            rows = (wh_packing){(char *)transposed, WH_F32, sizeof *transposed, .count = p.width};
        }
        rows.to = p.to + wh_group_offset(b->linear, index);
        kernels->quantize_weights(&group, &rows);
    }
}

static void pack_tile(void *context, int64_t index, int worker) {
    const source_band *b = context;
    const wh_linear *linear = b->linear;
    int offset = (int)index * WH_TILE;
    int64_t tile = index + (b->by_output ? b->first / WH_TILE : 0); /* among the part's */
    wh_packing packing = {.from_type = b->part->weight.type,
                          .from_stride = b->reader ? b->used_bytes : b->line_bytes,
                          .to = wh_panel_at(linear, b->head, b->first_tile + tile * b->tile_step),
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
    if (linear->panel.integer) quantize_groups(b, packing);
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
static wh_status pack_weights(const wh_store *store, source_band b, int64_t head_stride) {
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
        b.from = (const char *)w->data + b.head * head_stride * element + b.first * b.line_bytes;
        if (store->reader) WH_TRY(stage_band(store, &b));
        int outputs = b.by_output ? b.count : b.part->outputs;
        wh_parallel_for(store->threads, wh_ceil_div(outputs, WH_TILE), pack_tile, &b);
        if (w->evict) w->evict(b.from, (b.count - 1) * b.line_bytes + b.used_bytes);
        if (store->packed) store->packed(store->context, (int64_t)b.count * width);
    }
    return WH_OK;
}

/* Gives the part the matrix's next outputs, and every tile_step-th tile from `t` on. */
static void add_outputs(wh_linear *linear, const wh_linear_part *part, wh_outputs *t,
                        int tile_step) {
    for (int first = 0; first < part->outputs; first += WH_TILE)
        t[first / WH_TILE * tile_step] =
            (wh_outputs){linear->outputs + first, (int)wh_min(WH_TILE, part->outputs - first)};
    linear->outputs += part->outputs;
}

static wh_status allocate(const wh_store *store, const wh_linear_part *parts, int count,
                          wh_linear shape, wh_linear **linear) {
    WH_TRY(wh_get_kernels(&shape.kernels));
    WH_TRY(wh_check_range("a matrix's inputs", shape.inputs, 1, WH_MAX_FEATURES));
    bool biased = false;
    for (int i = 0; i < count; i++) {
        wh_linear_part part = parts[i];
        biased |= part.weight.bias != NULL;
        WH_TRY(wh_resolve_part(&part, shape.inputs));
        shape.tile_count += (int)wh_ceil_div(part.outputs, WH_TILE);
    }
    wh_type type;
    WH_TRY(wh_resolve_weight_type(store->type, &type));
    shape.panel = wh_panel_of(type, shape.inputs, WH_TILE);
    if (shape.panel.integer) {
        shape.group_inputs = wh_formats[type].weight_group;
        shape.groups = (int)wh_ceil_div(shape.inputs, shape.group_inputs);
        shape.panel.bytes = wh_group_offset(&shape, shape.groups - 1) +
                            wh_group_bytes(type, (shape.inputs - 1) % shape.group_inputs + 1);
    }
    size_t bytes = 0;
    wh_carve(&bytes, 1, sizeof shape + shape.tile_count * sizeof(wh_outputs));
    size_t stats = wh_carve(&bytes, (size_t)shape.heads * shape.groups, sizeof(wh_channel_stats));
    size_t bias = wh_carve(&bytes, biased ? shape.tile_count : 0, WH_TILE * sizeof(float));
    size_t weights = wh_carve(&bytes, (size_t)shape.heads * shape.tile_count, shape.panel.bytes);
    *linear = wh_arena_take(store->arena, bytes, parts[0].name);
    if (!*linear) return WH_NO_MEMORY;
    shape.stats = (wh_channel_stats *)((char *)*linear + stats);
    shape.weights = (char *)*linear + weights;
    if (biased) shape.bias = (float *)((char *)*linear + bias);
    **linear = shape;
    if (store->arena->last_matrix) store->arena->last_matrix->next = *linear;
    store->arena->last_matrix = *linear;
    return WH_OK;
}

static wh_status create(const wh_store *store, const wh_linear_part *parts, int count, int heads,
                        int64_t head_stride, int inputs, const wh_linear **linear) {
    wh_linear *made;
    WH_TRY(allocate(store, parts, count, (wh_linear){.heads = heads, .inputs = inputs}, &made));
    if (made->panel.integer)
        WH_TRY(wh_find_channel_stats(made, store->reader, parts, count, head_stride));
    /* A gate's tiles alternate with those that they multiply, so that one thread makes both. */
    int step = count == 2 && parts[0].outputs == parts[1].outputs ? 2 : 1;
    for (int i = 0, tile = 0; i < count; i++) {
        wh_linear_part part = parts[i];
        wh_resolve_part(&part, inputs);
        for (int head = 0; head < heads; head++)
            WH_TRY(pack_weights(store, (source_band){made, &part, head, tile, step}, head_stride));
        if (part.weight.bias)
            WH_TRY(wh_read_floats(store->reader, part.weight.bias, part.weight.bias_type,
                                  part.outputs, made->bias + made->outputs));
        add_outputs(made, &part, made->tiles + tile, step);
        tile += step == 2 ? 1 : (int)wh_ceil_div(part.outputs, WH_TILE);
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
