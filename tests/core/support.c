/* Seeded numbers, typed arrays and attention problems for the tests. */
#include "support.h"

#include <sys/mman.h>
#include <unistd.h>

bool isa_is_present(void) {
    const char *wanted = getenv("WRITEHEAD_ISA"), *chosen;
    return !wanted || wh_isa(&chosen) != WH_OK || strcmp(wanted, chosen) == 0;
}

static struct block {
    void *data;
    size_t mapped; /* bytes; 0 for heap memory */
} * blocks;
static size_t block_count;

static void *keep(void *data, size_t mapped) {
    struct block *more = realloc(blocks, (block_count + 1) * sizeof *blocks);
    if (!more || !data || data == MAP_FAILED) abort();
    blocks = more;
    blocks[block_count++] = (struct block){data, mapped};
    return data;
}

void *allocate(size_t count, size_t size) { return keep(calloc(count ? count : 1, size), 0); }

void *allocate_fenced(size_t bytes, fence side) {
    size_t page = sysconf(_SC_PAGESIZE), open = (bytes + page - 1) / page * page;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *data = keep(mmap(NULL, open + 2 * page, PROT_NONE, flags, -1, 0), open + 2 * page);
    assert_int_equal(mprotect(data + page, open, PROT_READ | PROT_WRITE), 0);
    return data + page + (side == FENCE_AFTER ? open - bytes : 0);
}

void free_all(void) {
    while (block_count) {
        struct block last = blocks[--block_count];
        if (last.mapped) munmap(last.data, last.mapped);
        else free(last.data);
    }
}

int clean_up(void **state) {
    (void)state;
    free_all();
    return 0;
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

const wh_type float_types[3] = {WH_F32, WH_F16, WH_BF16};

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

void set_elements(wh_tensor tensor, int64_t first, int64_t count, double value) {
    for (int64_t i = first; i < first + count; i++) set_element(tensor.data, tensor.type, i, value);
}

wh_tensor filled_tensor(wh_type type, int64_t count, double value) {
    wh_tensor tensor = {.data = allocate(count, bytes_of(type)), .type = type};
    set_elements(tensor, 0, count, value);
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

problem part_of(const problem *p, int b, int first, int queries) {
    const wh_attention_desc *d = &p->desc;
    int64_t earlier_queries = first, earlier_keys = 0;
    for (int i = 0; i < b; i++) {
        earlier_queries += d->query_counts[i];
        earlier_keys += d->key_counts[i];
    }
    int32_t *counts = allocate(2, sizeof *counts);
    int later_queries = d->query_counts[b] - first - queries;
    problem part = *p;
    part.queries = counts[0] = queries;
    part.keys = counts[1] = (int)fmax(0, d->key_counts[b] - (d->causal ? later_queries : 0));
    part.outputs = part.queries * d->heads * d->value_dim;
    part.desc.batch = 1;
    part.desc.query_counts = &counts[0];
    part.desc.key_counts = &counts[1];
    part.q = tensor_from(p->q, earlier_queries * d->heads * d->head_dim);
    part.k = tensor_from(p->k, earlier_keys * d->kv_heads * d->head_dim);
    part.v = tensor_from(p->v, earlier_keys * d->kv_heads * d->value_dim);
    return part;
}

wh_pages poisoned_pages(const problem *p) {
    const wh_attention_desc *d = &p->desc;
    wh_page_table *tables = allocate(d->batch, sizeof *tables);
    wh_pages pages = {.shape = {.kv_heads = d->kv_heads,
                                .head_dim = d->head_dim,
                                .value_dim = d->value_dim,
                                .type = p->k.type,
                                .value_type = p->v.type},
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

/* A NaN need only be met by a NaN: its sign and payload carry no meaning. */
static void assert_source_gives(const problem *p, const wh_kv *kv, const float *want) {
    float *got = attend(p, kv);
    for (int64_t i = 0; i < p->outputs; i++)
        if (isnan(got[i]) && isnan(want[i])) got[i] = want[i];
    assert_same_bits(got, want, p->outputs);
}

float *attend_everywhere(const problem *p) {
    float *out = attend_tensors(p);
    wh_pages pages = poisoned_pages(p);
    assert_source_gives(p, &(wh_kv){.pages = &pages}, out);
    return out;
}

int64_t first_difference(const float *a, const float *b, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (memcmp((const char *)&a[i], (const char *)&b[i], sizeof *a) != 0) return i;
    return -1;
}
