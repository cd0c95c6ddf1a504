/* The table of model types. Its numbers are the defaults of transformers' configuration classes. */
#include "model/outline_types.h"

#include <string.h>

#include "base/sizes.h"

#define PATTERN "sliding_window_pattern"
#define INTERVAL "full_attention_interval"
#define ROPE "no_rope_layer_interval"

/* Those without sizes ship their own code, and their configs state what they need. */
// clang-format off
static const wh_model_type types[] = {
    /* name            layers hidden heads  kv  dim  context window  cycle */
    {"afmoe",               32,  2048,  16,  0, 128,   16384,  1024,
     "SSSF", "global_attn_every_n_layers"},
    {"apertus",             32,  4096,  32,  0,   0,   65536,     0},
    {"arcee",               32,  2560,  32,  0,   0,    4096,     0},
    {"aria_text",           32,  4096,  32,  0,   0,    2048,     0},
    {"baichuan",             0,     0,   0,  0,   0,       0,     0},
    {"bailing_hybrid",      42,  2560,  32,  0,   0,  262144,     0, "RRRRRF", "layer_group_size"},
    {"bamba",               32,  4096,  32,  8,   0,  262144,     0, "R"},
    {"biogpt",              24,  1024,  16,  0,   0,    1024,     0, .traits = WH_NO_GROUPS},
    {"bitnet",              30,  2560,  20,  5,   0,    2048,     0},
    {"bloom",                2,    64,   8,  0,   0,       0,     0, .traits = WH_NO_GROUPS},
    {"chameleon",           32,  4096,  32, 32,   0,    4096,     0},
    {"chatglm",              0,     0,   0,  0, 128,    2048,     0},
    {"codegen",             28,  4096,  16,  0,   0,    2048,     0, .traits = WH_NO_GROUPS},
    {"cohere",              40,  8192,  64,  0,   0,    8192,     0},
    {"cohere2",             40,  8192,  64,  0,   0,    8192,  4096, "SSSF", PATTERN},
    {"cohere2_moe",         40,  8192,  64,  0, 128,    8192,  4096, "?"},
    {"ctrl",                48,  1280,  16,  0,   0,     256,     0, .traits = WH_NO_GROUPS},
    {"cwm",                 64,  6144,  48,  8, 128,  131072,  8192, "FSSS"},
    {"dbrx",                24,  2048,  16,  1,   0,    2048,     0},
    {"deci",                 0,     0,   0,  0,   0,       0,     0},
    {"deepseek",             0,     0,   0,  0,   0,       0,     0},
    {"deepseek_v2",         32,  4096,  32,  0,   0,    2048,     0},
    {"deepseek_v3",         61,  7168, 128,  0,   0,    4096,     0},
    {"deepseek_v32",        61,  7168, 128,  0,   0,  163840,     0},
    {"diffllama",           16,  2048,  32,  0,   0,    2048,     0},
    {"doge",                32,  1024,   8,  0,   0,    2048,     0, "S"},
    {"dots1",               62,  4608,  32, 32,   0,    2048,  4096,
     "S", .traits = WH_FULL_FIRST, 62},
    {"emu3_text_model",     32,  4096,  32,  8,   0,    9216,     0},
    {"ernie4_5",            18,  1024,  16,  2, 128,  131072,     0},
    {"ernie4_5_moe",        28,  2560,  20,  4,   0,  131072,     0},
    {"exaone",              32,  4096,  32,  8,   0,    4096,     0},
    {"exaone4",             32,  4096,  32, 32,   0,    2048,  4096, "SSSF", PATTERN},
    {"exaone_moe",          32,  4096,  32, 32,   0,    2048,  4096, "SSSF", PATTERN},
    {"falcon",              32,  4544,  71,  0,   0,    2048,     0, .traits = WH_MULTI_QUERY},
    {"falcon_h1",           32,  4096,  32,  8,   0,    8192,     0, "H"},
    {"flex_olmo",           32,  4096,  32,  0,   0,    4096,     0},
    {"gemma",               28,  3072,  16, 16, 256,    8192,     0},
    {"gemma2",              26,  2304,   8,  4, 256,    8192,  4096, "SF"},
    {"gemma3_text",         26,  2304,   8,  4, 256,  131072,  4096, "SSSSSF", PATTERN, WH_SPARSE},
    {"gemma3n_text",        35,  2048,   8,  2, 256,   32768,   512, "SSSSF", .shared_layers = 15},
    {"gemma4_text",         30,  2304,   8,  4, 256,  131072,   512,
     "SSSSSF", .traits = WH_WIDE_FULL},
    {"gemma4_unified_text", 30,  2304,   8,  4, 256,  262144,  1024,
     "SSSSSF", .traits = WH_WIDE_FULL},
    {"glm",                 40,  4096,  32,  2, 128,  131072,     0},
    {"glm4",                40,  4096,  32,  2, 128,  131072,     0},
    {"glm4_moe",            46,  4096,  96,  8,   0,  131072,     0},
    {"glm4_moe_lite",       47,  2048,  20,  0,   0,  202752,     0},
    {"glm4v_moe_text",      46,  4096,  96,  8,   0,   65536,     0},
    {"glm4v_text",          40,  4096,  32,  2,   0,   32768,     0},
    {"glm_moe_dsa",         78,  6144,  64,  0,   0,  202752,     0},
    {"gpt2",                12,   768,  12,  0,   0,    1024,     0, .traits = WH_NO_GROUPS},
    {"gpt_bigcode",         12,   768,  12,  0,   0,    1024,     0,
     .traits = WH_MULTI_QUERY | WH_NO_GROUPS},
    {"gpt_neo",             24,  2048,  16,  0,   0,    2048,   256,
     "?", .traits = WH_NO_GROUPS | WH_OWN_WINDOW_KEY},
    {"gpt_neox",            44,  6144,  64,  0,   0,    2048,     0, .traits = WH_NO_GROUPS},
    {"gpt_neox_japanese",   32,  2560,  32,  0,   0,    2048,     0, .traits = WH_NO_GROUPS},
    {"gpt_oss",             36,  2880,  64,  8,  64,  131072,   128, "SF"},
    {"gptj",                28,  4096,  16,  0,   0,    2048,     0, .traits = WH_NO_GROUPS},
    {"granite",             32,  4096,  32,  0,   0,    2048,     0},
    {"granite_swa",         24,  2560,  20,  4,   0,    8192,   128, "FSSS"},
    {"granitemoe",          32,  4096,  32,  0,   0,    2048,     0},
    {"granitemoe_swa",      32,  4096,  32,  0,   0,    2048,   128, "FSSS"},
    {"granitemoehybrid",    32,  4096,  32,  0,   0,    2048,     0, "R"},
    {"granitemoeshared",    32,  4096,  32,  0,   0,    2048,     0},
    {"helium",              24,  2560,  20, 20, 128,    4096,     0},
    {"hunyuan_v1_dense",    32,  4096,  32,  0,   0,    2048,     0},
    {"hunyuan_v1_moe",      32,  4096,  32,  0,   0,    2048,     0},
    {"hy_v3",               80,  4096,  64,  8, 128,  131072,     0},
    {"hyperclovax",         32,  4096,  32,  0,   0,    2048,     0},
    {"internlm",             0,     0,   0,  0,   0,       0,     0},
    {"internlm2",            0,     0,   0,  0,   0,       0,     0},
    {"internlm3",           48,  4096,  32,  2, 128,   32768,     0},
    {"jais2",               32,  3328,  26,  0,   0,    8192,     0},
    {"jamba",               32,  4096,  32,  8,   0,  262144,     0, "RRRRFRRR"},
    {"jetmoe",              12,  2048,   0, 16, 128,    4096,     0, .traits = WH_ROUTED_HEADS},
    {"kimi_linear",         27,  2304,  32,  0,   0, 1048576,     0, "R|RRRF"},
    {"laguna",              40,  2048,  48,  8, 128,  131072,   512, "F"},
    {"lfm2",                32,  2560,  32,  8,   0,  128000,     0, "F"},
    {"lfm2_moe",            32,  2048,  32,  8,   0,  128000,     0, "?"},
    {"llama",               32,  4096,  32,  0,   0,    2048,     0},
    {"llama4_text",         48,  5120,  40,  8, 128,  131072,  8192, "CCCF", ROPE, WH_BY_ROPE},
    {"longcat_flash",       28,  6144,  64,  0,   0,  131072,     0, .traits = WH_TWIN_LAYERS},
    {"mellum",              28,  2304,  32,  4, 128,  131072,  1024, "F"},
    {"mimo_v2_flash",       48,  4096,  64,  4, 192,  131072,   129,
     "?", .traits = WH_TWIN_WINDOW_HEADS | WH_OWN_WINDOW_KEY},
    {"minicpm",              0,     0,   0,  0,   0,       0,     0},
    {"minicpm3",            62,  2560,  40,  0,   0,   32768,     0},
    {"minimax",             32,  4096,  32,  8,   0,  131072,     0, "FR"},
    {"minimax_m2",          62,  3072,  48,  8, 128,  196608,     0},
    {"ministral",           32,  4096,  32,  8,   0,  131072,  4096, "S"},
    {"ministral3",          34,  4096,  32,  8, 128,  262144,     0, "S"},
    {"mistral",             32,  4096,  32,  8,   0,  131072,  4096, "S"},
    {"mistral4",            36,  4096,  32,  0,   0, 1048576,     0},
    {"mixtral",             32,  4096,  32,  8,   0,  131072,     0, "S"},
    {"mllama_text_model",   40,  4096,  32,  8,   0,  131072,     0, "FFFXF"},
    {"molmo2_text",         36,  4096,  32,  8, 128,   36864,     0},
    {"mpt",                 24,  2048,  16,  0,   0,    2048,     0},
    {"nanochat",            12,   768,   6,  0,   0,    2048,     0},
    {"nemotron",            32,  6144,  48,  0,   0,    4096,     0},
    {"nemotron-nas",         0,     0,   0,  0,   0,       0,     0},
    {"nemotron_h",           0,  4096,  32,  8, 128,    4096,     0, "?"},
    {"olmo",                32,  4096,  32,  0,   0,    2048,     0},
    {"olmo2",               32,  4096,  32,  0,   0,    2048,     0},
    {"olmo3",               32,  4096,  32,  0,   0,    2048,  4096, "SSSF"},
    {"olmo_hybrid",         32,  3840,  30,  0,   0,   65536,     0, "RRRF"},
    {"olmoe",               16,  2048,  16,  0,   0,    4096,     0},
    {"openelm",              0,     0,   0,  0,   0,       0,     0},
    {"opt",                 12,   768,  12,  0,   0,    2048,     0, .traits = WH_NO_GROUPS},
    {"persimmon",           36,  4096,  64,  0,   0,   16384,     0, .traits = WH_NO_GROUPS},
    {"phi",                 24,  2048,  32,  0,   0,    2048,     0},
    {"phi3",                32,  3072,  32,  0,   0,    4096,     0, "S"},
    {"phi4_multimodal",     32,  3072,  32,  8,   0,  131072,     0, "S"},
    {"phimoe",              32,  4096,  32,  8,   0,  131072,     0, "S"},
    {"qwen",                 0,     0,   0,  0,   0,       0,     0},
    {"qwen2",               32,  4096,  32, 32,   0,   32768,  4096,
     "S", .traits = WH_OPT_IN | WH_FULL_FIRST, 28},
    {"qwen2_5_omni_text",   28,  3584,  28,  4,   0,   32768, 32768,
     "S", .traits = WH_OPT_IN | WH_FULL_FIRST, 28},
    {"qwen2_5_vl_text",     80,  8192,  64,  8,   0,   32768,  4096,
     "S", .traits = WH_OPT_IN | WH_FULL_FIRST, 80},
    {"qwen2_moe",           24,  2048,  16, 16,   0,   32768,  4096,
     "SF", .traits = WH_OPT_IN | WH_FULL_LAST, 28},
    {"qwen2_vl_text",       80,  8192,  64,  8,   0,   32768,  4096,
     "S", .traits = WH_OPT_IN | WH_FULL_FIRST, 80},
    {"qwen3",               32,  4096,  32, 32, 128,   32768,  4096,
     "S", .traits = WH_OPT_IN | WH_FULL_FIRST, 28},
    {"qwen3_5_moe_text",    40,  2048,  16,  2, 256,   32768,     0, "RRRF", INTERVAL},
    {"qwen3_5_text",        32,  4096,  16,  4, 256,   32768,     0, "RRRF", INTERVAL},
    {"qwen3_moe",           24,  2048,  32,  4,   0,   32768,  4096, "S", .traits = WH_OPT_IN},
    {"qwen3_next",          48,  2048,  16,  2, 256,   32768,     0, "RRRF", INTERVAL},
    {"qwen3_omni_moe_text", 28,  2048,  28,  4,   0,   32768,     0, "S"},
    {"qwen3_vl_moe_text",   24,  2048,  16, 16,   0,  128000,     0, "F"},
    {"qwen3_vl_text",       32,  4096,  32, 32, 128,  128000,     0, "F"},
    {"recurrent_gemma",     26,  2560,  10,  0,   0,       0,  2048,
     "RRS", .traits = WH_OWN_WINDOW_KEY},
    {"RefinedWeb",           0,     0,   0,  0,   0,    2048,     0},
    {"RefinedWebModel",      0,     0,   0,  0,   0,    2048,     0},
    {"sarvam_mla",          32,  4096,  64,  0,   0,    4096,     0},
    {"sarvam_moe",          19,  4096,  64,  4,  64,  131072,     0},
    {"seed_oss",            64,  4096,  80,  8, 128,  524288,     0},
    {"smollm3",             36,  2048,  16,  4,   0,   32768,     0,
     "FFFS", ROPE, WH_BY_ROPE | WH_OPT_IN},
    {"solar_open",          48,  4096,  64,  8, 128,  131072,     0},
    {"stablelm",            32,  2560,  32, 32,   0,    4096,     0},
    {"starcoder2",          30,  3072,  24,  2,   0,    4096,     0, "S"},
    {"vaultgemma",          26,  2304,   8,  4, 256,    8192,  4096, "SF"},
    {"xglm",                24,  1024,  16,  0,   0,    2048,     0, .traits = WH_NO_GROUPS},
    {"youtu",               32,  2048,  16,  0,   0,  131072,     0},
    {"zamba",               76,  3712,  16, 16,   0,    4096,     0,
     "RRH|RRRRHR", .traits = WH_WIDE_HEADS},
    {"zamba2",              54,  2560,  32,  0,   0,    4096,     0, "?", .traits = WH_WIDE_HEADS},
};
// clang-format on

static const struct {
    const char *name;
    wh_latent_outline widths;
} latent_types[] = {
    {"bailing_hybrid", {0, 512, 128, 64, 128}},  {"deepseek_v2", {1536, 512, 128, 64, 128}},
    {"deepseek_v3", {1536, 512, 128, 64, 128}},  {"deepseek_v32", {1536, 512, 128, 64, 128}},
    {"glm4_moe_lite", {768, 512, 192, 64, 256}}, {"glm_moe_dsa", {2048, 512, 192, 64, 256}},
    {"kimi_linear", {0, 512, 128, 64, 128}},     {"longcat_flash", {1536, 512, 128, 64, 128}},
    {"minicpm3", {768, 256, 64, 32, 0}},         {"mistral4", {1024, 256, 64, 64, 128}},
    {"sarvam_mla", {0, 512, 128, 64, 128}},      {"youtu", {1536, 512, 128, 64, 128}},
};

/* Other names of a type, and wrappers with the type that their text model has unless it says. */
static const char *const aliases[][2] = {
    {"aya_vision", "cohere2"},
    {"blip-2", "opt"},
    {"cohere2_vision", "cohere2"},
    {"emu3", "emu3_text_model"},
    {"fuyu", "persimmon"},
    {"got_ocr2", "qwen2"},
    {"gpt-sw3", "gpt2"},
    {"idefics2", "mistral"},
    {"idefics3", "llama"},
    {"instructblip", "opt"},
    {"internvl", "qwen2"},
    {"kimi_k2", "deepseek_v3"},
    {"kimi_k25", "deepseek_v3"},
    {"kimi_vl", "deepseek_v3"},
    {"llava", "llama"},
    {"llava_next", "llama"},
    {"llava_onevision", "qwen2"},
    {"mistral3", "mistral"},
    {"mllama", "mllama_text_model"},
    {"paligemma", "gemma"},
    {"phi3_v", "phi3"},
    {"phi4mm", "phi4_multimodal"},
    {"smolvlm", "llama"},
};

/* A wrapper's text model is most often named after it. */
static bool is_named(const wh_model_type *type, const char *name) {
    size_t length = strlen(name);
    if (strncmp(type->name, name, length) != 0) return false;
    return type->name[length] == 0 || strcmp(type->name + length, "_text") == 0;
}

const wh_model_type *wh_model_type_find(const char *name) {
    static const wh_model_type unknown = {0};
    for (size_t i = 0; i < WH_COUNT(aliases); i++)
        if (strcmp(name, aliases[i][0]) == 0) name = aliases[i][1];
    for (size_t i = 0; i < WH_COUNT(types); i++)
        if (is_named(&types[i], name)) return &types[i];
    return &unknown;
}

wh_latent_outline wh_model_type_latent(const wh_model_type *type) {
    for (size_t i = 0; type->name && i < WH_COUNT(latent_types); i++)
        if (strcmp(type->name, latent_types[i].name) == 0) return latent_types[i].widths;
    return (wh_latent_outline){0};
}
