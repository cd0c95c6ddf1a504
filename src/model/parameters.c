/* Adds up the matrices of each layer, in doubles: they are exact to 2^53, and cannot wrap. */
#include "model/parameters.h"

#include <math.h>
#include <string.h>

#include "model/layouts.h"

typedef struct counter {
    wh_outline *outline;
    const wh_config *text;
    const wh_layout *layout;
    double hidden;
    int layer;
    wh_parameters sum;
    wh_status status; /* of the first failure; the formulas below then go on with ones */
} counter;

/* ---- Reading numbers ---- */

enum { REQUIRED = -1 };

/* The key's number, or this layer's where it holds a list. A default is recorded unless it is 0,
 * which stands for a part that the model lacks. */
static double read_from(counter *c, const wh_config *config, int fallback,
                        const char *const *keys) {
    const char *key = wh_config_spelling(config, keys);
    const json_t *found = wh_config_get(config, key), *entry = json_array_get(found, c->layer);
    if (json_is_integer(entry) && json_integer_value(entry) >= 0) return json_number_value(entry);
    if (!found && fallback == 0) return 0;
    int value = fallback;
    if (c->status == WH_OK)
        c->status =
            wh_outline_int(c->outline, config, key, fallback == REQUIRED, INT32_MAX, &value);
    return c->status == WH_OK ? value : 1;
}

#define NUMBER(c, ...) read_from(c, (c)->text, REQUIRED, WH_KEYS(__VA_ARGS__))
#define NUMBER_OR(c, fallback, ...) read_from(c, (c)->text, (int)(fallback), WH_KEYS(__VA_ARGS__))

static bool is_on(const counter *c, const char *key) {
    return json_is_true(wh_config_get(c->text, key));
}

static bool has_trait(const counter *c, unsigned trait) { return c->layout->traits & trait; }

static int size_default(const counter *c, int size) {
    return size && c->outline->sizes_may_default ? size : REQUIRED;
}

/* The object under a key, or the text model's own where there is none. */
static wh_config section_or_text(const counter *c, const char *key) {
    json_t *object = json_object_get(c->text->object, key);
    return json_is_object(object) ? (wh_config){c->text->path, object} : *c->text;
}

/* ---- Attention and recurrences ---- */

static double latent_attention(counter *c, double heads) {
    const wh_latent_outline *l = &c->outline->latent;
    double queries = heads * (l->nope_dim + l->rope_dim);
    double sum = l->query_rank ? l->query_rank * (c->hidden + queries) : c->hidden * queries;
    sum +=
        c->hidden * (l->kv_rank + l->rope_dim) + l->kv_rank * heads * (l->nope_dim + l->value_dim);
    double index_heads = NUMBER_OR(c, 0, "index_n_heads"),
           index_dim = NUMBER_OR(c, 0, "index_head_dim");
    sum += l->query_rank * index_heads * index_dim + c->hidden * (index_heads + index_dim);
    return sum + (is_on(c, "mla_use_output_gate") ? 2 : 1) * heads * l->value_dim * c->hidden;
}

static double attention(counter *c, const wh_layer_outline *layer) {
    if (layer->latent) return latent_attention(c, layer->heads);
    int query_matrices = has_trait(c, WH_ATTENTION_GATE) ? 2 : 1;
    double width = layer->heads * (query_matrices * layer->head_dim + layer->value_dim);
    bool keys_are_values = is_on(c, "attention_k_eq_v") && !layer->window;
    if (layer->kind == WH_LAYER_CACHED)
        width += layer->kv_heads * (layer->head_dim + (keys_are_values ? 0 : layer->value_dim));
    return c->hidden * width;
}

static double mamba(counter *c) {
    double inner = NUMBER(c, "mamba_expand") * c->hidden, state = NUMBER(c, "mamba_d_state");
    bool automatic = !json_is_number(wh_config_get(c->text, "mamba_dt_rank"));
    double rank = automatic ? ceil(c->hidden / 16) : NUMBER(c, "mamba_dt_rank");
    return inner * (3 * c->hidden + 2 * rank + 3 * state);
}

static double mamba2(counter *c) {
    double heads = NUMBER(c, "mamba_n_heads", "mamba_num_heads");
    double inner = heads * NUMBER_OR(c, 0, "mamba_head_dim");
    if (inner == 0) inner = NUMBER_OR(c, 0, "mamba_d_ssm");
    if (inner == 0) inner = NUMBER(c, "mamba_expand") * c->hidden;
    double state =
        NUMBER(c, "mamba_n_groups", "n_groups") * NUMBER(c, "mamba_d_state", "ssm_state_size");
    return c->hidden * (3 * inner + 2 * state + heads);
}

static double delta_net(counter *c) {
    double keys = NUMBER(c, "linear_num_key_heads") * NUMBER(c, "linear_key_head_dim");
    double heads = NUMBER(c, "linear_num_value_heads");
    return c->hidden * (2 * keys + 3 * heads * NUMBER(c, "linear_value_head_dim") + 2 * heads);
}

static double kimi_delta(counter *c) {
    wh_config linear = section_or_text(c, "linear_attn_config");
    double heads = read_from(c, &linear, REQUIRED, WH_KEYS("linear_num_heads", "num_heads"));
    double dim = read_from(c, &linear, REQUIRED, WH_KEYS("linear_head_dim", "head_dim"));
    double width = heads * dim, low_rank_gate = dim * (c->hidden + width);
    bool full_gate = json_is_true(wh_config_get(&linear, "use_full_rank_gate"));
    return c->hidden * (4 * width + heads) + low_rank_gate +
           (full_gate ? c->hidden * width : low_rank_gate);
}

static double recurrence(counter *c, const wh_layer_outline *typical) {
    switch (c->layout->recurrence) {
    case WH_MAMBA: return mamba(c);
    case WH_MAMBA2: return mamba2(c);
    case WH_DELTA_NET: return delta_net(c);
    case WH_KIMI_DELTA: return kimi_delta(c);
    case WH_LIGHTNING: return 5 * c->hidden * typical->heads * typical->head_dim;
    case WH_SHORT_CONVOLUTION: return 4 * c->hidden * c->hidden;
    case WH_GATED_LRU: {
        double width = NUMBER_OR(c, c->hidden, "lru_width");
        return width * (3 * c->hidden + 2 * width / typical->heads);
    }
    default:
        c->status = WH_FAIL(WH_UNSUPPORTED, "this model_type's recurrent layers are not known");
        return 0;
    }
}

/* ---- MLPs and experts ---- */

static double mlp(const counter *c, double inputs, double width) {
    return (has_trait(c, WH_UNGATED) ? 2 : 3) * inputs * width;
}

static double trimmed_width(counter *c, double width) {
    if (json_is_false(wh_config_get(c->text, "block_auto_adjust_ff_dim"))) return width;
    width = floor(2 * width / 3);
    const json_t *factor = json_object_get(c->text->object, "block_ffn_dim_multiplier");
    if (json_is_null(factor)) return width;
    double multiple = fmax(1, NUMBER_OR(c, 256, "block_multiple_of"));
    return multiple *
           ceil(floor(width * (factor ? fabs(json_number_value(factor)) : 1)) / multiple);
}

static double dense_mlp(counter *c, const wh_layer_outline *layer) {
    const char *const *keys = WH_KEYS("intermediate_size_mlp", "prefix_dense_intermediate_size",
                                      "shared_intermediate_size", "block_ff_dim", "ffn_hidden_size",
                                      "n_inner", "ffn_dim", "dff");
    double width = read_from(c, c->text, 0, keys);
    if (width == 0 && has_trait(c, WH_FOURFOLD) && !wh_config_get(c->text, "intermediate_size")) {
        const json_t *ratio = wh_config_get(
            c->text,
            wh_config_spelling(c->text, WH_KEYS("expansion_ratio", "intermediate_multiple_size")));
        width = floor(c->hidden * (json_number_value(ratio) > 0 ? json_number_value(ratio) : 4));
    }
    if (width == 0)
        width = NUMBER_OR(c, size_default(c, c->layout->mlp_width), "intermediate_size");
    if (has_trait(c, WH_HALVED)) width = floor(width / 2);
    if (has_trait(c, WH_TRIMMED)) width = trimmed_width(c, width);
    if (layer->kind == WH_LAYER_BORROWED && is_on(c, "use_double_wide_mlp")) width *= 2;
    return mlp(c, c->hidden, width);
}

static bool lists_layer(const counter *c, const char *key) {
    const json_t *list = wh_config_get(c->text, key);
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_integer_value(json_array_get(list, i)) == c->layer) return true;
    return false;
}

static bool layer_has_experts(counter *c) {
    const char *listed =
        json_string_value(json_array_get(wh_config_get(c->text, "mlp_layer_types"), c->layer));
    if (listed) return strcmp(listed, "dense") != 0;
    if (wh_config_get(c->text, "moe_layers")) return lists_layer(c, "moe_layers");
    if (c->layout->recurrence == WH_MAMBA)
        return fmod(c->layer, NUMBER_OR(c, 2, "expert_layer_period")) ==
               NUMBER_OR(c, 1, "expert_layer_offset");

    double frequency = NUMBER_OR(c, 0, "moe_layer_freq");
    if (json_is_array(wh_config_get(c->text, "moe_layer_freq"))) return frequency != 0;
    double first = NUMBER_OR(c, c->layout->dense_layers, "first_k_dense_replace",
                             "num_dense_layers", "moe_layer_start_index");
    double step =
        NUMBER_OR(c, 0, "decoder_sparse_step", "moe_layer_interval", "interleave_moe_layer_step");

    const json_t *last = wh_config_get(c->text, "moe_layer_end_index");
    if (json_integer_value(last) > 0 && c->layer > json_integer_value(last)) return false;
    return c->layer >= first && !lists_layer(c, "mlp_only_layers") &&
           fmod(c->layer + 1, fmax(step, 1)) == 0 && fmod(c->layer, fmax(frequency, 1)) == 0;
}

static double expert_count(counter *c) {
    const char *const *keys =
        WH_KEYS("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts");
    if (has_trait(c, WH_EXPERTS_BESIDE) && !is_on(c, "enable_moe_block")) return 0;
    if (!has_trait(c, WH_EXPERTS)) {
        const char *key = wh_config_spelling(c->text, keys);
        if (c->status == WH_OK && json_number_value(wh_config_get(c->text, key)) > 1)
            c->status =
                wh_outline_note(c->outline, "Not counted: experts (%s), which %s does not have.",
                                key, c->outline->known_type);
        return 0;
    }
    wh_config ffn = section_or_text(c, "ffn_config");
    bool stated = wh_config_has(&ffn, wh_config_spelling(&ffn, keys));
    return read_from(c, &ffn, stated ? 0 : REQUIRED, keys);
}

static void add_experts(counter *c, double experts) {
    wh_config ffn = section_or_text(c, "ffn_config");
    double width =
        read_from(c, &ffn, REQUIRED,
                  WH_KEYS("moe_intermediate_size", "ffn_hidden_size", "intermediate_size"));
    double chosen =
        read_from(c, &ffn, REQUIRED,
                  WH_KEYS("num_experts_per_tok", "num_experts_per_token", "experts_per_token",
                          "top_k_experts", "moe_k", "moe_topk", "moe_top_k"));
    double shared = NUMBER_OR(c, 0, "shared_expert_intermediate_size",
                              "moe_shared_expert_intermediate_size", "shared_intermediate_size");
    const char *const *keys = WH_KEYS("n_shared_experts", "num_shared_experts",
                                      "moe_num_shared_experts", "num_shared_expert");
    bool stated = wh_config_has(c->text, wh_config_spelling(c->text, keys));
    if (shared == 0)
        shared = width * read_from(c, c->text, stated ? 0 : c->layout->shared_experts, keys);
    double latent = NUMBER_OR(c, 0, "moe_latent_size", "routed_expert_hidden_size");
    double routed = experts * mlp(c, latent > 0 ? latent : c->hidden, width);
    c->sum.routed += routed;
    c->sum.routed_share = fmin(chosen / experts, 1);
    c->sum.total += routed + mlp(c, c->hidden, shared) + c->hidden * (experts + 2 * latent);
}

static void add_feed_forward(counter *c, const wh_layer_outline *layer) {
    bool one_part = has_trait(c, WH_ONE_PART);
    if (one_part && (layer->recurrent || layer->kind != WH_LAYER_UNCACHED)) return;
    double experts = one_part && !layer->experts ? 0 : expert_count(c);
    bool sparse = experts > 1 && (one_part || layer_has_experts(c));
    if (sparse) add_experts(c, experts);
    if (!sparse || has_trait(c, WH_EXPERTS_BESIDE)) c->sum.total += dense_mlp(c, layer);
}

/* ---- The model ---- */

/* A wrapper and its text model may each carry the key, and then one holds only a default. */
static bool is_tied(counter *c, const wh_config *config) {
    const char *key = wh_config_spelling(c->text, WH_KEYS("tie_word_embeddings", "tie_embedding"));
    const json_t *outer = wh_config_get(config, key), *inner = wh_config_get(c->text, key);
    if (outer || inner) return json_is_true(outer) || json_is_true(inner);
    bool tied = has_trait(c, WH_TIED);
    if (c->status == WH_OK) c->status = wh_outline_assume(c->outline, key, json_boolean(tied));
    return tied;
}

static void add_table(counter *c, double elements) {
    c->sum.total += elements;
    c->sum.looked_up += elements;
}

static void add_embeddings(counter *c, const wh_config *config) {
    double vocabulary = NUMBER_OR(c, 0, "padded_vocab_size");
    if (vocabulary == 0)
        vocabulary = NUMBER_OR(c, size_default(c, c->layout->vocabulary), "vocab_size");
    double width = NUMBER_OR(c, 0, "word_embed_proj_dim");
    if (width == 0) width = c->hidden;
    c->sum.total += vocabulary * width + (width == c->hidden ? 0 : 2 * width * c->hidden);
    if (!is_tied(c, config)) add_table(c, vocabulary * width);
    if (has_trait(c, WH_POSITIONS)) add_table(c, c->outline->context * c->hidden);

    if (has_trait(c, WH_LAYER_INPUTS)) {
        double inputs = c->outline->layer_count * NUMBER_OR(c, 256, "hidden_size_per_layer_input");
        add_table(c, inputs * NUMBER_OR(c, 262144, "vocab_size_per_layer_input"));
        c->sum.total += 3 * inputs * c->hidden;
    }
    if (has_trait(c, WH_ALTERNATING))
        c->sum.total += 2 * c->hidden *
                        ((NUMBER_OR(c, 4, "altup_num_inputs") - 1) * c->hidden +
                         NUMBER_OR(c, 64, "laurel_rank") * c->outline->layer_count);
}

wh_status wh_parameters_count(const wh_config *config, wh_outline *outline,
                              wh_parameters *parameters) {
    counter c = {outline, &outline->text, wh_layout_find(outline->known_type), outline->hidden};
    if (!c.layout) return WH_FAIL(WH_UNSUPPORTED, "the matrices of this model_type are not known");
    WH_TRY(wh_outline_require_hidden(outline));
    const wh_layer_outline *typical = wh_typical_layer(outline);
    add_embeddings(&c, config);
    for (; c.layer < outline->layer_count && c.status == WH_OK; c.layer++) {
        const wh_layer_outline *layer = &outline->layers[c.layer];
        if (layer->kind != WH_LAYER_UNCACHED) c.sum.total += attention(&c, layer);
        if (layer->cross) c.sum.total += attention(&c, typical);
        if (layer->recurrent) c.sum.total += recurrence(&c, typical);
        add_feed_forward(&c, layer);
    }
    WH_TRY(c.status);
    if (!(c.sum.total < 0x1p53))
        return WH_FAIL(WH_INVALID, "%s: the number of parameters overflows 2^53", config->path);
    *parameters = c.sum;
    return WH_OK;
}

double wh_parameters_active(const wh_parameters *p, int tokens) {
    return p->total - p->looked_up - p->routed * pow(1 - p->routed_share, tokens);
}
