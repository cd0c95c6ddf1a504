/* Packs a checkpoint's tensors for the kernels, without ever holding two copies of the model. */
#include "model/model.h"

#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "nn/layer.h"

typedef struct packer {
    const wh_model_config *config;
    wh_store store;
    size_t bytes;                /* of the vectors so far; the arena counts the matrices */
    wh_parameters *matrix_bytes; /* of which the arena knows only the total */
} packer;

/* Stacks modules[count] into one matrix. */
static wh_status pack_linear(packer *p, const wh_module *modules, int count, wh_type type,
                             const wh_linear **linear) {
    if (!wh_module_exists(modules)) return WH_OK;
    wh_linear_part parts[2];
    for (int i = 0; i < count; i++) parts[i] = modules[i].part;
    wh_store store = p->store;
    store.type = type;
    return wh_linear_create(&store, parts, count, modules->inputs, linear);
}

static wh_status pack_table(packer *p, const wh_module *module, wh_matrix_role role,
                            const wh_linear **table) {
    double before = p->store.arena->weight_bytes;
    WH_TRY(pack_linear(p, module, 1, wh_table_type(p->store.type), table));
    if (role == WH_LOOKED_UP) p->matrix_bytes->looked_up += p->store.arena->weight_bytes - before;
    return WH_OK;
}

/* Leaves *floats alone if data is NULL. */
static wh_status copy_floats(packer *p, const void *data, wh_type type, int count, float **floats) {
    if (!data) return WH_OK;
    p->bytes += count * sizeof **floats;
    *floats = wh_arena_take(p->store.arena, count * sizeof **floats, "a vector of weights");
    return *floats ? wh_read_floats(p->store.reader, data, type, count, *floats) : WH_NO_MEMORY;
}

static wh_status pack_norm(packer *p, const wh_module *module, wh_norm *norm) {
    const wh_model_config *c = p->config;
    const wh_weight *from = &module->part.weight;
    *norm =
        (wh_norm){module->part.outputs, c->family.layer_norm, .epsilon = (float)c->family.epsilon};
    WH_TRY(copy_floats(p, from->data, from->type, norm->width, &norm->weight));
    for (int i = 0; c->family.offset_norms && norm->weight && i < norm->width; i++)
        norm->weight[i] += 1;
    return copy_floats(p, from->bias, from->bias_type, norm->width, &norm->bias);
}

static wh_status copy_vector(packer *p, const wh_module *module, float **floats) {
    const wh_weight *from = &module->part.weight;
    return copy_floats(p, from->data, from->type, module->part.outputs * module->inputs, floats);
}

/* Its norm keeps the layer's default epsilon, whatever the config's is, as in transformers. */
static wh_status describe_low_rank(packer *p, const wh_module *down, const wh_module *norm,
                                   wh_low_rank *low_rank) {
    float *gains = NULL;
    WH_TRY(copy_vector(p, norm, &gains));
    *low_rank = (wh_low_rank){norm->part.outputs, down->part.weight, gains, WH_F32};
    return WH_OK;
}

/* Like a router's, its heads' weights are never rounded. Its norm is a LayerNorm, with an epsilon
 * of its own. */
static wh_status pack_indexer(packer *p, const wh_attention_tensors *from, wh_indexer *indexer) {
    WH_TRY(pack_norm(p, &from->indexer.key_norm, &indexer->key_norm));
    indexer->key_norm.centered = true;
    indexer->key_norm.epsilon = 1e-6F;
    WH_TRY(pack_linear(p, &from->indexer.key, 1, p->store.type, &indexer->key));
    WH_TRY(pack_linear(p, &from->indexer.queries, 1, p->store.type, &indexer->queries));
    return pack_linear(p, &from->indexer.weights, 1, WH_F32, &indexer->weights);
}

static wh_status describe_options(packer *p, const wh_attention_tensors *from, int index,
                                  wh_layer_options *options) {
    const wh_model_config *c = p->config;
    const wh_layer_config *layer = &c->layers[index];
    *options = (wh_layer_options){.borrows = layer->cache == WH_BORROWED_CACHE,
                                  .whole_norms = c->family.whole_norms,
                                  .keys_are_values = layer->keys_are_values,
                                  .query_growth = c->query_growth,
                                  .indexer_shape = c->indexer};
    if (c->indexer.heads) WH_TRY(pack_indexer(p, from, &options->indexer));
    if (!c->family.value_norm) return WH_OK;
    float *ones = wh_arena_take(p->store.arena, layer->value_dim * sizeof *ones, "a norm");
    if (!ones) return WH_NO_MEMORY;
    for (int i = 0; i < layer->value_dim; i++) ones[i] = 1;
    options->value_norm = (wh_norm){layer->value_dim, false, (float)c->family.epsilon, ones};
    return WH_OK;
}

static wh_status pack_attention(packer *p, const wh_attention_tensors *from, int index,
                                wh_layer **layer) {
    wh_norm q_norm, k_norm;
    WH_TRY(pack_norm(p, &from->q_norm, &q_norm));
    WH_TRY(pack_norm(p, &from->k_norm, &k_norm));
    wh_latent latent = {.kv_up = from->kv_up.part.weight};
    WH_TRY(describe_low_rank(p, &from->kv_down, &from->kv_norm, &latent.kv));
    WH_TRY(describe_low_rank(p, &from->q_down, &from->q_down_norm, &latent.q));
    float *sinks = NULL;
    WH_TRY(copy_vector(p, &from->sinks, &sinks));
    wh_layer_options options;
    WH_TRY(describe_options(p, from, index, &options));
    wh_layer_desc desc = wh_describe_attention(p->config, index);
    desc.sinks = sinks;
    desc.weight_type = p->store.type;
    desc.q = from->q.part.weight;
    desc.k = from->k.part.weight;
    desc.v = from->v.part.weight;
    desc.o = from->o.part.weight;
    desc.latent = latent.kv.rank ? &latent : NULL;
    desc.q_norm = q_norm.weight;
    desc.k_norm = k_norm.weight;
    desc.group_stride = from->group_stride;
    return wh_layer_create_in(&p->store, &desc, &options, layer);
}

static wh_status pack_mlp(packer *p, const wh_mlp_tensors *from, wh_mlp *mlp) {
    wh_module pair[] = {from->gate, from->up};
    bool gated = wh_module_exists(&from->gate);
    WH_TRY(pack_linear(p, gated ? pair : &from->up, gated ? 2 : 1, p->store.type, &mlp->up));
    return pack_linear(p, &from->down, 1, p->store.type, &mlp->down);
}

static wh_status pack_experts(packer *p, const wh_block_tensors *from, wh_feed_forward *f) {
    int experts = f->shape.routing.experts;
    /* A small error in a router's scores can choose another expert, so it is never rounded. */
    WH_TRY(pack_linear(p, &from->router, 1, WH_F32, &f->router));
    WH_TRY(copy_vector(p, &from->router_bias, &f->router_bias));
    WH_TRY(copy_vector(p, &from->expert_scales, &f->expert_scales));
    WH_TRY(copy_vector(p, &from->shared_gate, &f->shared_gate));
    f->experts = wh_arena_take(p->store.arena, experts * sizeof *f->experts, "the experts");
    if (!f->experts) return WH_NO_MEMORY;
    double before = p->store.arena->weight_bytes;
    for (int e = 0; e < experts; e++) WH_TRY(pack_mlp(p, &from->experts[e], &f->experts[e]));
    p->matrix_bytes->routed += p->store.arena->weight_bytes - before;
    return WH_OK;
}

/* Moves the experts of the block's shape to a feed-forward part of their own. */
static wh_status pack_experts_beside(packer *p, const wh_block_tensors *from,
                                     wh_block_weights *block) {
    wh_feed_forward *f = &block->experts;
    f->shape = block->feed_forward.shape;
    f->shape.width = 0;
    block->feed_forward.shape.routing = (wh_routing){0};
    WH_TRY(pack_norm(p, &from->shared_output_norm, &block->shared_output_norm));
    WH_TRY(pack_norm(p, &from->experts_output_norm, &block->experts_output_norm));
    WH_TRY(pack_norm(p, &from->experts_norm, &f->experts_norm));
    WH_TRY(pack_norm(p, &from->router_norm, &f->router_norm));
    float root = sqrtf((float)f->shape.hidden);
    for (int i = 0; i < f->shape.hidden; i++) f->router_norm.weight[i] /= root;
    return pack_experts(p, from, f);
}

static wh_status pack_layer_input(packer *p, const wh_block_tensors *from,
                                  wh_block_weights *block) {
    float *scalar = NULL;
    WH_TRY(copy_vector(p, &from->scalar, &scalar));
    block->scalar = scalar ? *scalar : 1;
    WH_TRY(pack_linear(p, &from->input.gate, 1, p->store.type, &block->input.gate));
    WH_TRY(pack_linear(p, &from->input.output, 1, p->store.type, &block->input.output));
    return pack_norm(p, &from->input.output_norm, &block->input.output_norm);
}

/* The projection's outputs are divided by sqrt(hidden) before their norm, which is the same as a
 * larger epsilon. */
static wh_status pack_input_tables(packer *p, const wh_tensors *from, wh_weights *weights) {
    WH_TRY(pack_table(p, &from->layer_inputs.table, WH_LOOKED_UP, &weights->layer_inputs.table));
    WH_TRY(pack_linear(p, &from->layer_inputs.projection, 1, p->store.type,
                       &weights->layer_inputs.projection));
    WH_TRY(pack_norm(p, &from->layer_inputs.norm, &weights->layer_inputs.norm));
    weights->layer_inputs.norm.epsilon *= (float)p->config->hidden;
    return WH_OK;
}

/* In the order of their use, by which a pass reads ahead. */
static wh_status pack_block(packer *p, const wh_block_tensors *from, int index,
                            wh_block_weights *block) {
    WH_TRY(pack_norm(p, &from->attention_norm, &block->attention_norm));
    WH_TRY(pack_norm(p, &from->attention_output_norm, &block->attention_output_norm));
    WH_TRY(pack_norm(p, &from->mlp_norm, &block->mlp_norm));
    WH_TRY(pack_norm(p, &from->mlp_output_norm, &block->mlp_output_norm));
    WH_TRY(pack_attention(p, &from->attention, index, &block->attention));
    wh_feed_forward *f = &block->feed_forward;
    f->shape = p->config->layers[index].mlp;
    bool beside = wh_module_exists(&from->experts_norm);
    if (f->shape.routing.experts && !beside) WH_TRY(pack_experts(p, from, f));
    WH_TRY(pack_mlp(p, &from->shared, &f->shared));
    if (beside) WH_TRY(pack_experts_beside(p, from, block));
    return pack_layer_input(p, from, block);
}

static wh_status pack_all(packer *p, const wh_tensors *from, wh_weights *weights) {
    bool tied = !wh_module_exists(&from->head);
    WH_TRY(pack_table(p, &from->embedding, tied ? WH_HEAD : WH_LOOKED_UP, &weights->embedding));
    WH_TRY(pack_table(p, &from->head, WH_HEAD, &weights->head));
    if (tied) weights->head = weights->embedding;
    WH_TRY(pack_table(p, &from->positions, WH_LOOKED_UP, &weights->positions));
    WH_TRY(pack_norm(p, &from->final_norm, &weights->final_norm));
    WH_TRY(pack_input_tables(p, from, weights));
    for (int layer = 0; layer < weights->layers; layer++) {
        WH_TRY(pack_block(p, &from->blocks[layer], layer, &weights->blocks[layer]));
        WH_TRY(wh_tensors_check(from));
    }
    weights->matrix_bytes.total = weights->arena.weight_bytes;
    weights->matrix_bytes.routed_share = p->config->parameters.routed_share;
    weights->bytes = p->bytes + (size_t)weights->arena.weight_bytes;
    return WH_OK;
}

wh_status wh_weights_create(const wh_model_config *config, wh_tensors *tensors, wh_store store,
                            wh_weights **weights) {
    wh_weights *made =
        wh_calloc(1, sizeof *made + config->layer_count * sizeof *made->blocks, "the layers");
    if (!made) return WH_NO_MEMORY;
    made->layers = config->layer_count;
    store.arena = &made->arena;
    store.reader = &tensors->reader;
    packer p = {config, store, 0, &made->matrix_bytes};
    wh_status status = pack_all(&p, tensors, made);
    if (status == WH_OK) *weights = made;
    else wh_weights_destroy(made);
    return status;
}

void wh_weights_destroy(wh_weights *weights) {
    if (weights) wh_arena_free(&weights->arena);
    free(weights);
}
