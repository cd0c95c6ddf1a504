/* The table of weight layouts. */
#include "model/layouts.h"

#include "base/sizes.h"
#include "checkpoint/config.h"

#define GPT (WH_UNGATED | WH_FOURFOLD)

static const wh_layout layouts[] = {
    /* Dense */
    {WH_KEYS("llama"), .vocabulary = 32000, .mlp_width = 11008},
    {WH_KEYS("mistral"), .vocabulary = 32000, .mlp_width = 14336},
    {WH_KEYS("qwen2", "qwen3"), .vocabulary = 151936, .mlp_width = 22016},
    {WH_KEYS("gemma"), WH_TIED, .vocabulary = 256000, .mlp_width = 24576},
    {WH_KEYS("gemma2"), WH_TIED, .vocabulary = 256000, .mlp_width = 9216},
    {WH_KEYS("gemma3_text"), WH_TIED, .vocabulary = 262208, .mlp_width = 9216},
    {WH_KEYS("cohere", "cohere2"), WH_TIED, .vocabulary = 256000, .mlp_width = 22528},
    {WH_KEYS("bitnet", "chatglm", "cwm", "diffllama", "exaone", "exaone4", "glm", "glm4",
             "glm4v_text", "granite", "helium", "hunyuan_v1_dense", "hyperclovax", "internlm3",
             "ministral", "ministral3", "mllama_text_model", "olmo", "olmo2", "olmo3", "phi3",
             "qwen2_5_omni_text", "qwen2_5_vl_text", "qwen2_vl_text", "qwen3_vl_text", "seed_oss",
             "stablelm")},
    {WH_KEYS("ernie4_5", "granite_swa", "minicpm3", "smollm3", "vaultgemma", "youtu",
             "gemma4_unified_text"),
     WH_TIED},
    {WH_KEYS("baichuan", "internlm", "internlm2")},
    {WH_KEYS("minicpm"), WH_TIED},
    {WH_KEYS("qwen"), WH_HALVED},
    {WH_KEYS("gemma3n_text"), WH_TIED | WH_LAYER_INPUTS | WH_ALTERNATING},
    {WH_KEYS("apertus", "arcee", "gpt_neox", "jais2", "nanochat", "nemotron", "persimmon", "phi"),
     WH_UNGATED},
    {WH_KEYS("ctrl", "starcoder2", "xglm"), WH_UNGATED | WH_TIED},
    {WH_KEYS("biogpt", "opt"), WH_UNGATED | WH_TIED | WH_POSITIONS},
    {WH_KEYS("codegen", "gptj"), GPT},
    {WH_KEYS("bloom", "falcon", "gpt_neox_japanese", "mpt", "RefinedWeb", "RefinedWebModel"),
     GPT | WH_TIED},
    {WH_KEYS("gpt2", "gpt_bigcode", "gpt_neo"), GPT | WH_TIED | WH_POSITIONS},

    /* With experts */
    {WH_KEYS("dbrx", "deepseek", "dots1", "flex_olmo", "gpt_oss", "granitemoe", "granitemoe_swa",
             "granitemoeshared", "mellum", "minimax_m2", "mixtral", "olmoe", "phimoe", "qwen2_moe",
             "qwen3_moe"),
     WH_EXPERTS},
    {WH_KEYS("cohere2_moe", "qwen3_vl_moe_text"), WH_EXPERTS | WH_TIED},
    {WH_KEYS("hunyuan_v1_moe", "llama4_text", "mistral4", "solar_open"), WH_EXPERTS,
     .shared_experts = 1},
    {WH_KEYS("aria_text", "deepseek_v2"), WH_EXPERTS, .shared_experts = 2},
    {WH_KEYS("deepseek_v3", "deepseek_v32", "glm_moe_dsa"), WH_EXPERTS, .dense_layers = 3,
     .shared_experts = 1},
    {WH_KEYS("exaone_moe", "glm4_moe", "glm4_moe_lite", "glm4v_moe_text", "hy_v3", "sarvam_mla",
             "sarvam_moe"),
     WH_EXPERTS, .dense_layers = 1, .shared_experts = 1},
    {WH_KEYS("laguna", "mimo_v2_flash"), WH_EXPERTS, .dense_layers = 1},
    {WH_KEYS("afmoe"), WH_EXPERTS | WH_ATTENTION_GATE, .dense_layers = 1, .shared_experts = 2},
    {WH_KEYS("ernie4_5_moe"), WH_EXPERTS | WH_TIED, .dense_layers = 1, .shared_experts = 2},
    {WH_KEYS("gemma4_text"), WH_TIED | WH_LAYER_INPUTS | WH_EXPERTS | WH_EXPERTS_BESIDE},

    /* With recurrent layers */
    {WH_KEYS("jamba"), WH_EXPERTS, WH_MAMBA},
    {WH_KEYS("bamba", "falcon_h1"), 0, WH_MAMBA2},
    {WH_KEYS("granitemoehybrid"), WH_EXPERTS, WH_MAMBA2},
    {WH_KEYS("nemotron_h"), WH_EXPERTS | WH_UNGATED | WH_ONE_PART, WH_MAMBA2},
    {WH_KEYS("olmo_hybrid"), 0, WH_DELTA_NET},
    {WH_KEYS("qwen3_5_text"), WH_ATTENTION_GATE, WH_DELTA_NET},
    {WH_KEYS("qwen3_5_moe_text", "qwen3_next"), WH_EXPERTS | WH_ATTENTION_GATE, WH_DELTA_NET},
    {WH_KEYS("kimi_linear"), WH_EXPERTS, WH_KIMI_DELTA, .dense_layers = 1, .shared_experts = 1},
    {WH_KEYS("minimax"), WH_EXPERTS, WH_LIGHTNING},
    {WH_KEYS("lfm2"), WH_TIED | WH_TRIMMED, WH_SHORT_CONVOLUTION},
    {WH_KEYS("lfm2_moe"), WH_TIED | WH_EXPERTS, WH_SHORT_CONVOLUTION, .dense_layers = 2},
    {WH_KEYS("recurrent_gemma"), WH_TIED | WH_HALVED, WH_GATED_LRU},
};

const wh_layout *wh_layout_find(const char *type) {
    for (size_t i = 0; i < WH_COUNT(layouts); i++)
        if (wh_is_among(type, layouts[i].types)) return &layouts[i];
    return NULL;
}
