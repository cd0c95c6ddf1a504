/* Packs a checkpoint's tensors for the kernels, without ever holding two copies of the model. */
#include "model/weights.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/sizes.h"

typedef struct packer {
    const wh_architecture *architecture;
    wh_type type;
    int threads;
    size_t bytes; /* packed so far */
} packer;

/* Call once a matrix has been copied. */
static void retire(packer *p, const wh_module *module) {
    p->bytes += (size_t)module->part.outputs * module->inputs * wh_type_bytes(p->type);
    wh_module_evict(module);
}

static wh_status copy_vector(packer *p, const void *data, wh_type type, float **vector) {
    if (!data) return WH_OK;
    size_t width = p->architecture->hidden;
    *vector = wh_calloc(width, sizeof **vector, "a norm");
    if (!*vector) return WH_NO_MEMORY;
    p->bytes += width * sizeof **vector;
    return wh_convert(*vector, WH_F32, data, type, width);
}

static wh_status pack_norm(packer *p, const wh_module *module, wh_norm *norm) {
    const wh_architecture *a = p->architecture;
    const wh_weight *from = &module->part.weight;
    *norm = (wh_norm){.width = a->hidden, .centered = a->family->layer_norm, .epsilon = a->epsilon};
    WH_TRY(copy_vector(p, from->data, from->type, &norm->weight));
    return copy_vector(p, from->bias, from->bias_type, &norm->bias);
}

static wh_status pack_linear(packer *p, const wh_module *module, wh_linear **linear) {
    if (!wh_module_exists(module)) return WH_OK;
    WH_TRY(wh_linear_create(&module->part, 1, module->inputs, p->type, p->threads, linear));
    retire(p, module);
    return WH_OK;
}

static wh_status pack_attention(packer *p, const wh_block_tensors *from, wh_layer **layer) {
    const wh_architecture *a = p->architecture;
    wh_layer_desc desc = {
        .hidden = a->hidden,
        .heads = a->heads,
        .kv_heads = a->kv_heads,
        .head_dim = a->head_dim,
        .q = from->q.part.weight,
        .k = from->k.part.weight,
        .v = from->v.part.weight,
        .o = from->o.part.weight,
        .weight_type = p->type,
        .rope = {.style = a->family->rope, .frequencies = a->family->rope ? a->frequencies : NULL},
        .threads = p->threads,
    };
    WH_TRY(wh_layer_create(&desc, layer));
    retire(p, &from->q);
    retire(p, &from->k);
    retire(p, &from->v);
    retire(p, &from->o);
    return WH_OK;
}

static wh_status pack_mlp(packer *p, const wh_block_tensors *from, wh_block *block) {
    WH_TRY(pack_linear(p, &from->down, &block->down));
    if (!wh_module_exists(&from->gate)) return pack_linear(p, &from->up, &block->up);
    wh_linear_part parts[] = {from->gate.part, from->up.part};
    WH_TRY(wh_linear_create(parts, 2, from->up.inputs, p->type, p->threads, &block->up));
    retire(p, &from->gate);
    retire(p, &from->up);
    return WH_OK;
}

/* A tensor is resident twice while it is packed, so the tables, which are the largest, go first. */
static wh_status pack_all(packer *p, const wh_tensors *from, wh_weights *weights) {
    WH_TRY(pack_linear(p, &from->embedding, &weights->embedding));
    WH_TRY(pack_linear(p, &from->head, &weights->head));
    if (!weights->head) weights->head = weights->embedding;
    WH_TRY(pack_linear(p, &from->positions, &weights->positions));
    WH_TRY(pack_norm(p, &from->final_norm, &weights->final_norm));
    for (int layer = 0; layer < weights->layers; layer++) {
        const wh_block_tensors *tensors = &from->blocks[layer];
        wh_block *block = &weights->blocks[layer];
        WH_TRY(pack_norm(p, &tensors->attention_norm, &block->attention_norm));
        WH_TRY(pack_norm(p, &tensors->mlp_norm, &block->mlp_norm));
        WH_TRY(pack_mlp(p, tensors, block));
        WH_TRY(pack_attention(p, tensors, &block->attention));
    }
    weights->bytes = p->bytes;
    return WH_OK;
}

wh_status wh_weights_create(const wh_architecture *architecture, const wh_tensors *tensors,
                            wh_type type, int threads, wh_weights **weights) {
    wh_weights *made =
        wh_calloc(1, sizeof *made + architecture->layers * sizeof *made->blocks, "the layers");
    if (!made) return WH_NO_MEMORY;
    made->layers = architecture->layers;
    wh_status status = pack_all(&(packer){architecture, type, threads, 0}, tensors, made);
    if (status == WH_OK) *weights = made;
    else wh_weights_destroy(made);
    return status;
}

static void free_norm(wh_norm *norm) {
    free(norm->weight);
    free(norm->bias);
}

void wh_weights_destroy(wh_weights *weights) {
    if (!weights) return;
    for (int layer = 0; layer < weights->layers; layer++) {
        wh_block *block = &weights->blocks[layer];
        free_norm(&block->attention_norm);
        free_norm(&block->mlp_norm);
        wh_layer_destroy(block->attention);
        wh_linear_destroy(block->up);
        wh_linear_destroy(block->down);
    }
    free_norm(&weights->final_norm);
    if (weights->head != weights->embedding) wh_linear_destroy(weights->head);
    wh_linear_destroy(weights->embedding);
    wh_linear_destroy(weights->positions);
    free(weights);
}
