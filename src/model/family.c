/* The table of model families. */
#include "model/family.h"

#include <string.h>

#include "base/sizes.h"
#include "model/particulars.h"

/* ---- Spellings in config.json ---- */

static const wh_config_keys gpt2_keys = {
    .vocabulary = "vocab_size",
    .mlp_width = "n_inner",
    .epsilon = "layer_norm_epsilon",
    .activation = "activation_function",
};

static const wh_config_keys starcoder2_keys = {
    .vocabulary = "vocab_size",
    .mlp_width = "intermediate_size",
    .epsilon = "norm_epsilon",
    .activation = "hidden_act",
    .qkv_bias = "use_bias",
    .o_bias = "use_bias",
    .mlp_bias = "use_bias",
};

static const wh_config_keys falcon_keys = {
    .vocabulary = "vocab_size",
    .mlp_width = "ffn_hidden_size",
    .epsilon = "layer_norm_epsilon",
    .activation = "activation",
    .qkv_bias = "bias",
    .o_bias = "bias",
    .mlp_bias = "bias",
};

static const wh_config_keys chatglm_keys = {
    .vocabulary = "padded_vocab_size",
    .mlp_width = "ffn_hidden_size",
    .epsilon = "layernorm_epsilon",
    .qkv_bias = "add_qkv_bias",
    .o_bias = "add_bias_linear",
    .mlp_bias = "add_bias_linear",
};

#define LLAMA_KEYS                                                                                 \
    .vocabulary = "vocab_size", .mlp_width = "intermediate_size", .epsilon = "rms_norm_eps"

static const wh_config_keys glm_keys = {
    LLAMA_KEYS,
    .activation = "hidden_act",
    .qkv_bias = "attention_bias",
};

static const wh_config_keys llama_keys = {
    LLAMA_KEYS,
    .activation = "hidden_act",
    .qkv_bias = "attention_bias",
    .o_bias = "attention_bias",
    .mlp_bias = "mlp_bias",
};

static const wh_config_keys mistral_keys = {
    LLAMA_KEYS,
    .activation = "hidden_act",
};

static const wh_config_keys qwen3_keys = {
    LLAMA_KEYS,
    .activation = "hidden_act",
    .qkv_bias = "attention_bias",
    .o_bias = "attention_bias",
};

static const wh_config_keys gemma3_keys = {
    LLAMA_KEYS,
    .activation = "hidden_activation",
    .qkv_bias = "attention_bias",
    .o_bias = "attention_bias",
};

/* ---- Names of tensors ---- */

static const wh_model_names gpt2_model = {"lm_head", "transformer.", "wte", "wpe", "ln_f", "h"};
static const wh_norm_names gpt2_norms = {.attention = "ln_1", .mlp = "ln_2"};
static const wh_attention_names gpt2_attention = {.qkv = "attn.c_attn", .o = "attn.c_proj"};
static const wh_mlp_names gpt2_mlp = {"mlp.", .up = "c_fc", .down = "c_proj"};

static const wh_model_names falcon_model = {"lm_head", "transformer.", "word_embeddings",
                                            NULL,      "ln_f",         "h"};
static const wh_attention_names falcon_attention = {.qkv = "self_attention.query_key_value",
                                                    .o = "self_attention.dense"};
static const wh_mlp_names falcon_mlp = {"mlp.", .up = "dense_h_to_4h", .down = "dense_4h_to_h"};

static const wh_model_names chatglm_model = {
    .head = "output_layer",
    .prefix = "transformer.",
    .embedding = "embedding.word_embeddings",
    .final_norm = "encoder.final_layernorm",
    .layer = "encoder.layers",
};
static const wh_mlp_names chatglm_mlp = {"mlp.", .gate_up = "dense_h_to_4h",
                                         .down = "dense_4h_to_h"};
static const wh_mlp_names glm_mlp = {"mlp.", .gate_up = "gate_up_proj", .down = "down_proj"};

static const wh_model_names llama_model = {"lm_head", "model.", "embed_tokens",
                                           NULL,      "norm",   "layers"};
static const wh_norm_names llama_norms = {.attention = "input_layernorm",
                                          .mlp = "post_attention_layernorm"};
static const wh_attention_names llama_attention = {
    .q = "self_attn.q_proj",
    .k = "self_attn.k_proj",
    .v = "self_attn.v_proj",
    .o = "self_attn.o_proj",
};
static const wh_mlp_names llama_mlp = {"mlp.", .gate = "gate_proj", .up = "up_proj",
                                       .down = "down_proj"};

static const wh_norm_names qwen3_norms = {
    .attention = "input_layernorm",
    .mlp = "post_attention_layernorm",
    .q = "self_attn.q_norm",
    .k = "self_attn.k_norm",
};

static const wh_norm_names gemma3_norms = {
    .attention = "input_layernorm",
    .mlp = "pre_feedforward_layernorm",
    .attention_output = "post_attention_layernorm",
    .mlp_output = "post_feedforward_layernorm",
    .q = "self_attn.q_norm",
    .k = "self_attn.k_norm",
};

static const wh_attention_names deepseek_attention = {
    .q = "self_attn.q_proj",
    .o = "self_attn.o_proj",
    .kv_down = "self_attn.kv_a_proj_with_mqa",
    .kv_norm = "self_attn.kv_a_layernorm",
    .kv_up = "self_attn.kv_b_proj",
    .q_down = "self_attn.q_a_proj",
    .q_norm = "self_attn.q_a_layernorm",
    .q_up = "self_attn.q_b_proj",
};
static const wh_mlp_names deepseek_mlp = {
    .scope = "mlp.",
    .gate = "gate_proj",
    .up = "up_proj",
    .down = "down_proj",
    .router = "gate",
    .router_bias = "gate.e_score_correction_bias",
    .stacked_gate_up = "experts.gate_up_proj",
    .stacked_down = "experts.down_proj",
    .experts = "experts.",
    .shared_experts = "shared_experts.",
};

/* ---- The families ---- */

/* clang-format off */
static const wh_family families[] = {
    {{"gpt2"}, &gpt2_keys, &gpt2_model, &gpt2_norms, &gpt2_attention, &gpt2_mlp,
     {.layer_norm = true, .qkv_bias = true, .o_bias = true, .mlp_bias = true, .tied = true},
     .transposed = true,
     .defaults = {.epsilon = 1e-5, .activation = "gelu_new", .mlp_ratio = 4}},

    {{"gpt_bigcode"}, &gpt2_keys, &gpt2_model, &gpt2_norms, &gpt2_attention, &gpt2_mlp,
     {.layer_norm = true, .fused_by_group = true,
      .qkv_bias = true, .o_bias = true, .mlp_bias = true, .tied = true},
     .defaults = {.epsilon = 1e-5, .activation = "gelu_pytorch_tanh", .mlp_ratio = 4}},

    {{"starcoder2"}, &starcoder2_keys, &llama_model, &llama_norms, &llama_attention, &gpt2_mlp,
     {.layer_norm = true, .rope = WH_ROPE_HALF,
      .qkv_bias = true, .o_bias = true, .mlp_bias = true, .tied = true},
     .windowed = true,
     .defaults = {.epsilon = 1e-5, .activation = "gelu_pytorch_tanh"},
     .read = wh_read_rope},

    {{"falcon", "RefinedWeb", "RefinedWebModel"},
     &falcon_keys, &falcon_model, &llama_norms, &falcon_attention, &falcon_mlp,
     {.layer_norm = true, .fused_by_group = true, .rope = WH_ROPE_HALF, .tied = true},
     .defaults = {.epsilon = 1e-5, .activation = "gelu", .mlp_ratio = 4},
     .read = wh_read_falcon},

    {{"chatglm"}, &chatglm_keys, &chatglm_model, &llama_norms, &falcon_attention, &chatglm_mlp,
     {.rope = WH_ROPE_INTERLEAVED},
     .rope_fraction = 0.5,
     .defaults = {.epsilon = 1e-5, .activation = "silu"},
     .read = wh_read_chatglm},

    {{"glm"}, &glm_keys, &llama_model, &llama_norms, &llama_attention, &glm_mlp,
     {.rope = WH_ROPE_INTERLEAVED, .qkv_bias = true},
     .rope_fraction = 0.5,
     .defaults = {.epsilon = 1.5625e-7, .activation = "silu"},
     .read = wh_read_rope},

    {{"llama"}, &llama_keys, &llama_model, &llama_norms, &llama_attention, &llama_mlp,
     {.rope = WH_ROPE_HALF},
     .defaults = {.epsilon = 1e-6, .activation = "silu"},
     .read = wh_read_rope},

    {{"mistral"}, &mistral_keys, &llama_model, &llama_norms, &llama_attention, &llama_mlp,
     {.rope = WH_ROPE_HALF},
     .windowed = true,
     .defaults = {.epsilon = 1e-6, .activation = "silu"},
     .read = wh_read_rope},

    {{"qwen2"}, &mistral_keys, &llama_model, &llama_norms, &llama_attention, &llama_mlp,
     {.rope = WH_ROPE_HALF, .qkv_bias = true},
     .windowed = true,
     .defaults = {.epsilon = 1e-6, .activation = "silu"},
     .read = wh_read_rope},

    {{"qwen3"}, &qwen3_keys, &llama_model, &qwen3_norms, &llama_attention, &llama_mlp,
     {.rope = WH_ROPE_HALF},
     .windowed = true,
     .defaults = {.epsilon = 1e-6, .activation = "silu"},
     .read = wh_read_rope},

    {{"gemma"}, &qwen3_keys, &llama_model, &llama_norms, &llama_attention, &llama_mlp,
     {.rope = WH_ROPE_HALF, .tied = true},
     .offset_norms = true, .scaled_embedding = true, .gelu_is_tanh = true,
     .defaults = {.epsilon = 1e-6, .activation = "gelu_pytorch_tanh"},
     .read = wh_read_rope},

    {{"gemma3_text", "gemma3"},
     &gemma3_keys, &llama_model, &gemma3_norms, &llama_attention, &llama_mlp,
     {.rope = WH_ROPE_HALF, .tied = true},
     .windowed = true, .offset_norms = true, .scaled_embedding = true,
     .defaults = {.epsilon = 1e-6, .activation = "gelu_pytorch_tanh",
                  .vocabulary = 262208, .mlp_width = 9216},
     .read = wh_read_gemma3},

    {{"deepseek_v2"}, &llama_keys, &llama_model, &llama_norms, &deepseek_attention, &deepseek_mlp,
     {.rope = WH_ROPE_INTERLEAVED},
     .defaults = {.epsilon = 1e-6, .activation = "silu"},
     .read = wh_read_deepseek_v2},

    {{"deepseek_v3"}, &qwen3_keys, &llama_model, &llama_norms, &deepseek_attention, &deepseek_mlp,
     {.rope = WH_ROPE_INTERLEAVED},
     .defaults = {.epsilon = 1e-6, .activation = "silu"},
     .read = wh_read_deepseek_v3},
};
/* clang-format on */

wh_status wh_family_find(const wh_config *config, const wh_family **family,
                         const char **model_type) {
    const char *wanted = NULL;
    WH_TRY(wh_config_string(config, "model_type", &wanted));
    char rule[512] = "the supported types are";
    for (size_t i = 0; i < WH_COUNT(families); i++) {
        *family = &families[i];
        for (const char *const *type = families[i].model_types; (*model_type = *type); type++) {
            if (strcmp(wanted, *type) == 0) return WH_OK;
            size_t used = strlen(rule);
            snprintf(rule + used, sizeof rule - used, "%s %s", i ? "," : "", *type);
        }
    }
    return wh_config_refuse(config, WH_UNSUPPORTED, "model_type", rule);
}
