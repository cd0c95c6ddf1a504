/* Builds one random Mistral checkpoint, and loads it with each arrangement of windows. */
#include "engine_rig.h"

#include <stdlib.h>

#include "random_checkpoint.h"

enum { HIDDEN = 32, HEADS = 4, KV_HEADS = 2, HEAD_DIM = HIDDEN / HEADS, MLP = 16 };

static wh_model *models[PEAKED + 1];
static wh_tokenizer *tokenizer;

static void describe_tensors(tensor_list *tensors) {
    add_module(tensors, "model.", "embed_tokens", RIG_VOCABULARY, HIDDEN, false);
    add_module(tensors, "model.", "norm", 0, HIDDEN, false);
    add_module(tensors, "", "lm_head", RIG_VOCABULARY, HIDDEN, false);
    for (int layer = 0; layer < 2; layer++) {
        const char *scope = layer ? "model.layers.1." : "model.layers.0.";
        add_module(tensors, scope, "input_layernorm", 0, HIDDEN, false);
        add_module(tensors, scope, "post_attention_layernorm", 0, HIDDEN, false);
        const char *projections[] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
        for (int i = 0; i < 3; i++)
            add_module(tensors, scope, projections[i], (i ? KV_HEADS : HEADS) * HEAD_DIM, HIDDEN,
                       false);
        add_module(tensors, scope, "self_attn.o_proj", HIDDEN, HIDDEN, false);
        add_module(tensors, scope, "mlp.gate_proj", MLP, HIDDEN, false);
        add_module(tensors, scope, "mlp.up_proj", MLP, HIDDEN, false);
        add_module(tensors, scope, "mlp.down_proj", HIDDEN, MLP, false);
    }
}

static void load_model(rig_kind kind) {
    const char *sliding = "sliding_attention", *full = "full_attention";
    /* What a sparse layer leaves out shows only in the keys of the layers after it. */
    const char *first = kind == NO_WINDOW || kind == PEAKED ? full : sliding;
    const char *second = kind == ALL_WINDOWS || kind == PEAKED ? sliding : full;
    int context = kind == PEAKED ? RIG_LONG_CONTEXT : RIG_CONTEXT;
    /* clang-format off */
    json_t *config = json_pack("{ss si si si si si si si si si s[ss]}",
        "model_type", "mistral", "vocab_size", RIG_VOCABULARY, "hidden_size", HIDDEN,
        "intermediate_size", MLP, "num_hidden_layers", 2, "num_attention_heads", HEADS,
        "num_key_value_heads", KV_HEADS, "max_position_embeddings", context,
        "eos_token_id", ID_EOS, "sliding_window", RIG_WINDOW,
        "layer_types", first, second);
    /* clang-format on */
    tensor_list tensors = {0};
    describe_tensors(&tensors);
    if (kind == PEAKED) amplify(&tensors, "model.layers.0.self_attn.q_proj.weight", 10);
    write_random_checkpoint(config, &tensors, HIDDEN);
    if (wh_model_open(&(wh_model_desc){".", .identify = true}, &models[kind]) != WH_OK ||
        wh_model_load(models[kind], 0, 1) != WH_OK)
        fail_msg("%s", wh_last_error());
}

int rig_open(void **state) {
    assert_int_equal(scratch_enter(state), 0);
    for (rig_kind kind = 0; kind <= PEAKED; kind++) load_model(kind);
    return open_tokenizer_json(small_tokenizer_json("{}"), &tokenizer);
}

int rig_close(void **state) {
    for (rig_kind kind = 0; kind <= PEAKED; kind++) wh_model_destroy(models[kind]);
    wh_tokenizer_destroy(tokenizer);
    return scratch_leave(state);
}

const wh_model *rig_model(rig_kind kind) { return models[kind]; }

size_t rig_bytes(wh_type type, wh_type value_type, int tokens) {
    size_t page_bytes = 0;
    wh_kv_shape shape = {KV_HEADS, HEAD_DIM, .type = type, .value_type = value_type};
    assert_int_equal(wh_page_bytes(&shape, &page_bytes), WH_OK);
    return 2 * page_bytes * tokens / WH_PAGE_TOKENS;
}

wh_engine *rig_engine(rig_kind kind, wh_engine_desc desc) {
    desc.model = models[kind];
    desc.tokenizer = tokenizer;
    if (!desc.threads) desc.threads = 1;
    wh_engine *engine = NULL;
    if (wh_engine_create(&desc, &engine) != WH_OK) fail_msg("%s", wh_last_error());
    return engine;
}

wh_prompt rig_prompt(int32_t *tokens, int count, int seed) {
    unsigned short random[3] = {7, seed, 7};
    for (int i = 0; i < count; i++) tokens[i] = 'a' + (int32_t)(nrand48(random) % 26);
    return (wh_prompt){tokens, count};
}

void assert_idle(const wh_engine *engine) {
    wh_engine_stats stats = wh_engine_get_stats(engine);
    assert_false(wh_engine_has_work(engine));
    assert_true(!stats.running_requests && !stats.waiting_requests && !stats.paused_requests);
    assert_int_equal(stats.cache.live_pages, 0);
    assert_int_equal(stats.cache.free_pages + stats.cache.cached_pages, stats.cache.total_pages);
}
