/* Reads the settings that only one family has, and each family's RoPE. */
#include "model/particulars.h"

#include <math.h>
#include <string.h>

static wh_rope_source rope_source(const wh_config *config, const wh_architecture *a, double theta) {
    return (wh_rope_source){.config = config,
                            .theta_key = "rope_theta",
                            .theta = theta,
                            .fraction = a->family->rope_fraction,
                            .head_dim = a->latent.kv_rank ? a->latent.rope_dim : a->head_dim,
                            .context = a->context};
}

static wh_status read_one_rope(const wh_config *config, double theta, wh_architecture *a) {
    wh_rope_source source = rope_source(config, a, theta);
    WH_TRY(wh_rope_find_section(config, &source.section));
    WH_TRY(wh_rope_read(&source, &a->rope[WH_GLOBAL]));
    a->rope[WH_WINDOWED] = a->rope[WH_GLOBAL];
    return WH_OK;
}

wh_status wh_read_rope(const wh_config *config, wh_architecture *a) {
    return read_one_rope(config, 10000, a);
}

/* ---- Falcon ---- */

wh_status wh_read_falcon(const wh_config *config, wh_architecture *a) {
    static const wh_norm_names one_norm = {.attention = "input_layernorm"};
    static const wh_norm_names two_norms = {.attention = "ln_attn", .mlp = "ln_mlp"};
    /* The RefinedWeb types are sequential by default, and mark 40B's layout by n_head_kv. */
    a->traits.parallel = strcmp(a->model_type, "falcon") == 0;
    bool new_layout = wh_config_get(config, "n_head_kv") != NULL;
    WH_TRY(wh_config_bool(config, "parallel_attn", &a->traits.parallel));
    WH_TRY(wh_config_bool(config, "new_decoder_architecture", &new_layout));
    if (new_layout && !a->traits.parallel)
        return wh_config_refuse(config, WH_UNSUPPORTED, "parallel_attn",
                                "with the new decoder architecture it must be true");
    if (a->traits.parallel) {
        int most = new_layout ? 2 : 1, norms = most;
        WH_TRY(wh_config_int(config, "num_ln_in_parallel_attn", 1, most, &norms));
        a->norms = norms == 2 ? &two_norms : &one_norm;
    }
    WH_TRY(wh_config_bool(config, "alibi", &a->traits.alibi));
    if (!a->traits.alibi) return wh_read_rope(config, a);
    a->traits.rope = WH_ROPE_NONE;
    return WH_OK;
}

/* ---- ChatGLM2, ChatGLM3, and GLM-4 as it was first published ---- */

/* rope_ratio multiplies theta, except in ChatGLM2-6B-32K, whose own code divides the positions by
 * it. Only that model's name tells them apart. */
static wh_status read_rope_ratio(const wh_config *config, double *ratio) {
    const char *name = json_string_value(wh_config_get(config, "_name_or_path"));
    WH_TRY(wh_config_positive(config, "rope_ratio", ratio));
    if (*ratio == 1 || !name || !strcasestr(name, "chatglm2")) return WH_OK;
    return wh_config_refuse(config, WH_UNSUPPORTED, "rope_ratio",
                            "ChatGLM2 and ChatGLM3 read that differently. For ChatGLM2's meaning, "
                            "replace it by a linear rope_scaling with that factor");
}

wh_status wh_read_chatglm(const wh_config *config, wh_architecture *a) {
    const json_t *bits = wh_config_get(config, "quantization_bit");
    if (bits && !(json_is_number(bits) && json_number_value(bits) == 0))
        return wh_config_refuse(config, WH_UNSUPPORTED, "quantization_bit", WH_QUANTIZED_RULE);
    bool rms_norm = true, shared_heads = false;
    WH_TRY(wh_config_bool(config, "rmsnorm", &rms_norm));
    WH_TRY(wh_config_bool(config, "multi_query_attention", &shared_heads));
    a->traits.layer_norm = !rms_norm;
    a->traits.fused_by_group = !shared_heads;
    a->traits.qkv_bias |= a->traits.o_bias;
    double ratio = 1;
    WH_TRY(read_rope_ratio(config, &ratio));
    return read_one_rope(config, 10000 * ratio, a);
}

/* ---- Gemma 3 ---- */

/* The global layers' section, with rope_scaling laid over it. */
static wh_status read_global_rope(const wh_config *config, const wh_config *section,
                                  wh_architecture *a) {
    wh_config scaling;
    WH_TRY(wh_config_section(config, "rope_scaling", &scaling));
    json_t *merged = section->object ? json_copy(section->object) : json_object();
    if (wh_config_get(&scaling, "type")) json_object_del(merged, "rope_type");
    wh_rope_source source = rope_source(config, a, 1000000);
    source.section = (wh_config){config->path, merged};
    bool complete = merged && (!scaling.object || json_object_update(merged, scaling.object) == 0);
    wh_status status = complete ? wh_rope_read(&source, &a->rope[WH_GLOBAL])
                                : WH_FAIL(WH_NO_MEMORY, "out of memory for RoPE's settings");
    json_decref(merged);
    return status;
}

wh_status wh_read_gemma3(const wh_config *config, wh_architecture *a) {
    /* A layer's RoPE follows its window, so the windows cannot be turned off. */
    if (wh_config_has(config, "sliding_window"))
        WH_TRY(wh_config_int(config, "sliding_window", 1, WH_MAX_TOKENS, &(int){0}));
    if (json_is_false(wh_config_get(config, "use_sliding_window")))
        return wh_config_refuse(config, WH_UNSUPPORTED, "use_sliding_window",
                                "this family always has windows");
    double scalar = 256;
    WH_TRY(wh_config_positive(config, "query_pre_attn_scalar", &scalar));
    a->scale = (float)(1 / sqrt(scalar));

    wh_config sections, global;
    wh_rope_source local = rope_source(config, a, 10000);
    local.theta_key = "rope_local_base_freq";
    WH_TRY(wh_config_section(config, "rope_parameters", &sections));
    WH_TRY(wh_config_section(&sections, "full_attention", &global));
    WH_TRY(wh_config_section(&sections, "sliding_attention", &local.section));
    if (json_object_size(sections.object) > 0 && !global.object && !local.section.object)
        return wh_config_refuse(config, WH_CORRUPT, "rope_parameters",
                                "it must hold full_attention and sliding_attention");
    WH_TRY(wh_rope_read(&local, &a->rope[WH_WINDOWED]));
    return read_global_rope(config, &global, a);
}

/* ---- DeepSeek ---- */

/* What transformers assumes where config.json is silent. 0: it must be given. */
typedef struct deepseek_defaults {
    int dense_layers, shared_experts, expert_width;
    wh_routing routing;
} deepseek_defaults;

static wh_status require_string(const wh_config *config, const char *key, const char *only) {
    const char *value = only;
    WH_TRY(wh_config_string(config, key, &value));
    if (strcmp(value, only) == 0) return WH_OK;
    char rule[80];
    snprintf(rule, sizeof rule, "this family supports only \"%s\"", only);
    return wh_config_refuse(config, WH_UNSUPPORTED, key, rule);
}

static wh_status read_groups(const wh_config *config, wh_routing *r) {
    WH_TRY(wh_config_int(config, "n_group", 1, r->experts, &r->groups));
    WH_TRY(wh_config_int(config, "topk_group", 1, r->groups, &r->top_groups));
    if (r->experts % r->groups != 0)
        return wh_config_refuse(config, WH_CORRUPT, "n_group", "it must divide n_routed_experts");
    if (r->top_groups < r->groups && r->experts / r->groups < r->group_top_k)
        return wh_config_refuse(config, WH_CORRUPT, "n_group",
                                "a group needs at least two experts");
    return WH_OK;
}

static wh_status read_routing(const wh_config *config, wh_routing *r) {
    WH_TRY(require_string(config, "scoring_func", r->sigmoid ? "sigmoid" : "softmax"));
    WH_TRY(wh_config_int(config, "n_routed_experts", 1, WH_MAX_EXPERTS, &r->experts));
    if (r->group_top_k) WH_TRY(read_groups(config, r));
    int open = r->experts / r->groups * r->top_groups;
    WH_TRY(wh_config_int(config, "num_experts_per_tok", 1, open, &r->chosen));
    WH_TRY(wh_config_bool(config, "norm_topk_prob", &r->normalized));
    /* DeepSeek-V2's own code and transformers disagree on what it means there. */
    if (r->normalized && !r->sigmoid)
        return wh_config_refuse(config, WH_UNSUPPORTED, "norm_topk_prob",
                                "this family supports only false");
    double scale = r->scale;
    WH_TRY(wh_config_positive(config, "routed_scaling_factor", &scale));
    r->scale = (float)scale;
    return WH_OK;
}

static wh_status read_experts(const wh_config *config, deepseek_defaults d, wh_architecture *a) {
    WH_TRY(wh_config_int(config, "first_k_dense_replace", 0, INT32_MAX, &d.dense_layers));
    if (d.dense_layers >= a->layers) return WH_OK;
    const json_t *frequency = wh_config_get(config, "moe_layer_freq");
    if (frequency && json_number_value(frequency) != 1)
        return wh_config_refuse(config, WH_UNSUPPORTED, "moe_layer_freq", "only 1 is supported");
    WH_TRY(read_routing(config, &d.routing));
    WH_TRY(wh_config_int(config, "moe_intermediate_size", 1, WH_MAX_FEATURES / 2, &d.expert_width));
    WH_TRY(wh_config_int(config, "n_shared_experts", 0, WH_MAX_FEATURES / 2 / d.expert_width,
                         &d.shared_experts));
    a->dense_layers = d.dense_layers;
    a->sparse = a->dense;
    a->sparse.width = d.shared_experts * d.expert_width;
    a->sparse.routing = d.routing;
    a->sparse.expert_width = d.expert_width;
    return WH_OK;
}

static wh_status read_deepseek(const wh_config *config, deepseek_defaults d, wh_architecture *a) {
    WH_TRY(read_experts(config, d, a));
    WH_TRY(wh_read_rope(config, a));
    wh_config section;
    double gain = 1;
    WH_TRY(wh_rope_find_section(config, &section));
    if (a->rope[WH_GLOBAL].scaled) WH_TRY(wh_rope_read_score_gain(&section, &gain));
    a->scale = (float)(gain / sqrt(a->head_dim));
    return WH_OK;
}

wh_status wh_read_deepseek_v2(const wh_config *config, wh_architecture *a) {
    deepseek_defaults d = {.shared_experts = 2, .expert_width = 1407, {.experts = 64, .scale = 1}};
    const char *method = "greedy";
    WH_TRY(wh_config_string(config, "topk_method", &method));
    if (strcmp(method, "greedy") == 0) d.routing.groups = d.routing.top_groups = 1;
    else if (strcmp(method, "group_limited_greedy") == 0) d.routing.group_top_k = 1;
    else
        return wh_config_refuse(config, WH_UNSUPPORTED, "topk_method",
                                "this family supports \"greedy\" and \"group_limited_greedy\"");
    return read_deepseek(config, d, a);
}

wh_status wh_read_deepseek_v3(const wh_config *config, wh_architecture *a) {
    static const deepseek_defaults d = {
        .dense_layers = 3,
        .shared_experts = 1,
        .expert_width = 2048,
        .routing = {.experts = 256,
                    .chosen = 8,
                    .groups = 8,
                    .top_groups = 4,
                    .group_top_k = 2,
                    .sigmoid = true,
                    .normalized = true,
                    .scale = 2.5F},
    };
    bool interleaved = true;
    WH_TRY(wh_config_bool(config, "rope_interleave", &interleaved));
    if (!interleaved) a->traits.rope = WH_ROPE_HALF;
    WH_TRY(require_string(config, "topk_method", "noaux_tc"));
    return read_deepseek(config, d, a);
}
