/* The one micro-kernel, and the loops around it. It serves Q K^T, P V and the weight matrices. */
#include "kernels/isa/isa.h"

/* How a panel's lanes meet A. */
typedef enum format { F32, F16, BF16_WIDENED, BF16_DOT } format;

enum { MAX_ROWS = 6, MAX_VECTORS = 4 };

/* The most vectors whose sums, operands and one broadcast all stay in registers. */
VEC_INLINE int vectors_for(int rows) {
    return (rows + 1) * MAX_VECTORS < VEC_REGISTERS ? MAX_VECTORS : MAX_VECTORS / 2;
}

VEC_INLINE int vector_bytes(format f) { return f == F16 ? VEC_BYTES / 2 : VEC_BYTES; }

/* A step of a panel is one multiplication a sum, or two where a lane is widened in halves. */
VEC_INLINE int parts_of(format f) { return f == BF16_WIDENED ? 2 : 1; }

VEC_INLINE vec load_part(format f, const char *b, int part) {
    if (f == F16) return vec_load_f16(b);
    if (f != BF16_WIDENED) return vec_load(b);
    uvec pair = (uvec)vec_load(b);
    return (vec)(part ? pair & 0xffff0000 : pair << 16);
}

VEC_INLINE vec multiply_add(format f, vec sum, vec a, vec b) {
#ifdef VEC_BF16_DOT
    if (f == BF16_DOT) return vec_dot_bf16(sum, a, b);
#endif
    (void)f;
    return vec_fma(a, b, sum);
}

/* The prefetch cursor moves by `stride` bytes for each line of B that a block reads. */
typedef struct cursor {
    const char *at;
    int64_t stride;
} cursor;

/* `rows` x `vectors` of C, from (row, column) on. */
VEC_INLINE void multiply_block(format f, int rows, int vectors, const wh_product *p, int steps,
                               int row, int column, cursor *prefetch) {
    const char *a = p->a + row * p->a_stride, *b = p->b + column / VEC_LANES * vector_bytes(f);
    float *c = p->c + row * p->c_stride + column;
    int64_t a_stride = p->a_stride, b_stride = p->panel->step_bytes, c_stride = p->c_stride;
    cursor next = *prefetch;

    vec sums[MAX_ROWS][MAX_VECTORS];
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        UNROLLED_FOR (int v = 0; v < vectors; v++) sums[r][v] = vec_splat(0);
    }
    if (p->accumulate) {
        UNROLLED_FOR (int r = 0; r < rows; r++) {
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                sums[r][v] = vec_load(c + r * c_stride + v * VEC_LANES);
        }
    }
    do {
        UNROLLED_FOR (int byte = 0; byte < vectors * vector_bytes(f); byte += WH_LINE) {
            __builtin_prefetch(next.at, 0, 2);
            next.at += next.stride;
        }
        UNROLLED_FOR (int part = 0; part < parts_of(f); part++, a += 4) {
            vec columns[MAX_VECTORS];
            UNROLLED_FOR (int v = 0; v < vectors; v++)
                columns[v] = load_part(f, b + v * vector_bytes(f), part);
            UNROLLED_FOR (int r = 0; r < rows; r++) {
                vec element = vec_broadcast(a + r * a_stride);
                UNROLLED_FOR (int v = 0; v < vectors; v++)
                    sums[r][v] = multiply_add(f, sums[r][v], element, columns[v]);
            }
        }
        b += b_stride;
    } while (--steps);
    UNROLLED_FOR (int r = 0; r < rows; r++) {
        UNROLLED_FOR (int v = 0; v < vectors; v++)
            vec_store(c + r * c_stride + v * VEC_LANES, sums[r][v]);
    }
    *prefetch = next;
}

VEC_INLINE void multiply_rows(format f, int rows, const wh_product *p, int steps, int row,
                              cursor *prefetch) {
    int column = 0;
    UNROLLED_FOR (int halvings = 0; halvings < 3; halvings++) {
        int vectors = vectors_for(rows) >> halvings;
        for (; vectors && column + (vectors - 1) * VEC_LANES < p->columns;
             column += vectors * VEC_LANES)
            multiply_block(f, rows, vectors, p, steps, row, column, prefetch);
    }
}

VEC_INLINE void multiply(format f, const wh_product *p) {
    int steps = f == F32 || f == F16 ? p->depth : (p->depth + 1) / 2;
    int blocks = (p->rows + MAX_ROWS - 1) / MAX_ROWS;
    int vectors = (p->columns + VEC_LANES - 1) / VEC_LANES;
    int block_bytes = (int)wh_min(vectors_for(p->rows) * vector_bytes(f), WH_LINE);
    int64_t lines = wh_ceil_div(vectors * vector_bytes(f), block_bytes) * steps * blocks;
    cursor prefetch = {p->b, 0};
    if (p->prefetch.bytes)
        prefetch =
            (cursor){p->prefetch.start, wh_min(wh_ceil_div(p->prefetch.bytes, lines), WH_LINE)};

    /* Even blocks: 7 rows as 4 + 3 keep the multipliers busier than 6 + 1. */
    int small = p->rows / blocks, larger = p->rows % blocks;
    for (int block = 0, row = 0; block < blocks; block++) {
        int rows = small + (block < larger);
        switch (rows) {
        case 1: multiply_rows(f, 1, p, steps, row, &prefetch); break;
        case 2: multiply_rows(f, 2, p, steps, row, &prefetch); break;
        case 3: multiply_rows(f, 3, p, steps, row, &prefetch); break;
        case 4: multiply_rows(f, 4, p, steps, row, &prefetch); break;
        case 5: multiply_rows(f, 5, p, steps, row, &prefetch); break;
        default: multiply_rows(f, 6, p, steps, row, &prefetch); break;
        }
        row += rows;
    }
}

void KERNEL(multiply)(const wh_product *product) {
    if (product->panel->type == WH_F32) multiply(F32, product);
    else if (product->panel->type == WH_F16) multiply(F16, product);
#ifdef VEC_BF16_DOT
    else if (product->a_type == WH_BF16) multiply(BF16_DOT, product);
#endif
    else multiply(BF16_WIDENED, product);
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
    return (double)rounds * SUMS * VEC_LANES * (f == BF16_DOT ? 4 : 2);
}

double KERNEL(only_multiply)(wh_type a_type, int64_t rounds, float *sink) {
    return a_type == WH_BF16 ? only_multiply(BF16_DOT, rounds, sink)
                             : only_multiply(F32, rounds, sink);
}

void KERNEL(only_read)(wh_span span, float *sink) {
    enum { AHEAD = 4096 };
    uvec total = {0};
    for (int64_t at = 0; at + WH_LINE <= span.bytes; at += WH_LINE) {
        __builtin_prefetch(span.start + at + AHEAD, 0, 2);
        UNROLLED_FOR (int byte = 0; byte < WH_LINE; byte += VEC_BYTES)
            total |= (uvec)vec_load(span.start + at + byte);
    }
    *sink = vec_max_of((vec)total);
}
