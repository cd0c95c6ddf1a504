/* Keys and values in ggml's q8_0 and q4_0, against float64 attention on what their bytes mean. */
#include "support.h"

enum { BLOCK = 32 };

static const wh_type block_types[] = {WH_Q8_0, WH_Q4_0};

static int block_bytes(wh_type type) { return type == WH_Q8_0 ? 34 : 18; }

/* Random blocks beside a closed page. Scales have either sign, and differ up to 30 times. It writes
 * what they stand for over the f32 tensor `meaning`, where that is exact. */
static wh_tensor random_blocks(wh_type type, wh_tensor meaning, int64_t count) {
    uint8_t *data = allocate_fenced(count / BLOCK * block_bytes(type), random_int(0, 1));
    int most = type == WH_Q8_0 ? 127 : 7;
    for (int64_t b = 0; b < count / BLOCK; b++) {
        uint8_t *block = data + b * block_bytes(type);
        double size = random_int(1, 30) / 15.0 / most;
        set_element(block, WH_F16, 0, random_int(0, 3) ? size : -size);
        for (int i = 0; i < BLOCK; i++) {
            int quant = random_int(type == WH_Q8_0 ? -127 : -8, most);
            if (type == WH_Q8_0) block[2 + i] = (uint8_t)quant;
            else block[2 + i % 16] |= (quant + 8) << i / 16 * 4;
            set_element(meaning.data, WH_F32, b * BLOCK + i, quant * element(block, WH_F16, 0));
        }
    }
    return (wh_tensor){.data = data, .type = type};
}

/* An f32 problem, and the same keys and values with one or both in blocks. */
typedef struct blocked {
    problem p;
    wh_kv kv;
} blocked;

static blocked in_blocks(problem p, wh_type key_type, wh_type value_type) {
    int64_t rows = p.keys * p.desc.kv_heads;
    wh_kv kv = {.k = p.k, .v = p.v};
    if (key_type != WH_F32) kv.k = random_blocks(key_type, p.k, rows * p.desc.head_dim);
    if (value_type != WH_F32) kv.v = random_blocks(value_type, p.v, rows * p.desc.value_dim);
    return (blocked){p, kv};
}

static blocked random_blocked(int seed) {
    static const wh_type types[] = {WH_Q8_0, WH_Q8_0, WH_Q4_0, WH_Q4_0, WH_F32};
    static const int groups[] = {1, 3, 8}, lengths[] = {3, 70, 200, 1100};
    seed_random(seed);
    wh_attention_desc desc = {
        .batch = random_int(1, 2), .kv_heads = random_int(1, 3), .threads = 1};
    desc.heads = desc.kv_heads * RANDOM_OF(groups);
    desc.head_dim = BLOCK * random_int(1, 3);
    desc.value_dim = BLOCK * random_int(1, 3);
    desc.queries = random_int(1, 7);
    desc.keys = random_int(1, RANDOM_OF(lengths));
    wh_type key_type = RANDOM_OF(types), value_type = RANDOM_OF(types);
    blocked b = in_blocks(make_problem(desc, WH_F32), key_type, value_type);
    if (desc.value_dim <= desc.head_dim && random_int(0, 3) == 0) {
        make_latent(&b.p);
        b.kv.v = b.kv.k;
    }
    add_random_options(&b.p);
    return b;
}

static double error_of(const blocked *b) {
    wh_tensor out = {.data = attend(&b->p, &b->kv), .type = WH_F32};
    return relative_error(doubles_of(out, b->p.outputs), reference_of(&b->p, WH_TYPE_DEFAULT, NULL),
                          b->p.outputs);
}

/* Rounding normal queries to 8 bits, by blocks, moves these scores by about 0.006. */
static void any_combination_is_within_the_rounding_of_8_bits(void **state) {
    for (int seed = 0; seed < 80; seed++, clean_up(state)) {
        blocked b = random_blocked(seed);
        double error = error_of(&b);
        if (!(error < 0.015)) fail_msg("seed %d has an error of %g", seed, error);
    }
}

static void a_selection_is_within_it_too(void **state) {
    for (int seed = 0; seed < 20; seed++, clean_up(state)) {
        blocked b = random_blocked(seed);
        add_random_selection(&b.p);
        double error = error_of(&b);
        if (!(error < 0.015)) fail_msg("seed %d has an error of %g", seed, error);
    }
}

static void queries_that_need_no_rounding_give_exact_scores(void **state) {
    for (int i = 0; i < COUNT(block_types); i++, clean_up(state)) {
        wh_attention_desc desc = {.heads = 4,
                                  .kv_heads = 2,
                                  .head_dim = WH_MAX_DIM,
                                  .value_dim = 8,
                                  .queries = 4,
                                  .keys = 83};
        blocked b = in_blocks(make_problem(desc, WH_F32), block_types[i], WH_F32);
        for (int at = 0; at < 16 * WH_MAX_DIM; at++)
            set_element(b.p.q.data, WH_F32, at,
                        ldexp(at % BLOCK ? random_int(-127, 127) : 127, -6 - at / BLOCK % 3));
        assert_true(error_of(&b) < 1e-5);
    }
}

static void one_key_gives_its_value(void **state) {
    for (int i = 0; i < COUNT(block_types); i++, clean_up(state)) {
        wh_attention_desc desc = {
            .heads = 9, .head_dim = 8, .value_dim = WH_MAX_DIM, .queries = 1, .keys = 1};
        blocked b = in_blocks(make_problem(desc, WH_F32), WH_F32, block_types[i]);
        assert_true(error_of(&b) < 1e-6);
    }
}

/* The tensor's rows in pages, where those of a sequence's token t are page order[t]. */
static wh_tensor shuffled_rows(wh_tensor t, int64_t rows, int width, const int32_t *order) {
    size_t bytes = t.type == WH_F32 ? 4 * width : width / BLOCK * block_bytes(t.type);
    char *pool = allocate_fenced(rows * bytes, FENCE_AFTER);
    for (int64_t r = 0; r < rows; r++)
        memcpy(pool + order[r] * bytes, (char *)t.data + r * bytes, bytes);
    return (wh_tensor){.data = pool, .type = t.type};
}

static void threads_chunks_and_lists_of_rows_change_no_bit(void **state) {
    for (int seed = 100; seed < 140; seed++, clean_up(state)) {
        blocked b = random_blocked(seed);
        const wh_attention_desc *d = &b.p.desc;
        b.p.wants_lse = false;
        const float *want = attend(&b.p, &b.kv);
        b.p.desc.threads = random_int(2, 9);
        assert_source_gives(&b.p, &b.kv, want);

        int first = random_int(0, d->queries - 1);
        problem part = part_of(&b.p, 0, first, 1);
        assert_source_gives(&part, &b.kv, want + first * part.outputs);

        const int32_t *order = random_order((int)b.p.keys);
        wh_page_table tables[] = {{order, d->keys}, {order + d->keys, d->keys}};
        wh_row_pages rows = {.page_tokens = 1, .page_count = (int)b.p.keys, .tables = tables};
        rows.k = rows.v = shuffled_rows(b.kv.k, b.p.keys, d->kv_heads * d->head_dim, order);
        if (!b.p.latent)
            rows.v = shuffled_rows(b.kv.v, b.p.keys, d->kv_heads * d->value_dim, order);
        assert_source_gives(&b.p, &(wh_kv){.row_pages = &rows}, want);
    }
}

static void a_nan_scale_reaches_only_the_queries_that_see_it(void **state) {
    enum { KEYS = 100, BAD = 97, QUERIES = 6, UNHARMED = QUERIES - (KEYS - BAD) };
    for (int i = 0; i < 2 * COUNT(block_types); i++, clean_up(state)) {
        wh_type type = block_types[i / 2];
        wh_attention_desc desc = {
            .heads = 1, .head_dim = BLOCK, .queries = QUERIES, .keys = KEYS, .causal = true};
        blocked b = in_blocks(make_problem(desc, WH_F32), type, type);
        const float *clean = attend(&b.p, &b.kv);
        set_element((char *)(i % 2 ? b.kv.k : b.kv.v).data + BAD * block_bytes(type), WH_F16, 0,
                    NAN);
        const float *out = attend(&b.p, &b.kv);
        assert_same_bits(out, clean, UNHARMED * BLOCK);
        for (int at = UNHARMED * BLOCK; at < QUERIES * BLOCK; at++) assert_true(isnan(out[at]));
    }
}

static void what_cannot_be_in_blocks_is_refused_by_name(void **state) {
    (void)state;
    wh_attention_desc desc = {.heads = 1, .head_dim = 64, .queries = 1, .keys = 2};
    blocked b = in_blocks(make_problem(desc, WH_F32), WH_Q8_0, WH_Q4_0);
    wh_tensor out = filled_tensor(WH_F32, 128, 0);
    assert_fails(wh_attention(&desc, &b.kv.k, &b.kv, &out, NULL), WH_INVALID,
                 "q is q8_0; it must be f32, f16 or bf16");
    assert_fails(wh_convert(out.data, WH_F32, b.kv.k.data, WH_Q8_0, 32), WH_INVALID, "q8_0");
    assert_fails(wh_attention_backward(&desc, &b.p.q, &b.kv, &out, &(wh_extras){.lse = out.data},
                                       &(wh_gradients){out, NULL, out, out, out}),
                 WH_UNSUPPORTED, "no quantised k or v");
    wh_kv odd = b.kv;
    odd.v.token_stride = 80;
    assert_fails(wh_attention(&desc, &b.p.q, &odd, &out, NULL), WH_INVALID,
                 "v has a stride of 80 elements; in q4_0 it must be a multiple of 32");
    desc.value_dim = 48;
    assert_fails(wh_attention(&desc, &b.p.q, &b.kv, &out, NULL), WH_INVALID, "v has a width of 48");
    assert_fails(wh_attention(&desc, &b.p.q, &(wh_kv){b.kv.k, b.kv.k}, &out, NULL), WH_INVALID,
                 "v has a width of 48");
}

#define TEST(name) cmocka_unit_test_teardown(name, clean_up)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(any_combination_is_within_the_rounding_of_8_bits),
        TEST(a_selection_is_within_it_too),
        TEST(queries_that_need_no_rounding_give_exact_scores),
        TEST(one_key_gives_its_value),
        TEST(threads_chunks_and_lists_of_rows_change_no_bit),
        TEST(a_nan_scale_reaches_only_the_queries_that_see_it),
        TEST(what_cannot_be_in_blocks_is_refused_by_name),
    };
    return RUN_TESTS(tests);
}
