/* Reads a model's architecture from config.json, in its family's spellings. */
#include "model/architecture.h"

#include <string.h>

#include "base/sizes.h"
#include "model/rope.h"

enum { MAX_LAYERS = 4096 };

static wh_status read_heads(const wh_config *config, wh_architecture *a) {
    const wh_config_keys *keys = a->family->keys;
    WH_TRY(wh_config_int(config, keys->heads, 1, WH_MAX_HEADS, &a->heads));
    a->kv_heads = a->heads;
    WH_TRY(wh_config_int(config, keys->kv_heads, 1, WH_MAX_HEADS, &a->kv_heads));
    if (a->heads % a->kv_heads != 0)
        return WH_FAIL(WH_CORRUPT, "%s: %s is %d, which does not divide %s, %d", config->path,
                       keys->kv_heads, a->kv_heads, keys->heads, a->heads);

    if (wh_config_get(config, keys->head_dim))
        return wh_config_int(config, keys->head_dim, 1, WH_MAX_DIM, &a->head_dim);
    a->head_dim = a->hidden / a->heads;
    if (a->hidden % a->heads == 0 && a->head_dim <= WH_MAX_DIM) return WH_OK;
    return WH_FAIL(WH_CORRUPT, "%s: %s is %d; it must divide %s, %d, into heads at most %d wide",
                   config->path, keys->heads, a->heads, keys->hidden, a->hidden, WH_MAX_DIM);
}

static wh_status read_sizes(const wh_config *config, wh_architecture *a) {
    const wh_config_keys *keys = a->family->keys;
    WH_TRY(wh_config_int(config, keys->layers, 1, MAX_LAYERS, &a->layers));
    WH_TRY(wh_config_int(config, keys->hidden, 1, WH_MAX_FEATURES, &a->hidden));
    WH_TRY(wh_config_int(config, "vocab_size", 1, WH_MAX_FEATURES, &a->vocabulary));
    a->mlp_width = a->family->defaults.mlp_ratio * a->hidden;
    WH_TRY(wh_config_int(config, keys->mlp_width, 1, WH_MAX_FEATURES / 2, &a->mlp_width));
    a->context = a->family->defaults.context;
    WH_TRY(wh_config_int(config, keys->context, 1, WH_MAX_TOKENS, &a->context));
    return read_heads(config, a);
}

static wh_status read_activation(const wh_config *config, wh_architecture *a) {
    static const struct {
        const char *name;
        wh_activation function;
    } known[] = {
        {"silu", WH_SILU},           {"swish", WH_SILU},
        {"gelu_new", WH_GELU_TANH},  {"gelu_pytorch_tanh", WH_GELU_TANH},
        {"gelu_fast", WH_GELU_TANH}, {"gelu_python_tanh", WH_GELU_TANH},
    };
    const char *key = a->family->keys->activation, *name = a->family->defaults.activation;
    WH_TRY(wh_config_string(config, key, &name));
    for (size_t i = 0; i < WH_COUNT(known); i++) {
        a->activation = known[i].function;
        if (strcmp(name, known[i].name) == 0) return WH_OK;
    }
    return wh_config_refuse(
        config, WH_UNSUPPORTED, key,
        "only \"silu\" and tanh forms of GELU, such as \"gelu_new\", are supported");
}

static wh_status read_options(const wh_config *config, wh_architecture *a) {
    const wh_family *family = a->family;
    double epsilon = family->defaults.epsilon;
    WH_TRY(wh_config_positive(config, family->keys->epsilon, &epsilon));
    a->epsilon = (float)epsilon;

    a->attention_bias = a->mlp_bias = family->defaults.biases;
    WH_TRY(wh_config_bool(config, family->keys->attention_bias, &a->attention_bias));
    WH_TRY(wh_config_bool(config, family->keys->mlp_bias, &a->mlp_bias));
    a->tied = family->defaults.tied;
    WH_TRY(wh_config_bool(config, "tie_word_embeddings", &a->tied));

    const char *type = "";
    WH_TRY(wh_config_string(config, "torch_dtype", &type));
    WH_TRY(wh_config_string(config, "dtype", &type));
    a->declares_f32 = strcmp(type, "float32") == 0;
    return read_activation(config, a);
}

static wh_status refuse_unsupported(const wh_config *config) {
    static const struct {
        const char *key;
        json_type harmless;   /* the one value, besides null, that changes nothing */
        const char *disabler; /* a key that turns the setting off by being false */
    } settings[] = {
        {"quantization_config", JSON_NULL, NULL},
        {"quantization", JSON_NULL, NULL},
        {"per_layer_config", JSON_NULL, NULL},
        {"sliding_window", JSON_NULL, "use_sliding_window"},
        {"attention_chunk_size", JSON_NULL, NULL},
        {"is_causal", JSON_TRUE, NULL},
        {"rope_interleaved", JSON_FALSE, NULL},
        {"add_cross_attention", JSON_FALSE, NULL},
        {"scale_attn_weights", JSON_TRUE, NULL},
        {"scale_attn_by_inverse_layer_idx", JSON_FALSE, NULL},
    };
    for (size_t i = 0; i < WH_COUNT(settings); i++) {
        const json_t *value = wh_config_get(config, settings[i].key);
        const json_t *disabler = wh_config_get(config, settings[i].disabler);
        if (value && json_typeof(value) != settings[i].harmless && !json_is_false(disabler))
            return wh_config_refuse(config, WH_UNSUPPORTED, settings[i].key,
                                    "that is not supported");
    }
    return WH_OK;
}

wh_status wh_architecture_read(const wh_config *config, wh_architecture *architecture) {
    *architecture = (wh_architecture){0};
    WH_TRY(wh_family_find(config, &architecture->family));
    WH_TRY(refuse_unsupported(config));
    WH_TRY(read_sizes(config, architecture));
    WH_TRY(read_options(config, architecture));
    if (architecture->family->rope == WH_ROPE_NONE) return WH_OK;
    return wh_rope_read_frequencies(config, architecture->head_dim, architecture->context,
                                    architecture->frequencies);
}
