/* The table of model families. */
#include "model/family.h"

#include <string.h>

#include "base/sizes.h"

static const wh_config_keys llama_keys = {
    .layers = "num_hidden_layers",
    .hidden = "hidden_size",
    .heads = "num_attention_heads",
    .kv_heads = "num_key_value_heads",
    .head_dim = "head_dim",
    .mlp_width = "intermediate_size",
    .context = "max_position_embeddings",
    .epsilon = "rms_norm_eps",
    .activation = "hidden_act",
    .attention_bias = "attention_bias",
    .mlp_bias = "mlp_bias",
};

static const wh_tensor_names llama_names = {
    .head = "lm_head",
    .prefix = "model.",
    .embedding = "embed_tokens",
    .final_norm = "norm",
    .layer = "layers",
    .attention_norm = "input_layernorm",
    .q = "self_attn.q_proj",
    .k = "self_attn.k_proj",
    .v = "self_attn.v_proj",
    .o = "self_attn.o_proj",
    .mlp_norm = "post_attention_layernorm",
    .gate = "mlp.gate_proj",
    .up = "mlp.up_proj",
    .down = "mlp.down_proj",
};

static const wh_config_keys gpt2_keys = {
    .layers = "n_layer",
    .hidden = "n_embd",
    .heads = "n_head",
    .mlp_width = "n_inner",
    .context = "n_positions",
    .epsilon = "layer_norm_epsilon",
    .activation = "activation_function",
};

static const wh_tensor_names gpt2_names = {
    .head = "lm_head",
    .prefix = "transformer.",
    .embedding = "wte",
    .positions = "wpe",
    .final_norm = "ln_f",
    .layer = "h",
    .attention_norm = "ln_1",
    .qkv = "attn.c_attn",
    .o = "attn.c_proj",
    .mlp_norm = "ln_2",
    .up = "mlp.c_fc",
    .down = "mlp.c_proj",
};

static const wh_family families[] = {
    {
        .model_type = "gpt2",
        .keys = &gpt2_keys,
        .names = &gpt2_names,
        .layer_norm = true,
        .transposed = true,
        .defaults = {.context = 1024,
                     .mlp_ratio = 4,
                     .epsilon = 1e-5,
                     .activation = "gelu_new",
                     .biases = true,
                     .tied = true},
    },
    {
        .model_type = "llama",
        .keys = &llama_keys,
        .names = &llama_names,
        .rope = WH_ROPE_HALF,
        .defaults = {.context = 2048, .epsilon = 1e-6, .activation = "silu"},
    },
};

wh_status wh_family_find(const wh_config *config, const wh_family **family) {
    const char *model_type = NULL;
    WH_TRY(wh_config_string(config, "model_type", &model_type));
    char rule[512] = "the supported types are";
    for (size_t i = 0; i < WH_COUNT(families); i++) {
        *family = &families[i];
        if (strcmp(model_type, families[i].model_type) == 0) return WH_OK;
        size_t used = strlen(rule);
        snprintf(rule + used, sizeof rule - used, "%s %s", i ? "," : "", families[i].model_type);
    }
    return wh_config_refuse(config, WH_UNSUPPORTED, "model_type", rule);
}
