/* Seeded numbers, typed arrays and attention problems for the tests. */
#include "support.h"

bool isa_is_present(void) {
    const char *wanted = getenv("WRITEHEAD_ISA"), *chosen;
    return !wanted || wh_isa(&chosen) != WH_OK || strcmp(wanted, chosen) == 0;
}

static void **blocks;
static size_t block_count;

void *allocate(size_t count, size_t size) {
    void **more = realloc(blocks, (block_count + 1) * sizeof *blocks);
    void *block = calloc(count ? count : 1, size);
    if (!more || !block) abort();
    blocks = more;
    return blocks[block_count++] = block;
}

void free_all(void) {
    while (block_count) free(blocks[--block_count]);
}

static unsigned short random_state[3];

void seed_random(uint64_t seed) {
    seed = (seed + 1) * 0x9e3779b97f4a7c15;
    memcpy(random_state, &seed, sizeof random_state);
}

int random_int(int low, int high) { return low + (int)(erand48(random_state) * (high - low + 1)); }

double random_normal(void) { /* near enough, and quick */
    return (erand48(random_state) + erand48(random_state) + erand48(random_state) - 1.5) * 2;
}

int bytes_of(wh_type type) { return type == WH_F16 || type == WH_BF16 ? 2 : 4; }

static int fraction_bits(wh_type type) { return type == WH_F16 ? 10 : 7; }
static int exponent_bias(wh_type type) { return type == WH_F16 ? 15 : 127; }

static int exponent_in(wh_type type, double x) {
    int lowest = 1 - exponent_bias(type);
    return x == 0 || ilogb(x) < lowest ? lowest : ilogb(x);
}

double round_to(wh_type type, double x) {
    if (type == WH_TYPE_DEFAULT || !isfinite(x)) return x;
    if (type == WH_F32) return (float)x;
    double step = ldexp(1, exponent_in(type, x) - fraction_bits(type));
    double rounded = nearbyint(x / step) * step;
    return fabs(rounded) < ldexp(2, exponent_bias(type)) ? rounded : copysign(INFINITY, x);
}

double element(const void *data, wh_type type, int64_t index) {
    const char *at = (const char *)data + index * bytes_of(type);
    float single;
    uint16_t bits;
    if (bytes_of(type) == 4) return *(float *)memcpy(&single, at, 4);
    memcpy(&bits, at, 2);
    int width = fraction_bits(type), bias = exponent_bias(type);
    int exponent = (bits & 0x7fff) >> width, fraction = bits & ((1 << width) - 1);
    double size = exponent == 2 * bias + 1 ? (fraction ? NAN : INFINITY)
                  : exponent               ? ldexp(fraction + (1 << width), exponent - bias - width)
                                           : ldexp(fraction, 1 - bias - width);
    return bits & 0x8000 ? -size : size;
}

void set_element(void *data, wh_type type, int64_t index, double x) {
    char *at = (char *)data + index * bytes_of(type);
    if (bytes_of(type) == 4) {
        memcpy(at, &(float){(float)x}, 4);
        return;
    }
    x = round_to(type, x);
    int width = fraction_bits(type), bias = exponent_bias(type);
    uint16_t bits = ((2 * bias + 1) << width) + isnan(x) * (1 << (width - 1));
    if (isfinite(x)) {
        int exponent = exponent_in(type, x);
        bits = ((exponent + bias - 1) << width) + (int)ldexp(fabs(x), width - exponent);
    }
    if (signbit(x)) bits |= 0x8000;
    memcpy(at, &bits, 2);
}

wh_tensor random_tensor(wh_type type, int64_t count, double deviation) {
    wh_tensor tensor = {.data = allocate(count, bytes_of(type)), .type = type};
    for (int64_t i = 0; i < count; i++)
        set_element(tensor.data, type, i, random_normal() * deviation);
    return tensor;
}

wh_tensor filled_tensor(wh_type type, int64_t count, double value) {
    wh_tensor tensor = {.data = allocate(count, bytes_of(type)), .type = type};
    for (int64_t i = 0; i < count; i++) set_element(tensor.data, type, i, value);
    return tensor;
}

wh_tensor tensor_from(wh_tensor tensor, int64_t index) {
    tensor.data = (char *)tensor.data + index * bytes_of(tensor.type);
    return tensor;
}

double *doubles_of(wh_tensor tensor, int64_t count) {
    double *values = allocate(count, sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = element(tensor.data, tensor.type, i);
    return values;
}

double relative_error(const double *got, const double *want, int64_t count) {
    double error = 0, size = 0;
    for (int64_t i = 0; i < count; i++) {
        error += (got[i] - want[i]) * (got[i] - want[i]);
        size += want[i] * want[i];
    }
    return error == 0 ? 0 : sqrt(error / size);
}

problem make_problem(wh_attention_desc desc, wh_type type) {
    if (!desc.batch) desc.batch = 1;
    if (!desc.kv_heads) desc.kv_heads = desc.heads;
    if (!desc.value_dim) desc.value_dim = desc.head_dim;
    problem p = {.desc = desc};
    int32_t *queries = allocate(desc.batch, sizeof *queries);
    int32_t *keys = allocate(desc.batch, sizeof *keys);
    for (int b = 0; b < desc.batch; b++) {
        p.queries += queries[b] = desc.query_counts ? desc.query_counts[b] : desc.queries;
        p.keys += keys[b] = desc.key_counts ? desc.key_counts[b] : desc.keys;
    }
    p.desc.query_counts = queries;
    p.desc.key_counts = keys;
    p.outputs = p.queries * desc.heads * desc.value_dim;
    p.q = random_tensor(type, p.queries * desc.heads * desc.head_dim, 1.5);
    p.k = random_tensor(type, p.keys * desc.kv_heads * desc.head_dim, 1);
    p.v = random_tensor(type, p.keys * desc.kv_heads * desc.value_dim, 1);
    return p;
}

wh_pages poisoned_pages(const problem *p) {
    const wh_attention_desc *d = &p->desc;
    wh_page_table *tables = allocate(d->batch, sizeof *tables);
    wh_pages pages = {.shape = {d->kv_heads, d->head_dim, d->value_dim, p->k.type},
                      .page_count = (int)(p->keys / WH_PAGE_TOKENS) + d->batch,
                      .tables = tables};
    for (int b = 0, next = pages.page_count; b < d->batch; b++) {
        int count = (d->key_counts[b] + WH_PAGE_TOKENS - 1) / WH_PAGE_TOKENS;
        int32_t *ids = allocate(count, sizeof *ids);
        for (int i = 0; i < count; i++) ids[i] = --next;
        tables[b] = (wh_page_table){ids, count};
    }
    size_t bytes;
    assert_ok(wh_page_bytes(&pages.shape, &bytes));
    pages.data = memset(allocate(pages.page_count, bytes), 0xff, pages.page_count * bytes);
    wh_new_tokens tokens = {.batch = d->batch, .token_counts = d->key_counts, .k = p->k, .v = p->v};
    assert_ok(wh_pages_write(&pages, allocate(d->batch, sizeof(int32_t)), &tokens));
    return pages;
}

float *attend(const problem *p, const wh_kv *kv) {
    wh_tensor out = filled_tensor(WH_F32, p->outputs, NAN);
    assert_ok(wh_attention(&p->desc, &p->q, kv, &out, NULL));
    return out.data;
}

float *attend_tensors(const problem *p) { return attend(p, &(wh_kv){.k = p->k, .v = p->v}); }
