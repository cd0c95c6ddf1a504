/* Random batches that mix decoding, prefill, empty sequences and shared prefixes, on any source.
 * `test_gpu_random FIRST END` runs other seeds than the usual few. */
#include "gpu_support.h"

enum { MOST_BATCH = 6 };

static int first_seed = 0, end_seed = 8;

typedef struct trial {
    int seed;
    problem p;
    int row_page_tokens;    /* 0: the library's own pages */
    int shared[MOST_BATCH]; /* leading keys that are those of the sequence before */
} trial;

static int page_tokens(const trial *t) {
    return t->row_page_tokens ? t->row_page_tokens : WH_PAGE_TOKENS;
}

/* Each takes another kernel. The widest needs a latent. */
static int random_width(void) {
    static const int widths[] = {8, 8, 11, 16, 16, 24, 72, 72, 136, 264};
    return RANDOM_OF(widths);
}

static void choose_lengths(trial *t, int segment, int group, int32_t *queries, int32_t *keys) {
    static const int rows[] = {0, 1, 1, 5, 17, 60, 66, 140};
    bool shares = random_int(0, 2) == 0;
    for (int b = 0; b < MOST_BATCH; b++) {
        int step = segment / WH_SEGMENT_STEPS;
        const int own[] = {0, 1, step, step + 1, 2 * step + 9, 4 * step - 1, 5 * step + 30};
        queries[b] = ((shares && random_int(0, 1) ? 56 : RANDOM_OF(rows)) + group - 1) / group;
        keys[b] = RANDOM_OF(own);
        if (shares ? b < 3 : random_int(0, 7) == 0) keys[b] += segment * (1 + !random_int(0, 3));
        if (!shares || !b) continue;
        int most = (int)fmin(keys[b - 1], keys[b]);
        t->shared[b] = most - most % page_tokens(t);
    }
    queries[0] += !queries[0];
}

static void copy_prefixes(const trial *t, wh_tensor side, int width) {
    int64_t token = t->p.desc.kv_heads * width;
    for (int b = 1; b < t->p.desc.batch; b++)
        memcpy(tensor_from(side, first_key_of(&t->p, b) * token).data,
               tensor_from(side, first_key_of(&t->p, b - 1) * token).data,
               t->shared[b] * token * bytes_of(side.type));
}

static void settle_keys(trial *t) {
    copy_prefixes(t, t->p.k, t->p.desc.head_dim);
    copy_prefixes(t, t->p.v, t->p.desc.value_dim);
    if (t->p.latent) make_latent(&t->p);
}

static trial random_trial(int seed, bool on_hopper) {
    static const int row_pages[] = {0, 0, 0, 0, 1, 16, 48}, groups[] = {1, 1, 3, 8};
    seed_random(2 * seed + on_hopper);
    trial t = {seed, .row_page_tokens = RANDOM_OF(row_pages)};
    int32_t queries[MOST_BATCH], keys[MOST_BATCH];
    int width = random_width(), group = RANDOM_OF(groups);
    int step = (width > 128 ? 32 : 64) << on_hopper;
    choose_lengths(&t, step * WH_SEGMENT_STEPS, group, queries, keys);
    wh_attention_desc desc = {.head_dim = width, .query_counts = queries, .key_counts = keys};
    desc.batch = random_int(2, MOST_BATCH);
    desc.kv_heads = 1 + !random_int(0, 3);
    desc.heads = group * desc.kv_heads;
    desc.value_dim = random_int(0, 1) ? 8 : width;
    t.p = make_problem(desc, float_types[random_int(1, 2)]);
    t.p.latent = width > 256 || !random_int(0, 3);
    if (!t.row_page_tokens && random_int(0, 1)) t.p.page_key_type = t.p.page_value_type = WH_INT8;
    add_random_options(&t.p);
    t.p.extras = (wh_extras){0};
    t.p.wants_lse = false;
    settle_keys(&t);
    return t;
}

/* Near the end of a sequence, or of its first query's window, so that only some rows see it. */
static void plant_nan(trial *t) {
    const wh_attention_desc *d = &t->p.desc;
    int b = random_int(0, d->batch - 1);
    int key = query_offset(d, b) + random_int(0, d->query_counts[b]) - random_int(0, 1) * d->window;
    if (key < 0 || key >= d->key_counts[b]) return;
    for (int64_t head = 0; head < d->kv_heads; head++) {
        int64_t row = (first_key_of(&t->p, b) + key) * d->kv_heads + head;
        if (t->p.latent) set_elements(t->p.k, row * d->head_dim, 1, NAN);
        else set_elements(t->p.v, row * d->value_dim, 1, NAN);
    }
    settle_keys(t);
}

static bool sees_nan(const problem *p, int b, int query) {
    const wh_attention_desc *d = &p->desc;
    int position = query_offset(d, b) + query;
    int64_t first = first_key_of(p, b);
    for (int key = 0; key < d->key_counts[b]; key++) {
        if ((d->causal && key > position) || (d->window && key <= position - d->window)) continue;
        if (isnan(element(p->v.data, p->v.type, (first + key) * d->kv_heads * d->value_dim)))
            return true;
    }
    return false;
}

static void share_pages(const trial *t, const wh_page_table *tables) {
    for (int b = 1; b < t->p.desc.batch; b++)
        memcpy((int32_t *)tables[b].pages, tables[b - 1].pages,
               t->shared[b] / page_tokens(t) * sizeof(int32_t));
}

static const float *attend_on(trial *t, int multiprocessors, bool shares) {
    use_gpu(multiprocessors, model_gpu.shared_bytes);
    t->p.desc.device = gpu;
    if (!shares && !t->p.page_key_type) return attend_tensors(&t->p);
    if (t->row_page_tokens) {
        wh_row_pages pages = poisoned_row_pages(&t->p, t->row_page_tokens, random_int(NHD, HND));
        share_pages(t, pages.tables);
        return attend(&t->p, &(wh_kv){.row_pages = &pages});
    }
    wh_pages pages = poisoned_pages(&t->p);
    if (shares) share_pages(t, pages.tables);
    return attend(&t->p, &(wh_kv){.pages = &pages});
}

/* What is wrong with one query's outputs from two runs, or NULL. */
static const char *fault_in(const problem *p, bool is_spoilt, const float *a, const float *b,
                            const double *want) {
    int count = p->desc.heads * p->desc.value_dim;
    if (is_spoilt) return isnan(a[0]) && isnan(b[0]) ? NULL : "a NaN that it sees is lost";
    if (first_difference(a, b, count) >= 0) return "the two runs differ";
    double error = 0, size = 0, limit = p->page_key_type ? 0.1 : 0.01;
    for (int i = 0; i < count; i++) error += pow(a[i] - want[i], 2), size += pow(want[i], 2);
    return sqrt(error) <= limit * sqrt(size) ? NULL : "it is far from the reference";
}

static void check(trial *t) {
    static const int sizes[] = {1, 2, 3, 5, 12, 132};
    const wh_attention_desc *d = &t->p.desc;
    const double *want = reference_of(&t->p, WH_TYPE_DEFAULT, NULL);
    if (random_int(0, 1)) plant_nan(t);
    const float *alone = attend_on(t, 1, false), *shared = attend_on(t, RANDOM_OF(sizes), true);
    int64_t at = 0;
    for (int b = 0; b < d->batch; b++) {
        for (int query = 0; query < d->query_counts[b]; query++, at += d->heads * d->value_dim) {
            const char *fault =
                fault_in(&t->p, sees_nan(&t->p, b, query), alone + at, shared + at, want + at);
            if (fault) fail_msg("seed %d, sequence %d, query %d: %s", t->seed, b, query, fault);
        }
    }
}

static void mixed_batches_are_right_however_they_are_divided(void **state) {
    (void)state;
    for (int seed = first_seed; seed < end_seed; seed++, free_all()) {
        trial t = random_trial(seed, model_gpu.shared_bytes == H100);
        check(&t);
    }
}

/* The window of the second query begins with the NaN and with a step; the third misses it. */
static void a_nan_in_a_wide_latent_reaches_a_row_that_sees_no_earlier_step(void **state) {
    enum { WIDTH = 264, KEY = 64, WINDOW = 700 };
    trial t = {.p = make_problem((wh_attention_desc){.heads = 1,
                                                     .head_dim = WIDTH,
                                                     .value_dim = 8,
                                                     .queries = 3,
                                                     .keys = KEY + WINDOW + 1,
                                                     .causal = true,
                                                     .window = WINDOW},
                                 TYPE)};
    set_elements(t.p.k, KEY * WIDTH, 1, NAN);
    make_latent(&t.p);
    const float *out = attend_on(&t, 4, false);
    assert_true(work_of(&t.p.desc).states > 0);
    assert_true(isnan(out[0]));
    assert_true(isnan(out[8]));
    assert_true(isfinite(out[16]));
}

int main(int argc, char **argv) {
    if (argc == 3)
        first_seed = (int)strtol(argv[1], NULL, 10), end_seed = (int)strtol(argv[2], NULL, 10);
    const struct CMUnitTest tests[] = {
        ON_EACH_GPU(mixed_batches_are_right_however_they_are_divided),
        ON_EACH_GPU(a_nan_in_a_wide_latent_reaches_a_row_that_sees_no_earlier_step),
    };
    return RUN_TESTS(tests);
}
