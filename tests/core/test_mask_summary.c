/* Plans that are prepared with their mask: the same bits, from fewer reads. */
#include <sys/mman.h>
#include <unistd.h>

#include "support.h"

/* wh_attention prepares its plan with the mask. This one does not. */
static float *attend_unprepared(const problem *p, const wh_kv *kv) {
    wh_tensor out = filled_tensor(WH_F32, p->outputs, NAN);
    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare(plan, &p->desc, NULL));
    assert_ok(wh_plan_run(plan, &p->q, kv, &out, &p->extras));
    wh_plan_destroy(plan);
    return out.data;
}

/* As in a cache that several sequences share: each run of keys belongs to one run of queries. */
static wh_mask mask_of_owners(const wh_attention_desc *d, wh_type type) {
    static const int runs[] = {1, 30, 64, 200, 700};
    int queries = d->query_counts[0], keys = d->key_counts[0], owners = random_int(1, 5);
    wh_tensor mask = filled_tensor(type, (int64_t)queries * keys, -INFINITY);
    for (int key = 0, count; key < keys; key += count) {
        count = (int)fmin(RANDOM_OF(runs), keys - key);
        int owner = random_int(0, owners);
        double added = random_int(0, 3) ? 0 : -1;
        for (int q = 0; q < queries; q++)
            if (q * owners / queries == owner) set_elements(mask, q * keys + key, count, added);
    }
    return (wh_mask){mask.data, type, .query_stride = random_int(0, 4) ? 0 : WH_BROADCAST};
}

static void a_summary_changes_no_bit(void **state) {
    static const wh_type page_types[] = {WH_TYPE_DEFAULT, WH_INT8, WH_INT4};
    for (int seed = 0; seed < 40; seed++, free_all()) {
        seed_random(seed);
        wh_attention_desc desc = {.kv_heads = random_int(1, 3), .head_dim = 32, .value_dim = 16};
        desc.batch = random_int(1, 2), desc.heads = desc.kv_heads * random_int(1, 3);
        desc.queries = random_int(1, 40), desc.keys = random_int(1, 2100);
        desc.threads = random_int(1, 5);
        problem p = make_problem(desc, TYPE);
        if (random_int(0, 3) == 0) make_latent(&p);
        add_random_options(&p);
        p.wants_lse = false;
        p.extras.mask = mask_of_owners(&p.desc, RANDOM_OF(float_types));
        wh_kv kv = {.k = p.k, .v = p.latent ? p.k : p.v};
        assert_same_bits(attend_everywhere(&p), attend_unprepared(&p, &kv), p.outputs);
        p.page_key_type = p.page_value_type = RANDOM_OF(page_types);
        wh_pages pages = poisoned_pages(&p);
        kv = (wh_kv){.pages = &pages};
        assert_source_gives(&p, &kv, attend_unprepared(&p, &kv));
    }
}

static void close_pages(char *data, size_t begin, size_t end) {
    size_t page = sysconf(_SC_PAGESIZE), first = (begin + page - 1) / page * page;
    assert_true(first + page <= end);
    assert_int_equal(mprotect(data + first, (end - first) / page * page, PROT_NONE), 0);
}

static void runs_read_neither_hidden_tiles_nor_a_mask_of_whole_tiles(void **state) {
    (void)state;
    enum { QUERIES = 16, KEYS = 4096, DIM = 256, ROW_BYTES = DIM * sizeof(float) };
    static const int holes[][2] = {{0, 128}, {256, 384}, {960, 2112}, {3968, KEYS}};
    wh_attention_desc desc = {
        .heads = 2, .kv_heads = 1, .head_dim = DIM, .queries = QUERIES, .keys = KEYS, .threads = 2};
    problem p = make_problem(desc, WH_F32);
    char *shown = memset(allocate_fenced(QUERIES * KEYS, FENCE_BEFORE), true, QUERIES * KEYS);
    for (int i = 0; i < QUERIES * COUNT(holes); i++) {
        const int *hole = holes[i / QUERIES];
        memset(shown + i % QUERIES * KEYS + hole[0], false, hole[1] - hole[0]);
    }
    p.k.data = memcpy(allocate_fenced(KEYS * ROW_BYTES, FENCE_BEFORE), p.k.data, KEYS * ROW_BYTES);
    p.extras.mask = (wh_mask){.data = shown, .type = WH_BOOL};
    wh_kv kv = {.k = p.k, .v = p.k};
    const float *want = attend_unprepared(&p, &kv);

    wh_plan *plan;
    assert_ok(wh_plan_create(&plan));
    assert_ok(wh_plan_prepare_masked(plan, &p.desc, &kv, &p.extras.mask));
    for (int i = 0; i < COUNT(holes); i++)
        close_pages(p.k.data, holes[i][0] * ROW_BYTES, holes[i][1] * ROW_BYTES);
    close_pages(shown, 0, QUERIES * KEYS);
    wh_tensor out = filled_tensor(WH_F32, p.outputs, NAN);
    assert_ok(wh_plan_run(plan, &p.q, &kv, &out, &p.extras));
    assert_same_bits(out.data, want, p.outputs);

    assert_fails(wh_plan_run(plan, &p.q, &kv, &out, NULL), WH_INVALID, "was prepared with");
    p.extras.mask.query_stride = WH_BROADCAST;
    assert_fails(wh_plan_run(plan, &p.q, &kv, &out, &p.extras), WH_INVALID, "was prepared with");
    wh_plan_destroy(plan);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_EACH_TYPE(a_summary_changes_no_bit),
        cmocka_unit_test_teardown(runs_read_neither_hidden_tiles_nor_a_mask_of_whole_tiles,
                                  clean_up),
    };
    return RUN_TESTS(tests);
}
