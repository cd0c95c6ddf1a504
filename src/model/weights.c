/* Packs a checkpoint's tensors for the kernels, without ever holding two copies of the model. */
#include "model/weights.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "layer/layer.h"

typedef struct packer {
    const wh_architecture *architecture;
    wh_store store;
    size_t bytes; /* packed so far */
} packer;

static void count_bytes(packer *p, const wh_module *module) {
    p->bytes += (size_t)module->part.outputs * module->inputs * wh_type_bytes(p->store.type);
}

static wh_status pack_norm(packer *p, const wh_module *module, wh_norm *norm) {
    const wh_architecture *a = p->architecture;
    const wh_weight *from = &module->part.weight;
    *norm = (wh_norm){.width = a->hidden, .centered = a->family->layer_norm, .epsilon = a->epsilon};
    p->bytes += (from->bias ? 2 : 1) * sizeof(float) * a->hidden;
    WH_TRY(wh_arena_copy_floats(p->store.arena, from->data, from->type, a->hidden, &norm->weight));
    return wh_arena_copy_floats(p->store.arena, from->bias, from->bias_type, a->hidden,
                                &norm->bias);
}

static wh_status pack_linear(packer *p, const wh_module *module, const wh_linear **linear) {
    if (!wh_module_exists(module)) return WH_OK;
    count_bytes(p, module);
    return wh_linear_create(&p->store, &module->part, 1, module->inputs, linear);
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
        .weight_type = p->store.type,
        .rope = {.style = a->family->rope, .frequencies = a->family->rope ? a->frequencies : NULL},
        .threads = p->store.threads,
    };
    count_bytes(p, &from->q);
    count_bytes(p, &from->k);
    count_bytes(p, &from->v);
    count_bytes(p, &from->o);
    return wh_layer_create_in(p->store.arena, &desc, layer);
}

static wh_status pack_up(packer *p, const wh_block_tensors *from, const wh_linear **linear) {
    if (!wh_module_exists(&from->gate)) return pack_linear(p, &from->up, linear);
    wh_linear_part parts[] = {from->gate.part, from->up.part};
    count_bytes(p, &from->gate);
    count_bytes(p, &from->up);
    return wh_linear_create(&p->store, parts, 2, from->up.inputs, linear);
}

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
        WH_TRY(pack_attention(p, tensors, &block->attention));
        WH_TRY(pack_up(p, tensors, &block->up));
        WH_TRY(pack_linear(p, &tensors->down, &block->down));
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
    packer p = {architecture, {&made->arena, type, threads}, 0};
    wh_status status = pack_all(&p, tensors, made);
    if (status == WH_OK) *weights = made;
    else wh_weights_destroy(made);
    return status;
}

void wh_weights_destroy(wh_weights *weights) {
    if (weights) wh_arena_free(&weights->arena);
    free(weights);
}
