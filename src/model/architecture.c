/* Reads a model's architecture from config.json: its outline, and the rest in its family's
 * spellings. */
#include "model/architecture.h"

#include <string.h>

#include "base/sizes.h"
#include "checkpoint/files.h"

static wh_status refuse_unsupported(const wh_config *config) {
    static const struct {
        const char *key;
        json_type harmless; /* the one value, besides null, that changes nothing */
        const char *rule;   /* NULL: it is just not supported */
    } settings[] = {
        {"quantization_config", JSON_NULL, WH_QUANTIZED_RULE},
        {"quantization", JSON_NULL, WH_QUANTIZED_RULE},
        {"configuration_files", JSON_NULL,
         "copy the newest of those files over config.json, without this key"},
        {"per_layer_config", JSON_NULL},
        {"attention_chunk_size", JSON_NULL},
        {"dual_chunk_attention_config", JSON_NULL},
        {"attn_logit_softcapping", JSON_NULL},
        {"final_logit_softcapping", JSON_NULL},
        {"is_causal", JSON_TRUE},
        {"use_bidirectional_attention", JSON_FALSE},
        {"rope_interleaved", JSON_FALSE},
        {"add_cross_attention", JSON_FALSE},
        {"scale_attn_weights", JSON_TRUE},
        {"scale_attn_by_inverse_layer_idx", JSON_FALSE},
        {"apply_residual_connection_post_layernorm", JSON_FALSE},
        {"post_layer_norm", JSON_TRUE},
        {"interleaved_qkv", JSON_FALSE},
        {"pre_seq_len", JSON_NULL},
        {"position_encoding_2d", JSON_NULL},
    };
    for (size_t i = 0; i < WH_COUNT(settings); i++) {
        const json_t *value = wh_config_get(config, settings[i].key);
        if (value && json_typeof(value) != settings[i].harmless)
            return wh_config_refuse(config, WH_UNSUPPORTED, settings[i].key,
                                    settings[i].rule ? settings[i].rule : "that is not supported");
    }
    return WH_OK;
}

/* ---- From the outline ---- */

static bool same_heads(const wh_layer_outline *a, const wh_layer_outline *b) {
    return a->heads == b->heads && a->kv_heads == b->kv_heads && a->head_dim == b->head_dim &&
           a->value_dim == b->value_dim && a->latent == b->latent;
}

/* An outline can describe more than a family's checkpoints hold. */
static wh_status check_layers(const wh_outline *outline, const wh_architecture *a) {
    const wh_config *config = &outline->text;
    if (outline->layers[0].latent != (a->family->attention->kv_down != NULL))
        return wh_config_refuse(config, WH_UNSUPPORTED, "kv_lora_rank",
                                "DeepSeek's families need it, and the others have none");
    if (!outline->layers[0].latent && outline->layers[0].value_dim != outline->layers[0].head_dim)
        return wh_config_refuse(config, WH_UNSUPPORTED, "v_head_dim",
                                "this family's values are as wide as its keys");
    int window = 0;
    for (int i = 0; i < outline->layer_count; i++) {
        const wh_layer_outline *layer = &outline->layers[i];
        if (layer->window && !a->family->windowed)
            return wh_config_refuse(config, WH_UNSUPPORTED, "sliding_window",
                                    "this family has no window");
        if (!window) window = layer->window;
        if (layer->kind != WH_LAYER_CACHED || layer->chunked || layer->recurrent ||
            !same_heads(layer, outline->layers) || (layer->window && layer->window != window))
            return WH_FAIL(WH_UNSUPPORTED,
                           "%s: layer_types, or a setting like it, gives layer %d a kind of "
                           "attention that %s does not have",
                           config->path, i, a->model_type);
    }
    return WH_OK;
}

static wh_status take_outline(const wh_outline *outline, wh_architecture *a) {
    WH_TRY(wh_outline_require_hidden(outline));
    WH_TRY(check_layers(outline, a));
    const wh_layer_outline *layer = &outline->layers[0];
    a->layers = outline->layer_count;
    a->hidden = outline->hidden;
    a->context = outline->context;
    a->declared_type = outline->type;
    a->latent = outline->latent;
    a->heads = layer->heads;
    a->kv_heads = layer->latent ? layer->heads : layer->kv_heads;
    a->head_dim = layer->latent ? a->latent.nope_dim + a->latent.rope_dim : layer->head_dim;
    a->value_dim = layer->latent ? a->latent.value_dim : layer->value_dim;
    return wh_outline_describe_cache(outline, WH_F32, WH_F32, &a->cache);
}

/* ---- In the family's spellings ---- */

static wh_status read_activation(const wh_config *config, const wh_family *family,
                                 wh_activation *activation) {
    static const struct {
        const char *name;
        wh_activation function;
    } known[] = {
        {"silu", WH_SILU},
        {"swish", WH_SILU},
        {"gelu", WH_GELU},
        {"gelu_python", WH_GELU},
        {"gelu_new", WH_GELU_TANH},
        {"gelu_pytorch_tanh", WH_GELU_TANH},
        {"gelu_fast", WH_GELU_TANH},
        {"gelu_python_tanh", WH_GELU_TANH},
        {"gelu_accurate", WH_GELU_TANH},
    };
    const char *key = family->keys->activation, *name = family->defaults.activation;
    WH_TRY(wh_config_string(config, key, &name));
    if (family->gelu_is_tanh && strcmp(name, "gelu") == 0) name = "gelu_pytorch_tanh";
    for (size_t i = 0; i < WH_COUNT(known); i++) {
        *activation = known[i].function;
        if (strcmp(name, known[i].name) == 0) return WH_OK;
    }
    return wh_config_refuse(
        config, WH_UNSUPPORTED, key,
        "only \"silu\", \"gelu\" and its tanh forms, such as \"gelu_new\", are supported");
}

static wh_status read_mlp(const wh_config *config, wh_architecture *a) {
    const wh_family *family = a->family;
    a->dense_layers = a->layers;
    a->dense = (wh_feed_forward_shape){
        .hidden = a->hidden,
        .width = family->defaults.mlp_width + family->defaults.mlp_ratio * a->hidden,
        .gated = family->mlp->gate || family->mlp->gate_up,
    };
    WH_TRY(wh_config_int(config, family->keys->mlp_width, 1, WH_MAX_FEATURES / 2, &a->dense.width));
    return read_activation(config, family, &a->dense.activation);
}

static wh_status read_options(const wh_config *config, wh_architecture *a) {
    const wh_config_keys *keys = a->family->keys;
    a->vocabulary = a->family->defaults.vocabulary;
    WH_TRY(wh_config_int(config, keys->vocabulary, 1, WH_MAX_FEATURES, &a->vocabulary));
    double epsilon = a->family->defaults.epsilon;
    WH_TRY(wh_config_positive(config, keys->epsilon, &epsilon));
    a->epsilon = (float)epsilon;
    WH_TRY(wh_config_bool(config, keys->qkv_bias, &a->traits.qkv_bias));
    WH_TRY(wh_config_bool(config, keys->o_bias, &a->traits.o_bias));
    return wh_config_bool(config, keys->mlp_bias, &a->traits.mlp_bias);
}

static wh_status read_text_model(const wh_outline *outline, wh_architecture *a) {
    const wh_config *config = &outline->text;
    WH_TRY(refuse_unsupported(config));
    const wh_family *family = a->family;
    if (wh_config_get(config, "model_type"))
        WH_TRY(wh_family_find(config, &family, &(const char *){NULL}));
    if (family != a->family)
        return wh_config_refuse(config, WH_UNSUPPORTED, "model_type",
                                "the text model must be of its checkpoint's own family");
    WH_TRY(take_outline(outline, a));
    WH_TRY(read_options(config, a));
    WH_TRY(read_mlp(config, a));
    if (family->read) WH_TRY(family->read(config, a));
    if (a->traits.rope != WH_ROPE_NONE) a->context = wh_rope_context(config, a->context);
    return WH_OK;
}

static wh_status read_weights_file(const wh_config *config, wh_architecture *a) {
    static const char key[] = "transformers_weights";
    const char *file = NULL;
    if (!wh_config_get(config, key)) return WH_OK;
    WH_TRY(wh_config_string(config, key, &file));
    size_t length = snprintf(a->weights_file, sizeof a->weights_file, "%s", file);
    if (length < sizeof a->weights_file && !strchr(file, '/') &&
        (wh_text_ends_with(file, ".safetensors") ||
         wh_text_ends_with(file, ".safetensors.index.json")))
        return WH_OK;
    return wh_config_refuse(config, WH_UNSUPPORTED, key,
                            "it must name a .safetensors file, or its index, beside the config");
}

wh_status wh_architecture_read(const wh_config *config, wh_architecture *architecture) {
    wh_architecture *a = architecture;
    *a = (wh_architecture){0};
    WH_TRY(wh_family_find(config, &a->family, &a->model_type));
    WH_TRY(refuse_unsupported(config));
    a->traits = a->family->traits;
    a->norms = a->family->norms;
    WH_TRY(wh_config_bool(config, "tie_word_embeddings", &a->traits.tied));
    WH_TRY(read_weights_file(config, a));

    wh_outline outline;
    wh_status status = wh_outline_read(config, &outline);
    if (status == WH_OK) status = read_text_model(&outline, a);
    if (status == WH_OK) status = wh_parameters_count(config, &outline, &a->parameters);
    wh_outline_free(&outline);
    return status;
}

void wh_architecture_free(wh_architecture *architecture) {
    wh_outline_free_cache_desc(&architecture->cache);
}
