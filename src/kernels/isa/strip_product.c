/* The product of some rows with a tile of group-quantised weights. Each run of 32 inputs is summed
 * in integers, and then scaled and added in f32. A few rows unpack the quants as they multiply
 * them, and more first unpack a slice to bytes. The sums are the same either way. */
#include <stdatomic.h>

#include "kernels/isa/micro_kernel.h"
#include "kernels/isa/strip_codec.h"

enum {
    MOST_ROWS = 4,          /* of one pass over a slice */
    FEW_ROWS = 12,          /* so few that each pass unpacks for itself */
    AHEAD = 32 * VEC_BYTES, /* the bytes of each plane that a single pass prefetches */
};

/* What a kernel is compiled for. */
typedef struct variant {
    int bits;
    bool has_levels;
    int level_bits;
    bool unpacked; /* its quants are a panel of bytes, and not strips */
} variant;

typedef struct slice_args {
    vec levels;
    const char *quants;
    int64_t plane_bytes;
    int runs;
    int prefetch_lines;                  /* of each plane, for each run; 0 in a single pass */
    const char *prefetch, *prefetch_end; /* in the first plane */
    const input_slice *x;                /* [rows] */
    const strip_scales *scales;
    float *sums; /* [rows][WH_TILE] */
} slice_args;

/* One run, from some output on. */
typedef struct run_args {
    vec levels, shift;
    const char *quants;
    int64_t plane_bytes;
    const input_run *x;
    const float *scales, *offsets;
    float *sums;
} run_args;

VEC_INLINE mode mode_for(variant t) {
    return !HAS_PAIR_DOT ? WEIGHTS : t.level_bits == 8 ? SIGNED : SMALL;
}

VEC_INLINE vec load_column(variant t, const run_args *k, int v, int step) {
    if (t.unpacked) return vec_load(k->quants + step * 4 * WH_TILE + v * VEC_BYTES);
    vec quants = (vec)load_step(t.bits, k->quants + vector_offset(k->plane_bytes, v, 4), step);
    return t.has_levels ? vec_shuffle_bytes(k->levels, quants) : quants;
}

/* Sums `steps` steps from `first` on, as int32. */
VEC_INLINE void sum_steps(variant t, int rows, int vectors, const run_args *k, int first, int steps,
                          vec sums[][MAX_VECTORS]) {
    mode m = mode_for(t);
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) sums[r][v] = vec_splat(0);
    UNROLLED_FOR (int i = first; i < first + steps; i++) {
        int step = steps < STEPS ? i : i / 2 + i % 2 * 4; /* two that share a line come together */
        vec bytes[MAX_VECTORS], columns[MAX_VECTORS];
        UNROLLED_FOR (int v = 0; v < vectors; v++) bytes[v] = load_column(t, k, v, step);
        UNROLLED_FOR (int part = 0; part < INPUT_BYTES; part++) {
            UNROLLED_FOR (int v = 0; v < vectors; v++) columns[v] = widen_quants(m, bytes[v], part);
            multiply_step(m, rows, vectors, k->x->quants + 4 * (step * INPUT_BYTES + part),
                          sizeof(input_slice), columns, sums);
        }
    }
#ifdef VEC_PAIR_DOT
    if (m != SMALL) return;
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) sums[r][v] = vec_widen_pairs(sums[r][v]);
#endif
}

/* Adds what the integer sums of the run, or of a half of it, stand for to the rows' results. */
VEC_INLINE void add_span(variant t, bool has_offsets, int rows, int vectors, const run_args *k,
                         int half, vec sums[][MAX_VECTORS]) {
    /* Or gcc makes the loads that both kinds share before it branches, and spills the sums. */
    if (has_offsets) atomic_signal_fence(memory_order_seq_cst);
    vec scales[MAX_VECTORS], offsets[MAX_VECTORS];
    UNROLLED_FOR (int v = 0; v < vectors; v++) {
        scales[v] = vec_load(k->scales + half * WH_TILE + v * VEC_LANES);
        if (has_offsets) offsets[v] = vec_load(k->offsets + half * WH_TILE + v * VEC_LANES);
    }
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        const input_run *x = (const input_run *)((const char *)k->x + r * sizeof(input_slice));
        vec x_scale = vec_broadcast(&x->scale);
        vec x_sum =
            vec_broadcast(span_for(t.level_bits) < WH_LEAST_GROUP ? &x->half_sums[half] : &x->sum);
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            float *to = k->sums + r * WH_TILE + v * VEC_LANES;
            vec real = __builtin_convertvector((ivec)sums[r][v], vec), total = vec_load(to);
            if (has_offsets) total = vec_fma(x_sum, offsets[v], total);
            real = has_offsets ? real * x_scale : vec_fma(real, x_scale, x_sum * k->shift);
            vec_store(to, vec_fma(real, scales[v], total));
        }
    }
}

VEC_INLINE void multiply_run(variant t, bool has_offsets, int rows, int vectors,
                             const run_args *k) {
    int steps = span_for(t.level_bits) / 4;
    /* 16 products of 4 bits with 8 fit in an int16, and so do 8 of 5 bits and 4 of 6. */
    int together = mode_for(t) == SMALL ? STEPS >> (t.level_bits - 4) : steps;
    UNROLLED_FOR (int step = 0; step < STEPS; step += steps) {
        /* Or gcc keeps what the first half stored for the second, and spills the sums. */
        if (step && VEC_LANES == 16) atomic_signal_fence(memory_order_seq_cst);
        vec sums[MOST_ROWS][MAX_VECTORS], more[MOST_ROWS][MAX_VECTORS];
        sum_steps(t, rows, vectors, k, step, together, sums);
        if (together < steps) {
            sum_steps(t, rows, vectors, k, step + together, together, more);
            UNROLLED_FOR (int r = 0; r < rows; r++)
                UNROLLED_FOR (int v = 0; v < vectors; v++)
                    sums[r][v] = (vec)((ivec)sums[r][v] + (ivec)more[r][v]);
        }
        if (has_offsets) add_span(t, true, rows, vectors, k, step / steps, sums);
        else add_span(t, false, rows, vectors, k, step / steps, sums);
    }
}

/* Several passes fetch the next slice, a few lines at a time. */
VEC_INLINE void prefetch_lines(slice_args *k) {
    for (int n = k->prefetch_lines; n && k->prefetch < k->prefetch_end; n--, k->prefetch += WH_LINE)
        UNROLLED_FOR (int plane = 0; plane < WH_PLANES; plane++)
            __builtin_prefetch(k->prefetch + plane * k->plane_bytes);
}

/* Many rows' inputs do not stay in the second-level cache, so each run fetches a share of those for
 * the pass after the next. With narrower vectors the arithmetic hides the misses. */
VEC_INLINE void prefetch_inputs(const slice_args *k, int run) {
    enum { SHARE = MOST_ROWS * sizeof(input_slice) / RUNS };
    UNROLLED_FOR (int at = 0; at < SHARE; at += WH_LINE)
        __builtin_prefetch((const char *)(k->x + 2 * MOST_ROWS) + run * SHARE + at);
}

VEC_INLINE run_args run_at(variant t, const slice_args *k, int run) {
    int span = run * WH_LEAST_GROUP / span_for(t.level_bits);
    return (run_args){k->levels,
                      vec_splat(k->scales->shift),
                      k->quants + run * (t.unpacked ? WH_LEAST_GROUP * WH_TILE : t.bits * WH_LINE),
                      k->plane_bytes,
                      k->x->runs + run,
                      k->scales->scales[span],
                      k->scales->offsets[span],
                      k->sums};
}

VEC_INLINE void multiply_slice(variant t, int rows, slice_args *k) {
    int vectors = VEC_LANES == 8 ? 2 : VEC_REGISTERS > 16 || rows < 3 ? 4 : 2;
    int outputs = vectors * VEC_LANES;
    int planes_ahead = t.unpacked ? 0 : (outputs + WH_STRIP - 1) / WH_STRIP;
    bool has_offsets = k->scales->has_offsets;
    for (int run = 0, runs = k->runs; run < runs; run++) {
        if (rows > 1) prefetch_lines(k);
        if (t.unpacked && VEC_LANES == 16) prefetch_inputs(k, run);
        run_args at = run_at(t, k, run);
        _Pragma("GCC unroll 1") for (int first = outputs; first <= WH_TILE; first += outputs) {
            UNROLLED_FOR (int line = 0; line < t.bits; line++)
                UNROLLED_FOR (int plane = 0; plane < planes_ahead; plane++)
                    __builtin_prefetch(at.quants + plane * at.plane_bytes + line * WH_LINE + AHEAD);
            multiply_run(t, has_offsets, rows, vectors, &at);
            if (t.unpacked || first % WH_STRIP) at.quants += outputs * 4;
            else
                at.quants +=
                    planes_ahead * at.plane_bytes - (planes_ahead * WH_STRIP - outputs) * 4;
            at.scales += outputs, at.offsets += outputs, at.sums += outputs;
        }
    }
}

/* A slice's levels, as a panel of bytes. */
typedef struct unpacked {
    _Alignas(WH_LINE) char steps[RUNS * STEPS][WH_TILE][4];
} unpacked;

VEC_INLINE void unpack_slice(variant t, const slice_args *k, unpacked *to) {
    for (int run = 0, runs = k->runs; run < runs; run++) {
        const run_args at = {k->levels, .quants = k->quants + run * t.bits * WH_LINE,
                             k->plane_bytes};
        for (int v = 0; v < TILE_VECTORS; v++) {
            vec steps[STEPS];
            UNROLLED_FOR (int step = 0; step < STEPS; step++)
                steps[step] = load_column(t, &at, v, step);
            UNROLLED_FOR (int step = 0; step < STEPS; step++)
                vec_store(to->steps[run * STEPS + step][v * VEC_LANES], steps[step]);
        }
    }
}

/* Each kernel is a function of its own, so that its loop has all the registers to itself. */
// clang-format off
#ifdef VEC_PAIR_DOT
#define EACH_PACKING(X) X(4, 0, 4) X(4, 1, 5) X(4, 1, 8) X(5, 0, 5) X(6, 0, 6) X(8, 0, 8)
#define EACH_LEVEL_BITS(X) X(4) X(5) X(6) X(8)
#else
#define EACH_PACKING(X) X(4, 0, 8) X(4, 1, 8) X(5, 0, 8) X(6, 0, 6) X(8, 0, 8)
#define EACH_LEVEL_BITS(X) X(6) X(8)
#endif
#define DEFINE(name, rows, ...) \
    static void name##_##rows(slice_args *k) { multiply_slice((variant){__VA_ARGS__}, rows, k); }
#define DEFINE_PACKED(b, l, n) \
    DEFINE(packed_##b##l##n, 1, b, l, n) DEFINE(packed_##b##l##n, 2, b, l, n) \
    DEFINE(packed_##b##l##n, 3, b, l, n) DEFINE(packed_##b##l##n, 4, b, l, n) \
    static void unpack_##b##l##n(const slice_args *k, unpacked *to) { \
        unpack_slice((variant){b, l, n}, k, to); \
    }
#define DEFINE_UNPACKED(n) DEFINE(bytes_##n, 3, 8, 0, n, true) DEFINE(bytes_##n, 4, 8, 0, n, true)
#define ENTRY(b, l, n) \
    {{b, l, n}, unpack_##b##l##n, {NULL, packed_##b##l##n##_1, packed_##b##l##n##_2, \
     packed_##b##l##n##_3, packed_##b##l##n##_4}, {[3] = bytes_##n##_3, bytes_##n##_4}},
// clang-format on
EACH_PACKING(DEFINE_PACKED)
EACH_LEVEL_BITS(DEFINE_UNPACKED)

typedef void (*passes_by_rows[MOST_ROWS + 1])(slice_args *);
static const struct packing {
    variant is;
    void (*unpack)(const slice_args *, unpacked *);
    passes_by_rows packed, of_bytes;
} packings[] = {EACH_PACKING(ENTRY)};

static const struct packing *packing_of(const wh_grouping *g) {
    const struct packing *p = packings;
    int bits = level_bits(g);
    while (p->is.bits != g->bits || p->is.has_levels != g->has_levels || p->is.level_bits != bits)
        p++;
    return p;
}

/* The levels of the step that holds an input, for all the outputs. */
VEC_INLINE void load_whole_step(variant t, const slice_args *k, unsigned input, uvec *levels) {
    if (t.unpacked) {
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            levels[v] = (uvec)vec_load(k->quants + input / 4 * 4 * WH_TILE + v * VEC_BYTES);
        return;
    }
    const char *lines = k->quants + input / WH_LEAST_GROUP * t.bits * WH_LINE;
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++) levels[v] = (uvec){0};
    for (int line = 0; line < t.bits; line++, lines += WH_LINE) {
        wh_bit_field f = field_in_line(t.bits, (int)(input / 4 % STEPS), line);
        if (!f.mask) continue;
        UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
            levels[v] |=
                (uvec)vec_load(lines + vector_offset(k->plane_bytes, v, 4)) >> f.shift & f.mask;
    }
    if (!t.has_levels) return;
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++)
        levels[v] = (uvec)vec_shuffle_bytes(k->levels, (vec)levels[v]);
}

/* sums[WH_TILE] += x times the weights of one input. */
VEC_INLINE void add_outlier(variant t, const slice_args *k, unsigned input, vec x,
                            float *restrict sums) {
    uvec levels[TILE_VECTORS];
    load_whole_step(t, k, input, levels);
    const strip_scales *s = k->scales;
    int span = (int)input >> __builtin_ctz(span_for(t.level_bits)), bias = level_bias(t.level_bits);
    const float *scales = s->scales[span], *offsets = s->offsets[span];
    float shift = (s->has_offsets ? 0 : s->shift) - (float)bias;
    UNROLLED_FOR (int v = 0; v < TILE_VECTORS; v++) {
        ivec level = (ivec)(levels[v] >> input % 4 * 8 & 0xff) ^ bias;
        vec weight =
            (__builtin_convertvector(level, vec) + shift) * vec_load(scales + v * VEC_LANES);
        if (s->has_offsets) weight += vec_load(offsets + v * VEC_LANES);
        vec_store(sums + v * VEC_LANES, vec_fma(weight, x, vec_load(sums + v * VEC_LANES)));
    }
}

/* Multiplies k's first rows, and moves it on to the next. */
static void make_pass(const struct packing *p, bool is_unpacked, int rows, slice_args *k) {
    (is_unpacked ? p->of_bytes : p->packed)[rows](k);
    variant t = p->is;
    t.unpacked = is_unpacked;
    for (; rows; rows--, k->x++, k->sums += WH_TILE)
        for (int i = 0; i < k->x->outliers; i++)
            add_outlier(t, k, k->x->places[i], vec_splat(k->x->values[i]), k->sums);
}

static void multiply_in_passes(const struct packing *p, int rows, int slice_bytes, slice_args *k,
                               unpacked *bytes) {
    if (rows > FEW_ROWS) {
        p->unpack(k, bytes);
        k->quants = bytes->steps[0][0];
    }
    int passes = (rows + MOST_ROWS - 1) / MOST_ROWS, least = rows / passes, longer = rows % passes;
    k->prefetch_lines = (int)wh_ceil_div(slice_bytes, passes * k->runs * WH_LINE);
    k->prefetch_end = k->prefetch + slice_bytes;
    for (int pass = 0; pass < passes; pass++)
        make_pass(p, rows > FEW_ROWS, least + (pass < longer), k);
}

void KERNEL(multiply_strips)(const wh_strips *tile, const char *x, int64_t slice_stride, int rows,
                             float (*sums)[WH_TILE]) {
    const struct packing *p = packing_of(tile->grouping);
    int whole_bytes = wh_slice_layout_of(tile->grouping, tile->inputs).bytes;
    strip_scales scales;
    unpacked bytes;
    slice_args k;
    k.levels = load_levels(tile->grouping, level_bias(p->is.level_bits));
    k.scales = &scales, k.plane_bytes = tile->plane_bytes, k.prefetch_lines = 0;
    memset(sums, 0, rows * sizeof *sums);
    for (wh_strips w = *tile; w.inputs > 0; w.inputs -= WH_SLICE, x += slice_stride) {
        wh_slice_layout layout = wh_slice_layout_of(w.grouping, w.inputs);
        for (int at = AHEAD; rows <= MOST_ROWS && at < AHEAD + layout.quants; at += WH_LINE)
            UNROLLED_FOR (int plane = 0; plane < WH_PLANES; plane++)
                __builtin_prefetch(w.data + plane * w.plane_bytes + at);
        KERNEL(decode_scales)(&w, p->is.level_bits, &scales);
        k.quants = w.data + layout.quants;
        k.runs = (int)wh_ceil_div(wh_min(w.inputs, WH_SLICE), WH_LEAST_GROUP);
        k.x = (const input_slice *)x, k.sums = sums[0];
        k.prefetch = w.data += layout.bytes;
        if (rows <= MOST_ROWS) make_pass(p, false, rows, &k);
        else multiply_in_passes(p, rows, whole_bytes, &k, &bytes);
    }
}

void KERNEL(read_strips)(const wh_strips *tile, int output, float *weights) {
    const struct packing *p = packing_of(tile->grouping);
    int bias = level_bias(p->is.level_bits), width = (int)wh_min(tile->inputs, WH_SLICE);
    strip_scales s;
    slice_args k = {.levels = load_levels(tile->grouping, bias),
                    .quants = tile->data + wh_slice_layout_of(tile->grouping, width).quants,
                    .plane_bytes = tile->plane_bytes,
                    .runs = (int)wh_ceil_div(width, WH_LEAST_GROUP)};
    KERNEL(decode_scales)(tile, p->is.level_bits, &s);
    unpacked bytes;
    p->unpack(&k, &bytes);
    for (int i = 0, shift = __builtin_ctz(span_for(p->is.level_bits)); i < width; i++) {
        float level = (float)(((uint8_t)bytes.steps[i / 4][output][i % 4] ^ bias) - bias);
        float scale = s.scales[i >> shift][output];
        weights[i] = s.has_offsets ? scale * level + s.offsets[i >> shift][output]
                                   : scale * (level + s.shift);
    }
}
