/* Plans that find the pages which a batch's sequences share. */
#include "support.h"

enum { MOST_SEQUENCES = 8 };

/* A batch in which sequence b begins with shared[b] tokens of sequence parents[b]. */
typedef struct family {
    problem p;
    int parents[MOST_SEQUENCES], shared[MOST_SEQUENCES];
    const int32_t *order; /* parents first */
} family;

static void copy_rows(const problem *p, wh_tensor t, int dim, int to, int from, int tokens) {
    int64_t row = p->desc.kv_heads * dim;
    memmove(tensor_from(t, first_key_of(p, to) * row).data,
            tensor_from(t, first_key_of(p, from) * row).data, tokens * row * bytes_of(t.type));
}

static family random_family(wh_type type) {
    static const int query_counts[] = {0, 1, 1, 1, 1, 2, 5, 30}, tails[] = {0, 1, 70, 600, 1100};
    int batch = random_int(2, MOST_SEQUENCES);
    family f = {.order = random_order(batch)};
    int32_t queries[MOST_SEQUENCES], keys[MOST_SEQUENCES];
    keys[f.order[0]] = random_int(512, 3000);
    for (int i = 1; i < batch; i++) {
        int b = f.order[i], parent = f.parents[b] = f.order[random_int(0, i - 1)];
        int wanted = 512 * random_int(0, 5) + 48 * random_int(0, 2) - random_int(0, 1);
        f.shared[b] = (int)fmin(fmax(wanted, 0), keys[parent]);
        keys[b] = f.shared[b] + RANDOM_OF(tails);
    }
    for (int b = 0; b < batch; b++) queries[b] = RANDOM_OF(query_counts);
    wh_attention_desc desc = {.batch = batch,
                              .head_dim = 9,
                              .value_dim = 7,
                              .query_counts = queries,
                              .key_counts = keys,
                              .causal = true};
    desc.kv_heads = random_int(1, 4);
    desc.heads = desc.kv_heads * random_int(1, 24 / desc.kv_heads);
    desc.threads = random_int(1, 9);
    f.p = make_problem(desc, type);
    for (int i = 1; i < batch; i++) {
        int b = f.order[i];
        copy_rows(&f.p, f.p.k, desc.head_dim, b, f.parents[b], f.shared[b]);
        copy_rows(&f.p, f.p.v, desc.value_dim, b, f.parents[b], f.shared[b]);
    }
    return f;
}

/* Copies of the tables, in which a child has its parent's pages wherever they hold the same. */
static wh_page_table *joined(const family *f, const wh_page_table *apart, int page_tokens) {
    wh_page_table *tables = allocate(f->p.desc.batch, sizeof *tables);
    for (int i = 0; i < f->p.desc.batch; i++) {
        int b = f->order[i], count = apart[b].count;
        int32_t *ids = allocate(count, sizeof *ids);
        for (int j = 0; j < count; j++)
            ids[j] = (j < f->shared[b] / page_tokens ? tables[f->parents[b]] : apart[b]).pages[j];
        tables[b] = (wh_page_table){ids, count};
    }
    return tables;
}

/* Whether a plan prepared on one source refuses to run on the other. */
static bool refuses(const problem *p, const wh_kv *prepared_on, const wh_kv *run_on) {
    wh_plan *plan;
    wh_tensor out = filled_tensor(WH_F32, p->outputs, 0);
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare(plan, &p->desc, prepared_on));
    wh_status status = wh_plan_run(plan, &p->q, run_on, &out, &p->extras);
    wh_plan_destroy(plan);
    if (status != WH_OK) assert_fails(status, WH_INVALID, "prepare it again");
    const float *want = status == WH_OK ? attend_tensors(p) : allocate(p->outputs, sizeof(float));
    assert_same_bits(out.data, want, p->outputs);
    return status != WH_OK;
}

static void shared_pages_give_the_bits_of_separate_ones(void **state) {
    enum { TRIALS = 40 };
    static const int page_sizes[] = {1, 16, 48, 256, 1000};
    int found = 0;
    for (int seed = 0; seed < TRIALS; seed++, free_all()) {
        seed_random(seed * 8 + TYPE);
        family f = random_family(TYPE);
        if (seed % 5 == 0) make_latent(&f.p);
        if (seed % 2 == 0) add_random_options(&f.p);
        const float *want = attend_tensors(&f.p);
        wh_pages apart = poisoned_pages(&f.p), pages = apart;
        pages.tables = joined(&f, apart.tables, WH_PAGE_TOKENS);
        assert_source_gives(&f.p, &(wh_kv){.pages = &pages}, want);
        wh_row_pages rows = poisoned_row_pages(&f.p, RANDOM_OF(page_sizes), seed % 3 ? NHD : HND);
        rows.tables = joined(&f, rows.tables, rows.page_tokens);
        assert_source_gives(&f.p, &(wh_kv){.row_pages = &rows}, want);
        found += refuses(&f.p, &(wh_kv){.pages = &pages}, &(wh_kv){.pages = &apart});
    }
    assert_in_range(found, TRIALS / 3, TRIALS); /* or the trials would have tested little */
}

static void a_run_must_share_what_its_plan_did(void **state) {
    family f = {
        .p = make_problem(
            (wh_attention_desc){.batch = 2, .heads = 4, .head_dim = 8, .queries = 1, .keys = 1100},
            TYPE),
        .shared = {0, 1024},
        .order = (int32_t[]){0, 1}};
    copy_rows(&f.p, f.p.k, 8, 1, 0, 1024);
    copy_rows(&f.p, f.p.v, 8, 1, 0, 1024);
    wh_pages apart = poisoned_pages(&f.p), long_prefix = apart, short_prefix = apart;
    long_prefix.tables = joined(&f, apart.tables, WH_PAGE_TOKENS);
    f.shared[1] = 1023;
    short_prefix.tables = joined(&f, apart.tables, WH_PAGE_TOKENS);
    wh_kv much = {.pages = &long_prefix}, less = {.pages = &short_prefix};
    assert_false(refuses(&f.p, &much, &much));
    assert_false(refuses(&f.p, &less, &much));
    assert_false(refuses(&f.p, NULL, &much));
    assert_true(refuses(&f.p, &much, &less));
    assert_true(refuses(&f.p, &much, &(wh_kv){.pages = &apart}));
    assert_true(refuses(&f.p, &much, &(wh_kv){.k = f.p.k, .v = f.p.v}));

    /* Tables that do not reach the step's new tokens yet are enough to prepare on. */
    const wh_page_table *full = long_prefix.tables;
    wh_pages early = long_prefix;
    early.tables = (wh_page_table[]){{full[0].pages, 16}, {full[1].pages, 16}};
    assert_false(refuses(&f.p, &(wh_kv){.pages = &early}, &much));
    assert_true(refuses(&f.p, &(wh_kv){.pages = &early}, &less));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_EACH_TYPE(shared_pages_give_the_bits_of_separate_ones),
        IN_EACH_TYPE(a_run_must_share_what_its_plan_did),
    };
    return RUN_TESTS(tests);
}
