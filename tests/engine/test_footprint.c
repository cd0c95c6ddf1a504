/* A planned footprint against the pages that a real cache takes. */
#include "scratch_folder.h"

#include "base/sizes.h"
#include "planner/planner.h"

enum { LAYERS = 4, BATCH = 2, MAX_STEP = 100, MAX_ROW = 3 * 72 };

static wh_layer_config layers[LAYERS] = {
    {.heads = 6, .kv_heads = 3, .head_dim = 40, .value_dim = 24},
    {WH_NO_CACHE, .recurrent = true},
    {.heads = 6, .kv_heads = 1, .head_dim = 72, .value_dim = 72, .window = 100},
    {.heads = 6, .kv_heads = 1, .head_dim = 48, .value_dim = 32, .latent = true},
};
static const wh_model_config config = {.layer_count = LAYERS, .layers = layers};

static void append_step(wh_sequence **sequences, int cached_layers, int tokens) {
    static float zeros[BATCH * MAX_STEP * MAX_ROW];
    wh_new_tokens step = {.batch = BATCH, .tokens = tokens, .k = {zeros}, .v = {zeros}};
    for (int layer = 0; layer < cached_layers; layer++)
        assert_int_equal(wh_cache_append(sequences, layer, &step), WH_OK);
}

/* The first step is short, so that the others may start on the last slot of a page. */
static size_t peak_of_real_cache(const wh_workload *workload, int first_step) {
    wh_cache_desc desc;
    wh_cache *cache;
    wh_sequence *sequences[BATCH];
    assert_int_equal(wh_describe_cache(&config, workload->type, workload->value_type, &desc),
                     WH_OK);
    desc.max_tokens = 4 * BATCH * workload->tokens;
    assert_int_equal(wh_cache_create(&desc, &cache), WH_OK);
    for (int b = 0; b < BATCH; b++)
        assert_int_equal(wh_sequence_create(cache, &sequences[b]), WH_OK);

    int64_t peak = 0;
    for (int length = 0, step = first_step; length < workload->tokens;
         step = workload->step_tokens) {
        step = (int)wh_min(step, workload->tokens - length);
        append_step(sequences, desc.layers, step);
        length += step;
        peak = wh_max(peak, (int64_t)wh_cache_get_usage(cache).live_bytes);
    }
    wh_cache_destroy(cache);
    wh_free_cache_desc(&desc);
    return peak;
}

static void allocated_bytes_are_the_peak_of_a_real_cache(void **state) {
    (void)state;
    const struct {
        int tokens, step_tokens, first_step;
    } runs[] = {{70, 100, 100}, {590, 1, 1}, {611, 100, 11}};
    for (wh_type type = WH_F32; type <= WH_INT4; type++) {
        for (size_t i = 0; i < WH_COUNT(runs); i++) {
            wh_workload workload = {runs[i].tokens, BATCH, runs[i].step_tokens, type, type};
            wh_footprint footprint;
            assert_int_equal(wh_footprint_of(&config, &workload, &footprint), WH_OK);
            assert_int_equal(footprint.allocated_bytes,
                             peak_of_real_cache(&workload, runs[i].first_step));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(allocated_bytes_are_the_peak_of_a_real_cache),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
