/* Finds each of a model's tensors and checks its shape, without copying any. */
#include "model/tensors.h"

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "checkpoint/safetensors.h"
#include "hub/hub.h"

typedef struct label {
    char text[192];
} label;

typedef struct finder {
    const wh_model_config *config;
    wh_tensors *tensors;
    int layer;
    label scope; /* what goes before a module's name */
} finder;

/* more may be NULL, for a module that the family lacks; no tensor has the resulting name. */
static label joined(label start, const char *more) {
    size_t used = strlen(start.text);
    snprintf(start.text + used, sizeof start.text - used, "%s", more ? more : "?");
    return start;
}

static finder within(finder f, const char *scope) {
    f.scope = joined(f.scope, scope);
    return f;
}

static finder within_number(finder f, int number) {
    char scope[16];
    snprintf(scope, sizeof scope, "%d.", number);
    return within(f, scope);
}

static const wh_feed_forward_shape *mlp_shape(const finder *f) {
    return &f->config->layers[f->layer].mlp;
}

static label tensor_name(const finder *f, const char *module, const char *suffix) {
    return joined(joined(f->scope, module), suffix);
}

static bool has(const finder *f, const char *module, const char *suffix) {
    return wh_tensor_source_get(f->tensors->source, tensor_name(f, module, suffix).text);
}

static wh_status find_tensor(const finder *f, const char *module, const char *suffix,
                             const int64_t *shape, int rank, wh_stored_tensor *tensor) {
    label name = tensor_name(f, module, suffix);
    WH_TRY(wh_tensor_source_find(f->tensors->source, name.text, tensor));
    return wh_check_shape(name.text, tensor, shape, rank, "config.json");
}

static wh_status refuse_unexpected(const finder *f, const char *module, const char *suffix) {
    if (!has(f, module, suffix)) return WH_OK;
    return WH_FAIL(WH_CORRUPT, "the checkpoint has a tensor %s, but config.json implies none",
                   tensor_name(f, module, suffix).text);
}

/* ---- Modules ---- */

/* A matrix that is APART has no say in the checkpoint's type. */
enum { PLAIN = 0, BIASED = 1, TRANSPOSED = 2, VECTOR = 4, APART = 8 };

static wh_module module_of(const finder *f, const char *name, const wh_stored_tensor *weight,
                           int outputs, int inputs, int form) {
    wh_type *type = &f->tensors->type;
    if (!(form & (VECTOR | APART))) *type = !*type || *type == weight->type ? weight->type : WH_F32;
    wh_weight view = {
        .data = weight->data,
        .type = weight->type,
        .output_stride = form & TRANSPOSED ? 1 : inputs,
        .input_stride = form & TRANSPOSED ? outputs : 1,
    };
    return (wh_module){{name, view, outputs}, inputs};
}

static wh_stored_tensor shape_of(int outputs, int inputs, int form) {
    bool transposed = form & TRANSPOSED;
    return (wh_stored_tensor){
        .rank = form & VECTOR ? 1 : 2,
        .shape = {transposed ? inputs : outputs, transposed ? outputs : inputs}};
}

/* A module as the checkpoint has it, before the adapter. */
static wh_status find_stored(const finder *f, const char *name, int outputs, int inputs, int form,
                             wh_module *module) {
    wh_stored_tensor due = shape_of(outputs, inputs, form), weight, bias = {0};
    WH_TRY(find_tensor(f, name, ".weight", due.shape, due.rank, &weight));
    WH_TRY(form & BIASED ? find_tensor(f, name, ".bias", (int64_t[]){outputs}, 1, &bias)
                         : refuse_unexpected(f, name, ".bias"));
    *module = module_of(f, name, &weight, outputs, inputs, form);
    module->part.weight.bias = bias.data;
    module->part.weight.bias_type = bias.type;
    return WH_OK;
}

static wh_status adapt(const finder *f, const char *name, int form, wh_module *module) {
    wh_tensors *t = f->tensors;
    if (!t->adapter) return WH_OK;
    wh_weight *weight = &module->part.weight;
    bool biased = weight->bias != NULL;
    wh_stored_tensor shape = shape_of(module->part.outputs, module->inputs, form);
    WH_TRY(wh_adapter_apply(t->adapter, tensor_name(f, name, "").text, &shape, form & TRANSPOSED,
                            weight));
    t->enlarged |= weight->bias && !biased;
    return WH_OK;
}

static wh_status find_module(const finder *f, const char *name, int outputs, int inputs, int form,
                             wh_module *module) {
    if (!name) return WH_OK;
    WH_TRY(find_stored(f, name, outputs, inputs, form, module));
    return adapt(f, name, form, module);
}

static wh_status find_norm(const finder *f, const char *name, int width, wh_module *norm) {
    int form = VECTOR | (f->config->family.layer_norm ? BIASED : PLAIN);
    return find_module(f, name, width, 1, form, norm);
}

static int projection_form(const wh_model_config *c, bool biased) {
    return (c->family.transposed ? TRANSPOSED : PLAIN) | (biased ? BIASED : PLAIN);
}

static wh_module slice(wh_module module, int64_t first, int count) {
    module.part = wh_slice_part(module.part, first, count);
    return module;
}

/* ---- Attention ---- */

static wh_status find_fused_qkv(const finder *f, const wh_layer_desc *a, int form,
                                wh_attention_tensors *t) {
    const wh_model_config *c = f->config;
    int q_width = a->heads * a->head_dim, kv_width = a->kv_heads * a->head_dim;
    wh_module fused;
    WH_TRY(
        find_module(f, c->family.attention->qkv, q_width + 2 * kv_width, c->hidden, form, &fused));
    int groups = c->family.fused_by_group ? a->kv_heads : 1;
    if (groups > 1) t->group_stride = fused.part.outputs / groups;
    t->q = slice(fused, 0, q_width);
    t->k = slice(fused, q_width / groups, kv_width);
    t->v = slice(fused, (q_width + kv_width) / groups, kv_width);
    return WH_OK;
}

/* Only the projections that read the layer's input into a bottleneck can have a bias. */
static wh_status find_latent(const finder *f, const wh_layer_desc *a, int form,
                             wh_attention_tensors *t) {
    const wh_model_config *c = f->config;
    const wh_attention_names *names = c->family.attention;
    const wh_latent_widths *l = &c->latent;
    int q_width = a->heads * a->head_dim, up_width = a->heads * (l->nope_dim + l->value_dim);
    WH_TRY(find_module(f, names->kv_down, l->kv_rank + l->rope_dim, c->hidden, form, &t->kv_down));
    WH_TRY(find_norm(f, names->kv_norm, l->kv_rank, &t->kv_norm));
    WH_TRY(find_module(f, names->kv_up, up_width, l->kv_rank, PLAIN, &t->kv_up));
    if (!l->query_rank) return find_module(f, names->q, q_width, c->hidden, PLAIN, &t->q);
    WH_TRY(find_module(f, names->q_down, l->query_rank, c->hidden, form, &t->q_down));
    WH_TRY(find_norm(f, names->q_norm, l->query_rank, &t->q_down_norm));
    return find_module(f, names->q_up, q_width, l->query_rank, PLAIN, &t->q);
}

static wh_status find_attention(const finder *f, const wh_layer_desc *a, wh_attention_tensors *t) {
    const wh_norm_names *norms = f->config->layers[f->layer].norms;
    const wh_model_config *c = f->config;
    const wh_attention_names *names = c->family.attention;
    int form = projection_form(c, c->family.qkv_bias);
    if (names->kv_down) {
        WH_TRY(find_latent(f, a, form, t));
    } else if (names->qkv) {
        WH_TRY(find_fused_qkv(f, a, form, t));
    } else {
        WH_TRY(find_module(f, names->q, a->heads * a->head_dim, c->hidden, form, &t->q));
        WH_TRY(find_module(f, names->k, a->kv_heads * a->head_dim, c->hidden, form, &t->k));
        WH_TRY(find_module(f, names->v, a->kv_heads * a->value_dim, c->hidden, form, &t->v));
    }
    WH_TRY(find_norm(f, norms->q, a->head_dim, &t->q_norm));
    WH_TRY(find_norm(f, norms->k, a->head_dim, &t->k_norm));
    return find_module(f, names->o, c->hidden, a->heads * a->value_dim,
                       projection_form(c, c->family.o_bias), &t->o);
}

/* ---- MLPs and experts ---- */

static void split_gate_up(wh_module fused, int width, wh_mlp_tensors *t) {
    t->gate = slice(fused, 0, width);
    t->up = slice(fused, width, width);
}

static wh_status find_mlp(const finder *f, int width, bool biased, wh_mlp_tensors *t) {
    const wh_model_config *c = f->config;
    const wh_mlp_names *names = c->family.mlp;
    int form = projection_form(c, biased);
    WH_TRY(find_module(f, names->gate, width, c->hidden, form, &t->gate));
    WH_TRY(find_module(f, names->up, width, c->hidden, form, &t->up));
    if (names->gate_up) {
        WH_TRY(find_module(f, names->gate_up, 2 * width, c->hidden, form, &t->gate));
        split_gate_up(t->gate, width, t);
    }
    return find_module(f, names->down, c->hidden, width, form, &t->down);
}

static wh_status find_stacked_experts(const finder *f, wh_mlp_tensors *experts) {
    const wh_mlp_names *names = f->config->family.mlp;
    const wh_feed_forward_shape *s = mlp_shape(f);
    int count = s->routing.experts, width = s->expert_width, hidden = s->hidden;
    wh_stored_tensor ups, downs;
    WH_TRY(
        find_tensor(f, names->stacked_gate_up, "", (int64_t[]){count, 2 * width, hidden}, 3, &ups));
    WH_TRY(find_tensor(f, names->stacked_down, "", (int64_t[]){count, hidden, width}, 3, &downs));
    wh_module up = module_of(f, names->stacked_gate_up, &ups, 2 * width, hidden, PLAIN);
    wh_module down = module_of(f, names->stacked_down, &downs, hidden, width, PLAIN);
    for (int64_t e = 0; e < count; e++) {
        split_gate_up(slice(up, e * 2 * width, 2 * width), width, &experts[e]);
        experts[e].down = slice(down, e * hidden, hidden);
    }
    return WH_OK;
}

/* transformers stacks the experts as it loads them, so an adapter has one term for them all. */
static wh_status adapt_experts(const finder *f, wh_mlp_tensors *experts) {
    const wh_mlp_names *names = f->config->family.mlp;
    const wh_feed_forward_shape *s = mlp_shape(f);
    wh_adapter *adapter = f->tensors->adapter;
    label ups = tensor_name(f, names->stacked_gate_up, ""),
          downs = tensor_name(f, names->stacked_down, "");
    int count = s->routing.experts, width = s->expert_width;
    for (int e = 0; adapter && e < count; e++) {
        wh_expert_part gate = {ups.text, false, count, 2 * width, s->hidden, e, 0};
        wh_expert_part up = {ups.text, false, count, 2 * width, s->hidden, e, width};
        wh_expert_part down = {downs.text, true, count, s->hidden, width, e, 0};
        WH_TRY(wh_adapter_apply_to_expert(adapter, &gate, &experts[e].gate.part.weight));
        WH_TRY(wh_adapter_apply_to_expert(adapter, &up, &experts[e].up.part.weight));
        WH_TRY(wh_adapter_apply_to_expert(adapter, &down, &experts[e].down.part.weight));
    }
    return WH_OK;
}

static wh_status find_router(const finder *f, wh_block_tensors *t) {
    const wh_mlp_names *names = f->config->family.mlp;
    const wh_feed_forward_shape *s = mlp_shape(f);
    int experts = s->routing.experts;
    WH_TRY(find_module(f, names->router, experts, s->hidden, APART, &t->router));
    if (!s->routing.sigmoid) return refuse_unexpected(f, names->router_bias, "");
    wh_stored_tensor bias;
    WH_TRY(find_tensor(f, names->router_bias, "", (int64_t[]){experts}, 1, &bias));
    t->router_bias = module_of(f, names->router_bias, &bias, experts, 1, VECTOR);
    return WH_OK;
}

static wh_status find_sparse(const finder *f, wh_block_tensors *t) {
    const wh_model_config *c = f->config;
    const wh_mlp_names *names = c->family.mlp;
    const wh_feed_forward_shape *s = mlp_shape(f);
    WH_TRY(find_router(f, t));
    finder shared = within(*f, names->shared_experts);
    if (s->width) WH_TRY(find_mlp(&shared, s->width, c->family.mlp_bias, &t->shared));
    else if (has(&shared, names->down, ".weight")) /* transformers saves empty ones */
        WH_TRY(find_tensor(&shared, names->down, ".weight", (int64_t[]){c->hidden, 0}, 2,
                           &(wh_stored_tensor){0}));

    t->experts = wh_calloc(s->routing.experts, sizeof *t->experts, "the experts");
    if (!t->experts) return WH_NO_MEMORY;
    bool stacked = has(f, names->stacked_gate_up, "");
    if (stacked) WH_TRY(find_stacked_experts(f, t->experts));
    for (int e = 0; !stacked && e < s->routing.experts; e++) {
        finder expert = within_number(within(*f, names->experts), e);
        WH_TRY(find_mlp(&expert, s->expert_width, false, &t->experts[e]));
    }
    return adapt_experts(f, t->experts);
}

/* ---- The model ---- */

static wh_status find_block(const finder *f, wh_block_tensors *t) {
    const wh_model_config *c = f->config;
    const wh_norm_names *norms = c->layers[f->layer].norms;
    wh_layer_desc attention = wh_describe_attention(c, f->layer);
    WH_TRY(find_norm(f, norms->attention, c->hidden, &t->attention_norm));
    WH_TRY(find_attention(f, &attention, &t->attention));
    WH_TRY(find_norm(f, norms->attention_output, c->hidden, &t->attention_output_norm));
    WH_TRY(find_norm(f, norms->mlp, c->hidden, &t->mlp_norm));
    WH_TRY(find_norm(f, norms->mlp_output, c->hidden, &t->mlp_output_norm));
    finder mlp = within(*f, c->family.mlp->scope);
    if (mlp_shape(f)->routing.experts) return find_sparse(&mlp, t);
    return find_mlp(&mlp, mlp_shape(f)->width, c->family.mlp_bias, &t->shared);
}

static bool same_values(const wh_weight_reader *reader, const wh_module *first,
                        const wh_module *second) {
    enum { PIECE = 8192 };
    const wh_weight *a = &first->part.weight, *b = &second->part.weight;
    int64_t total = (int64_t)first->part.outputs * first->inputs * wh_type_bytes(a->type);
    bool same = a->type == b->type && a->bias == b->bias;
    float from_a[PIECE], from_b[PIECE];
    for (int64_t done = 0; same && a->data != b->data && done < total; done += sizeof from_a) {
        size_t bytes = wh_min(sizeof from_a, total - done);
        reader->read(reader->source, (const char *)a->data + done, bytes, from_a);
        reader->read(reader->source, (const char *)b->data + done, bytes, from_b);
        same = memcmp(from_a, from_b, bytes) == 0;
    }
    return same;
}

/* A tied checkpoint may hold either table or both. If the two differ, or if an adapter makes them,
 * both are used, as in transformers. */
static wh_status find_tables(const finder *outer, const finder *f, wh_tensors *t) {
    const wh_model_config *c = f->config;
    const wh_model_names *names = c->family.model;
    bool tied = c->tied, has_head = !tied || has(outer, names->head, ".weight");
    if (has_head)
        WH_TRY(find_stored(outer, names->head, c->vocabulary, c->hidden, PLAIN, &t->head));
    if (tied && has_head && !has(f, names->embedding, ".weight")) t->embedding = t->head;
    else WH_TRY(find_stored(f, names->embedding, c->vocabulary, c->hidden, PLAIN, &t->embedding));
    if (!has_head) t->head = t->embedding;

    bool one_stored = t->head.part.weight.data == t->embedding.part.weight.data;
    WH_TRY(adapt(f, names->embedding, PLAIN, &t->embedding));
    WH_TRY(adapt(outer, names->head, PLAIN, &t->head));
    if (tied && same_values(&t->reader, &t->embedding, &t->head)) t->head = (wh_module){0};
    else t->enlarged |= one_stored;
    return find_module(f, names->positions, c->context, c->hidden, PLAIN, &t->positions);
}

/* The first of the scopes that holds the module, or else the first of all. Beside a vision model,
 * the language model is in a scope of its own, either inside the prefix or around it. */
static finder locate(finder root, const char *module, bool prefixed) {
    static const char text[] = "language_model.";
    const char *prefix = root.config->family.model->prefix;
    finder scopes[] = {within(root, prefixed ? prefix : ""), within(root, prefixed ? "" : prefix),
                       within(root, text), within(within(root, text), prefix),
                       within(within(root, prefix), text)};
    for (size_t i = 0; i < WH_COUNT(scopes); i++)
        if (has(&scopes[i], module, ".weight")) return scopes[i];
    return scopes[0];
}

static wh_status find_all(const wh_model_config *config, wh_tensors *tensors) {
    const wh_model_names *names = config->family.model;
    tensors->blocks = wh_calloc(config->layer_count, sizeof *tensors->blocks, "the layers");
    if (!tensors->blocks) return WH_NO_MEMORY;
    tensors->layers = config->layer_count;

    finder root = {config, tensors};
    finder outer = locate(root, names->head, false), f = locate(root, names->final_norm, true);
    WH_TRY(find_tables(&outer, &f, tensors));
    WH_TRY(find_norm(&f, names->final_norm, config->hidden, &tensors->final_norm));
    finder layers = within(within(f, names->layer), ".");
    for (int layer = 0; layer < tensors->layers; layer++) {
        f = within_number(layers, layer);
        f.layer = layer;
        WH_TRY(find_block(&f, &tensors->blocks[layer]));
    }
    /* DeepSeek-V3 ends with a layer that only drafts further tokens, and has this norm. */
    f = within_number(layers, tensors->layers);
    if (has(&f, "enorm", ".weight")) return WH_OK;
    return refuse_unexpected(&f, config->family.norms->attention, ".weight");
}

/* The state of a model that peft had wrapped, saved whole, has no config for its terms. */
static wh_status refuse_unmerged(const wh_tensor_source *source) {
    const char *name;
    json_t *value;
    json_object_foreach(wh_tensor_source_names(source), name, value) {
        if (strstr(name, ".lora_") && !strstr(name, "vision_tower."))
            return WH_FAIL(WH_CORRUPT,
                           "tensor %s is part of an adapter that was saved among the weights; call "
                           "peft's merge_and_unload, and save the model again",
                           name);
    }
    return WH_OK;
}

static void read_stored(const void *source, const void *address, size_t bytes, void *to) {
    const wh_tensors *t = source;
    if (!t->adapter || !wh_adapter_read(t->adapter, &t->reader, address, bytes, to))
        wh_tensor_source_read(t->source, address, bytes, to);
}

/* On the hub an adapter goes on the base model that it names, as in transformers: the weights
 * beside it there often have it merged in already. In a folder it goes on the folder's weights. */
static wh_status open_files(const wh_model_config *c, wh_checkpoint *checkpoint,
                            const wh_model_desc *downloads, wh_tensors *t) {
    static const char key[] = "base_model_name_or_path";
    WH_TRY(wh_adapter_open(checkpoint, c->family.model->prefix, &t->adapter));
    const char *name = NULL;
    if (t->adapter && wh_checkpoint_hub(checkpoint))
        name = json_string_value(wh_config_get(wh_adapter_config(t->adapter), key));
    if (!name || !*name) return wh_safetensors_open(checkpoint, c->weights_file, &t->source);
    wh_checkpoint *base = NULL;
    wh_model_desc desc = downloads ? *downloads : (wh_model_desc){0};
    wh_status status = wh_checkpoint_open(name, desc.progress, desc.progress_context, &base);
    if (status == WH_OK) {
        wh_checkpoint_allow_downloads(base, downloads != NULL);
        status = wh_safetensors_open(base, NULL, &t->source);
    }
    wh_checkpoint_destroy(base);
    if (status == WH_OK) return WH_OK;
    return WH_FAIL(status, "the adapter of %s needs the weights that its %s names: %s",
                   wh_checkpoint_name(checkpoint), key, wh_last_error());
}

wh_status wh_tensors_open(const wh_model_config *config, wh_checkpoint *checkpoint,
                          const wh_model_desc *downloads, wh_tensors *tensors) {
    *tensors = (wh_tensors){.reader = {read_stored, tensors}};
    if (config->dtype == WH_F32) tensors->type = WH_F32;
    wh_checkpoint_allow_downloads(checkpoint, downloads != NULL);
    wh_status status = open_files(config, checkpoint, downloads, tensors);
    wh_checkpoint_allow_downloads(checkpoint, true);
    WH_TRY(status);
    status = refuse_unmerged(tensors->source);
    if (status == WH_OK) status = find_all(config, tensors);
    if (status == WH_OK && tensors->adapter) status = wh_adapter_check_applied(tensors->adapter);
    if (status != WH_CORRUPT) return status;
    return WH_FAIL(status, "%s: %s", wh_checkpoint_name(checkpoint), wh_last_error());
}

void wh_tensors_close(wh_tensors *tensors) {
    for (int layer = 0; layer < tensors->layers; layer++) free(tensors->blocks[layer].experts);
    free(tensors->blocks);
    wh_buffer_free(&tensors->reader.staging);
    wh_tensor_source_destroy(tensors->source);
    wh_adapter_destroy(tensors->adapter);
}

wh_status wh_tensors_check(const wh_tensors *tensors) {
    WH_TRY(wh_tensor_source_check(tensors->source));
    return tensors->adapter ? wh_tensor_source_check(wh_adapter_source(tensors->adapter)) : WH_OK;
}
