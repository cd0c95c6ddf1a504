/* Each instruction as the PTX manual lays its operands out over the lanes. */
#include "instructions.h"

#include <string.h>

#include "block.h"

enum { CHUNK = 16 };

uint32_t model_pack(wh_type type, float low, float high) {
    uint32_t pair = 0;
    if (wh_convert(&pair, type, (float[]){low, high}, WH_F32, 2) != WH_OK)
        model_fault(wh_last_error());
    return pair;
}

static const float *widened(wh_type type) {
    static float tables[2][1 << 16];
    float *table = tables[type == WH_BF16];
    for (int bits = 0xffff; table[1] == 0 && bits > 0; bits--)
        if (wh_convert(&table[bits], WH_F32, &(uint16_t){(uint16_t)bits}, type, 1) != WH_OK)
            model_fault(wh_last_error());
    return table;
}

float model_widen(wh_type type, uint16_t bits) { return widened(type)[bits]; }

static void vote(void *const operands[MODEL_WARP]) {
    bool any = false;
    for (int lane = 0; lane < MODEL_WARP; lane++) any |= *(bool *)operands[lane];
    for (int lane = 0; lane < MODEL_WARP; lane++) *(bool *)operands[lane] = any;
}

bool model_any(bool condition) {
    model_converge(vote, &condition);
    return condition;
}

typedef struct shuffling {
    uint32_t given, taken;
    int from_lane;
} shuffling;

static void shuffle(void *const operands[MODEL_WARP]) {
    for (int lane = 0; lane < MODEL_WARP; lane++) {
        shuffling *own = operands[lane];
        own->taken = ((shuffling *)operands[own->from_lane])->given;
    }
}

void model_shuffle(void *word, int from_lane) {
    shuffling s = {.from_lane = from_lane};
    memcpy(&s.given, word, sizeof s.given);
    model_converge(shuffle, &s);
    memcpy(word, &s.taken, sizeof s.taken);
}

/* "Matrix fragments for mma.m16n8k16 with floating point type": a lane's a0 to a7. */
static void gather_a(double a[16][16], int lane, const uint32_t *registers, const float *real) {
    for (int i = 0; i < 8; i++) {
        int row = (lane >> 2) + (i < 2 || (i >= 4 && i < 6) ? 0 : 8);
        a[row][lane % 4 * 2 + (i & 1) + (i < 4 ? 0 : 8)] =
            real[registers[i / 2] >> i % 2 * 16 & 0xffff];
    }
}

/* It reads only the model's own arrays. Instrumented, it would take half of the tests' time. */
__attribute__((noinline, no_sanitize("address", "undefined"))) static double
add_dot(double sum, const double row[16], const double column[16]) {
    for (int k = 0; k < 16; k++) sum += row[k] * column[k];
    return sum;
}

/* A lane's c0 to c3. */
static void add_products(float *c, int lane, double a[16][16], double b[8][16], bool adds) {
    for (int i = 0; i < 4; i++) {
        const double *row = a[(lane >> 2) + (i < 2 ? 0 : 8)], *column = b[lane % 4 * 2 + (i & 1)];
        c[i] = (float)add_dot(adds ? c[i] : 0, row, column);
    }
}

typedef struct fragments {
    wh_type type;
    void *c;
    const uint32_t *a;
    uint32_t b[2];
} fragments;

static void multiply(void *const operands[MODEL_WARP]) {
    const float *real = widened(((fragments *)operands[0])->type);
    double a[16][16], b[8][16];
    for (int lane = 0; lane < MODEL_WARP; lane++) {
        const fragments *f = operands[lane];
        gather_a(a, lane, f->a, real);
        for (int i = 0; i < 4; i++)
            b[lane >> 2][lane % 4 * 2 + (i & 1) + (i < 2 ? 0 : 8)] =
                real[f->b[i / 2] >> i % 2 * 16 & 0xffff];
    }
    for (int lane = 0; lane < MODEL_WARP; lane++)
        add_products(((fragments *)operands[lane])->c, lane, a, b, true);
}

void model_mma(wh_type type, float c[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    model_converge(multiply, &(fragments){type, c, a, {b0, b1}});
}

/* "Matrix fragments for mma.m16n8k32", with bytes a0 to a15 and b0 to b7. */
static void multiply_int8(void *const operands[MODEL_WARP]) {
    int8_t a[16][32], b[8][32];
    for (int lane = 0; lane < MODEL_WARP; lane++) {
        const fragments *f = operands[lane];
        for (int i = 0; i < 4; i++)
            memcpy(&a[(lane >> 2) + i % 2 * 8][lane % 4 * 4 + i / 2 * 16], &f->a[i], 4);
        for (int i = 0; i < 2; i++) memcpy(&b[lane >> 2][lane % 4 * 4 + i * 16], &f->b[i], 4);
    }
    for (int lane = 0; lane < MODEL_WARP; lane++) {
        int32_t *c = ((fragments *)operands[lane])->c;
        for (int i = 0; i < 4; i++)
            for (int k = 0; k < 32; k++)
                c[i] += a[(lane >> 2) + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
    }
}

void model_mma_int8(int32_t c[4], const uint32_t a[4], uint32_t b0, uint32_t b1) {
    model_converge(multiply_int8, &(fragments){WH_INT8, c, a, {b0, b1}});
}

/* "Matrix descriptor format", with the 128-byte swizzle: rows are 128 bytes apart within each 8,
 * and bits 7 to 9 of an address are xored into bits 4 to 6. */
static const uint16_t *described_chunk(uint64_t descriptor, int row, int chunk) {
    if (descriptor >> 62 != 1) model_fault("a descriptor has another swizzle than the model's");
    size_t at =
        ((descriptor & 0x3fff) + row / 8 * (descriptor >> 32 & 0x3fff) + row % 8 * 8L + chunk) *
        CHUNK;
    at ^= (at >> 7 & 7) << 4;
    if (at >= model_place.shared_bytes) model_fault("a descriptor points past shared memory");
    return (const uint16_t *)(model_place.shared + at);
}

static void read_described(double *to, int stride, uint64_t descriptor, int row, int chunk,
                           const float *real) {
    const uint16_t *from = described_chunk(descriptor, row, chunk);
    for (int i = 0; i < 8; i++) to[i * stride] = real[from[i]];
}

static void multiply_in_group(void *const operands[MODEL_WARP]) {
    const model_product *p = operands[0];
    const float *real = widened(p->type);
    double a[16][16], b[8][16];
    for (int lane = 0; lane < MODEL_WARP; lane++) {
        int row = model_place.thread / MODEL_WARP % 4 * 16 + lane / 2;
        if (p->a) gather_a(a, lane, ((model_product *)operands[lane])->a, real);
        else read_described(&a[lane / 2][lane % 2 * 8], 1, p->a_descriptor, row, lane % 2, real);
    }
    for (int tile = 0; tile < p->columns / 8; tile++) {
        for (int i = 0; i < 16; i++)
            if (p->a) read_described(&b[0][i], 16, p->b_descriptor, i, tile, real);
            else
                read_described(&b[i / 2][i % 2 * 8], 1, p->b_descriptor, 8 * tile + i / 2, i % 2,
                               real);
        for (int lane = 0; lane < MODEL_WARP; lane++)
            add_products(((model_product *)operands[lane])->c + 4 * tile, lane, a, b, p->adds);
    }
}

void model_group_product(model_product product) { model_converge(multiply_in_group, &product); }

static size_t shared_offset(const char *chunk) {
    size_t offset = (uintptr_t)chunk - (uintptr_t)model_place.shared;
    if (offset % CHUNK || offset >= model_place.shared_bytes)
        model_fault("16 bytes are not aligned, or not in shared memory");
    return offset;
}

typedef struct loading {
    uint32_t *r;
    const char *row;
    bool transposed;
} loading;

/* Four lanes in a row take each of a matrix's rows, or with .trans each of its columns. */
static void load(void *const operands[MODEL_WARP]) {
    for (int matrix = 0; matrix < 4; matrix++) {
        uint16_t m[8][8];
        unsigned banks = 0;
        for (int row = 0; row < 8; row++) {
            const char *from = ((loading *)operands[8 * matrix + row])->row;
            banks |= 1U << shared_offset(from) / CHUNK % 8;
            memcpy(m[row], from, CHUNK);
        }
        if (banks != 0xff) model_fault("a matrix's rows share a bank");
        for (int lane = 0; lane < MODEL_WARP; lane++) {
            const loading *l = operands[lane];
            int i = lane / 4, j = lane % 4 * 2;
            l->r[matrix] = l->transposed ? m[j][i] | (uint32_t)m[j + 1][i] << 16
                                         : m[i][j] | (uint32_t)m[i][j + 1] << 16;
        }
    }
}

void model_load_matrices(uint32_t r[4], const char *row, bool transposed) {
    model_converge(load, &(loading){r, row, transposed});
}

enum { MOST_COPIES = 256 };

/* A thread's unfinished copies, as a ring. */
static struct copies {
    struct copy {
        char *to;
        const char *from; /* NULL for zeros */
        unsigned group;
    } ring[MOST_COPIES];
    unsigned begin, end, groups;
} copies_of[MODEL_MOST_THREADS];

void model_copy(char *to, const char *from, bool is_read) {
    struct copies *c = &copies_of[model_place.thread];
    shared_offset(to);
    if (!from || (uintptr_t)from % CHUNK) model_fault("a copy's source is not aligned");
    if (c->end - c->begin == MOST_COPIES) model_fault("too many copies are in flight");
    c->ring[c->end++ % MOST_COPIES] =
        (struct copy){memset(to, 0xff, CHUNK), is_read ? from : NULL, c->groups};
}

void model_commit(void) { copies_of[model_place.thread].groups++; }

void model_await(int unfinished) {
    struct copies *c = &copies_of[model_place.thread];
    for (; c->begin != c->end; c->begin++) {
        const struct copy *next = &c->ring[c->begin % MOST_COPIES];
        if (c->groups - next->group <= (unsigned)unfinished) break;
        if (next->from) memcpy(next->to, next->from, CHUNK);
        else memset(next->to, 0, CHUNK);
    }
}

void model_end_copies(void) {
    const struct copies *c = &copies_of[model_place.thread];
    if (c->begin != c->end) model_fault("a thread ended with copies in flight");
}
