/* The one micro-kernel, and the loops around it. It serves Q K^T, P V and the weight matrices. */
#include "kernels/isa/codes.h"
#include "kernels/isa/tiles.h"

/* How a panel's lanes meet A: widened to f32 a part at a time, or in a dot-product instruction.
 * That for bytes takes one side unsigned: a key's codes plus 128, a matrix's codes, which are
 * stored so, or else the softmax's weights. Without it, codes are widened to int16. */
typedef enum format {
    F32,
    F16,
    BF16_WIDENED,
    BF16_DOT,
    INT8_KEYS,
    INT4_KEYS,
    INT8_VALUES,
    INT4_VALUES,
    INT8_MATRIX
} format;

VEC_INLINE bool is_coded(format f) { return f >= INT8_KEYS; }
VEC_INLINE bool is_int4(format f) { return f == INT4_KEYS || f == INT4_VALUES; }
VEC_INLINE bool is_keys(format f) { return f == INT8_KEYS || f == INT4_KEYS; }
VEC_INLINE bool flips(format f) { return is_keys(f) && CODE_BYTES == 1; }
VEC_INLINE bool has_unsigned_b(format f) { return flips(f) || f == INT8_MATRIX; }

enum { MAX_ROWS = 6, MAX_VECTORS = 4 };

/* The most vectors whose sums, operands and one broadcast all stay in registers. */
VEC_INLINE int vectors_for(int rows) {
    return (rows + 1) * MAX_VECTORS < VEC_REGISTERS ? MAX_VECTORS : MAX_VECTORS / 2;
}

VEC_INLINE int vector_bytes(format f) { return f == F16 ? VEC_BYTES / 2 : VEC_BYTES; }

/* The multiplications that each sum takes for one step of a panel. */
VEC_INLINE int parts_of(format f) {
    if (is_coded(f)) return is_int4(f) ? 2 * CODE_BYTES : CODE_BYTES;
    return f == BF16_WIDENED ? 2 : 1;
}

VEC_INLINE vec load_part(format f, const char *b, int part) {
    if (f == F16) return vec_load_f16(b);
    vec x = vec_load(b);
    if (f == BF16_WIDENED) return (vec)(part ? (uvec)x & 0xffff0000 : (uvec)x << 16);
    if (!is_coded(f)) return x;
    uint32_t flip = flips(f) ? 0x80808080 : 0;
    x = is_int4(f) ? expand_int4(x, part / CODE_BYTES, flip) : (vec)((uvec)x ^ flip);
    if (CODE_BYTES == 1) return x;
    hvec high = (hvec)x << (part % 2 ? 0 : 8);
    return has_unsigned_b(f) ? (vec)(high >> 8) : (vec)((svec)high >> 8);
}

VEC_INLINE vec multiply_add(format f, vec sum, vec a, vec b) {
#ifdef VEC_INT8_DOT
    if (is_coded(f)) return has_unsigned_b(f) ? vec_dot_u8i8(sum, b, a) : vec_dot_u8i8(sum, a, b);
#else
    if (is_coded(f)) return vec_dot_i16(sum, a, b);
#endif
#ifdef VEC_BF16_DOT
    if (f == BF16_DOT) return vec_dot_bf16(sum, a, b);
#endif
    return vec_fma(a, b, sum);
}

/* Where a block works. It prefetches two addresses, a gap apart, for each two lines of B. */
typedef struct block {
    const char *a, *b, *prefetch;
    float *c;
    const float *addend;
    int64_t a_stride, b_stride, c_stride, addend_stride, prefetch_stride, prefetch_gap;
    int steps;
    bool accumulate;
    const wh_factors *factors;
    const char *column_scales, *row_scales;
} block;

VEC_INLINE vec load_addend(const block *k, int row, int vector) {
    return vec_load(k->addend + row * k->addend_stride + vector * VEC_LANES);
}

/* What a finished sum of codes stands for. */
VEC_INLINE vec decode(format f, const block *k, vec sum, int row, int vector, bool accumulate) {
    vec real = __builtin_convertvector((ivec)sum, vec);
    if (f == INT8_VALUES || f == INT4_VALUES)
        return vec_fma(real, vec_broadcast(k->row_scales + row * k->a_stride),
                       accumulate ? load_addend(k, row, vector) : vec_splat(0));
    vec scale = vec_splat(k->factors[row].scale), offset = vec_splat(k->factors[row].offset);
    real *= vec_load(k->column_scales + vector * VEC_BYTES);
    if (is_keys(f)) return real * scale + offset; /* the bits of an offset that is added later */
    return vec_fma(real, scale, accumulate ? load_addend(k, row, vector) + offset : offset);
}

VEC_INLINE void store_sums(format f, int rows, int vectors, block k, vec sums[][MAX_VECTORS],
                           bool accumulate) {
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        float *c = k.c + r * k.c_stride;
        if (is_coded(f))
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                sums[r][v] = decode(f, &k, sums[r][v], r, v, accumulate);
        UNROLLED_FOR (int v = 0; v < vectors; v++) vec_store(c + v * VEC_LANES, sums[r][v]);
    }
}

/* The micro-kernel: `rows` x `vectors` of C. */
VEC_INLINE void multiply_block(format f, int rows, int vectors, block *k) {
    vec sums[MAX_ROWS][MAX_VECTORS];
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            sums[r][v] = has_unsigned_b(f) ? vec_broadcast(&k->factors[r].start) : vec_splat(0);
    if (!is_coded(f) && k->accumulate)
        UNROLLED_FOR (int r = 0; r < rows; r++)
            UNROLLED_FOR (int v = 0; v < vectors; v++) sums[r][v] = load_addend(k, r, v);

    const char *a = k->a, *b = k->b, *prefetch = k->prefetch;
    int steps = k->steps;
    do {
        UNROLLED_FOR (int byte = 0; byte < vectors * vector_bytes(f); byte += 2 * WH_LINE) {
            __builtin_prefetch(prefetch);
            __builtin_prefetch(prefetch + k->prefetch_gap);
            prefetch += k->prefetch_stride;
        }
        UNROLLED_FOR (int part = 0; part < parts_of(f); part++, a += 4) {
            vec columns[MAX_VECTORS];

            UNROLLED_FOR (int v = 0; v < vectors; v++)
                columns[v] = load_part(f, b + v * vector_bytes(f), part);
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                vec element = vec_broadcast(a + r * k->a_stride);
                UNROLLED_FOR (int v = 0; v < vectors; v++)
                    sums[r][v] = multiply_add(f, sums[r][v], element, columns[v]);
            }
        }
        b += k->b_stride;
    } while (--steps);
    k->prefetch = prefetch;
    UNROLLED_FOR (int r = 0; r < rows; r++)
        UNROLLED_FOR (int v = 0; v < vectors; v++) sums[r][v] = vec_settle(sums[r][v]);

    if (is_coded(f) && !is_keys(f) && k->accumulate) store_sums(f, rows, vectors, *k, sums, true);
    else store_sums(f, rows, vectors, *k, sums, false);
}

/* Each size is a function of its own, so that its loop has all the registers to itself. */
#define EACH_ROWS(X, f, v) X(f, 1, v) X(f, 2, v) X(f, 3, v) X(f, 4, v) X(f, 5, v) X(f, 6, v)
#define EACH_SIZE(X, f) EACH_ROWS(X, f, 1) EACH_ROWS(X, f, 2) EACH_ROWS(X, f, 3) EACH_ROWS(X, f, 4)
#ifdef VEC_BF16_DOT
#define EACH_BF16(X) EACH_SIZE(X, BF16_WIDENED) EACH_SIZE(X, BF16_DOT)
#else
#define EACH_BF16(X) EACH_SIZE(X, BF16_WIDENED)
#endif
#define EACH_CODED(X, type) EACH_SIZE(X, type##_KEYS) EACH_SIZE(X, type##_VALUES)
#define EACH_BLOCK(X)                                                                              \
    EACH_SIZE(X, F32)                                                                              \
    EACH_SIZE(X, F16) EACH_BF16(X) EACH_CODED(X, INT8) EACH_CODED(X, INT4) EACH_SIZE(X, INT8_MATRIX)
#define DEFINE(f, rows, vectors)                                                                   \
    static void f##_##rows##x##vectors(block *k) {                                                 \
        if ((vectors) <= vectors_for(rows)) multiply_block(f, rows, vectors, k);                   \
    }
#define ENTRY(f, rows, vectors) [f][(rows)-1][(vectors)-1] = f##_##rows##x##vectors,
EACH_BLOCK(DEFINE)
static void (*const blocks[][MAX_ROWS][MAX_VECTORS])(block *) = {EACH_BLOCK(ENTRY)};

static format format_of(const wh_product *p) {
    if (p->grouped) return INT8_MATRIX;
    if (p->panel->type == WH_BF16) return p->a_type == WH_BF16 ? BF16_DOT : BF16_WIDENED;
    if (!wh_is_coded(p->panel->type)) return p->panel->type == WH_F16 ? F16 : F32;
    return (p->row_scales ? INT8_VALUES : INT8_KEYS) + (p->panel->type == WH_INT4);
}

/* Spreads the prefetches evenly over the product. The CPU drops those that it has no room for, so
 * where there are nearly enough of them each line is asked for twice, a system page apart. */
VEC_INLINE void pace_prefetch(const wh_product *p, format f, unsigned steps, int vectors,
                              block *k) {
    enum { RETRY_GAP = 4096 };
    unsigned per_pair = wh_min(vectors_for(p->rows), 2 * WH_LINE / vector_bytes(f));
    unsigned pairs = (vectors + per_pair - 1) / per_pair * steps;
    unsigned stride = ((unsigned)p->prefetch.bytes + pairs - 1) / pairs;
    bool twice = stride <= WH_LINE + WH_LINE / 4;
    k->prefetch = p->prefetch.start;
    k->prefetch_stride = wh_min(stride, twice ? WH_LINE : 2 * WH_LINE);
    k->prefetch_gap = !twice ? WH_LINE : p->prefetch.continues ? RETRY_GAP : 0;
    /* A short product cannot cover it all, as when a tile has scales after its codes. The rest
     * comes first, since the CPU's own prefetcher is misled by any other order. */
    for (int64_t at = k->prefetch_stride * pairs; at < p->prefetch.bytes; at += WH_LINE) {
        __builtin_prefetch(k->prefetch);
        k->prefetch += WH_LINE;
    }
}

void KERNEL(multiply)(const wh_product *p) {
    format f = format_of(p);
    unsigned runs = (p->rows + MAX_ROWS - 1U) / MAX_ROWS;
    int vectors = (p->columns + VEC_LANES - 1) / VEC_LANES;
    block k = {.a = p->a,
               .prefetch = p->b,
               .a_stride = p->a_stride,
               .b_stride = p->panel->step_bytes,
               .c_stride = p->c_stride,
               .addend_stride = p->addend ? p->addend_stride : p->c_stride,
               .steps = (p->depth + p->panel->pack - 1) >> __builtin_ctz(p->panel->pack),
               .accumulate = p->accumulate,
               .factors = p->factors,
               .row_scales = p->row_scales};
    if (p->prefetch.bytes) pace_prefetch(p, f, runs * k.steps, vectors, &k);
    /* Even runs: 7 rows as 4 + 3 keep the multipliers busier than 6 + 1. */
    for (unsigned run = 0, row = 0; run < runs; run++) {
        int rows = p->rows / runs + (run < p->rows % runs);
        unsigned count = p->scattered.count;
        if (count)
            prefetch_rows(&p->scattered, count * (run - (run > 0)) / runs,
                          count * (run + 1) / runs);
        for (int v = 0, width = vectors_for(rows); v < vectors; v += width) {
            /* The last two are even too. */
            if (vectors - v < 2 * width)
                width = vectors - v > width ? (vectors - v + 1) / 2 : vectors - v;
            k.b = p->b + v * vector_bytes(f);
            k.c = p->c + row * p->c_stride + v * VEC_LANES;
            k.addend = p->addend ? p->addend + row * p->addend_stride + v * VEC_LANES : k.c;
            if (p->column_scales) k.column_scales = p->column_scales + v * VEC_BYTES;
            blocks[f][rows - 1][width - 1](&k);
        }
        row += rows;
        if (k.factors) k.factors += rows;
        if (k.row_scales) k.row_scales += rows * p->a_stride;
        k.a += rows * p->a_stride;
    }
}

void KERNEL(claim)(float *c, int64_t stride, int rows, int columns) {
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < columns; i += WH_LINE / sizeof *c)
            __builtin_prefetch(c + row * stride + i, 1);
}

VEC_INLINE double only_multiply(format f, int64_t rounds, float *sink) {
    enum { SUMS = VEC_REGISTERS * 3 / 4 };
    vec sums[SUMS], a = vec_splat(*sink), total = vec_splat(0);
    UNROLLED_FOR (int i = 0; i < SUMS; i++) sums[i] = vec_splat((float)i);
    for (int64_t round = 0; round < rounds; round++) {
        UNROLLED_FOR (int i = 0; i < SUMS; i++) sums[i] = multiply_add(f, sums[i], a, a);
    }
    UNROLLED_FOR (int i = 0; i < SUMS; i++) total += sums[i];
    *sink = vec_sum_of(total);
    return (double)rounds * SUMS * VEC_LANES *
           (f == INT8_VALUES ? 8 / CODE_BYTES
            : f == BF16_DOT  ? 4
                             : 2);
}

double KERNEL(only_multiply)(wh_type a_type, int64_t rounds, float *sink) {
    if (a_type == WH_INT8) return only_multiply(INT8_VALUES, rounds, sink);
    return a_type == WH_BF16 ? only_multiply(BF16_DOT, rounds, sink)
                             : only_multiply(F32, rounds, sink);
}

void KERNEL(only_read)(wh_stretch stretch, float *sink) {
    enum { AHEAD = 16384 };
    uvec total = {0};
    for (int64_t at = 0; at + WH_LINE <= stretch.bytes; at += WH_LINE) {
        __builtin_prefetch(stretch.start + at + AHEAD);
        UNROLLED_FOR (int byte = 0; byte < WH_LINE; byte += VEC_BYTES)
            total |= (uvec)vec_load(stretch.start + at + byte);
    }
    *sink = vec_max_of((vec)total);
}
