/* Finds each of a model's tensors and checks its shape, without copying any. */
#include "model/tensors.h"

#include <inttypes.h>
#include <string.h>

#include "base/memory.h"
#include "base/sizes.h"

typedef struct finder {
    const wh_architecture *architecture;
    const wh_safetensors *store;
    char scope[64]; /* what goes before a module's name */
    wh_type type;   /* of the matrices so far */
} finder;

typedef struct label {
    char text[192];
} label;

static label tensor_name(const finder *f, const char *module, const char *kind) {
    label name;
    snprintf(name.text, sizeof name.text, "%s%s.%s", f->scope, module, kind);
    return name;
}

static bool has(const finder *f, const char *module, const char *kind) {
    return wh_safetensors_has(f->store, tensor_name(f, module, kind).text);
}

static label format_shape(const int64_t *shape, int rank) {
    label list = {""};
    for (int i = 0; i < rank; i++) {
        size_t used = strlen(list.text);
        snprintf(list.text + used, sizeof list.text - used, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    return list;
}

static wh_status find_tensor(const finder *f, const char *module, const char *kind,
                             const int64_t *shape, int rank, wh_stored_tensor *tensor) {
    label name = tensor_name(f, module, kind);
    WH_TRY(wh_safetensors_find(f->store, name.text, tensor));
    if (tensor->rank == rank && memcmp(tensor->shape, shape, rank * sizeof *shape) == 0)
        return WH_OK;
    return WH_FAIL(WH_CORRUPT, "tensor %s has shape [%s], but config.json implies [%s]", name.text,
                   format_shape(tensor->shape, tensor->rank).text, format_shape(shape, rank).text);
}

static wh_status refuse_unexpected(const finder *f, const char *module, const char *kind) {
    if (!has(f, module, kind)) return WH_OK;
    return WH_FAIL(WH_CORRUPT, "the checkpoint has a tensor %s, but config.json implies none",
                   tensor_name(f, module, kind).text);
}

/* ---- Modules ---- */

enum { PLAIN = 0, BIASED = 1, TRANSPOSED = 2, VECTOR = 4 };

static wh_status find_module(finder *f, const char *name, int outputs, int inputs, int form,
                             wh_module *module) {
    if (!name) return WH_OK;
    bool transposed = form & TRANSPOSED;
    int64_t shape[] = {transposed ? inputs : outputs, transposed ? outputs : inputs};
    wh_stored_tensor weight, bias = {0};
    WH_TRY(find_tensor(f, name, "weight", shape, form & VECTOR ? 1 : 2, &weight));
    WH_TRY(form & BIASED ? find_tensor(f, name, "bias", (int64_t[]){outputs}, 1, &bias)
                         : refuse_unexpected(f, name, "bias"));
    if (!(form & VECTOR)) f->type = !f->type || f->type == weight.type ? weight.type : WH_F32;

    wh_weight view = {
        .data = weight.data,
        .type = weight.type,
        .output_stride = transposed ? 1 : inputs,
        .input_stride = transposed ? outputs : 1,
        .bias = bias.data,
        .bias_type = bias.type,
        .evict = wh_safetensors_evict,
    };
    *module = (wh_module){{name, view, outputs}, inputs, weight};
    return WH_OK;
}

static wh_status find_norm(finder *f, const char *name, wh_module *norm) {
    int form = VECTOR | (f->architecture->family->layer_norm ? BIASED : PLAIN);
    return find_module(f, name, f->architecture->hidden, 1, form, norm);
}

static int projection_form(const wh_architecture *a, bool biased) {
    return (a->family->transposed ? TRANSPOSED : PLAIN) | (biased ? BIASED : PLAIN);
}

/* Outputs first .. first + count - 1 of a fused matrix. */
static wh_module slice(wh_module module, int first, int count) {
    wh_weight *w = &module.part.weight;
    w->data = (const char *)w->data + first * w->output_stride * wh_type_bytes(w->type);
    if (w->bias) w->bias = (const char *)w->bias + (int64_t)first * wh_type_bytes(w->bias_type);
    module.part.outputs = count;
    return module;
}

/* ---- The model ---- */

static wh_status find_attention(finder *f, wh_block_tensors *block) {
    const wh_architecture *a = f->architecture;
    const wh_tensor_names *names = a->family->names;
    int q_width = a->heads * a->head_dim, kv_width = a->kv_heads * a->head_dim;
    int form = projection_form(a, a->attention_bias);
    WH_TRY(find_norm(f, names->attention_norm, &block->attention_norm));
    WH_TRY(find_module(f, names->q, q_width, a->hidden, form, &block->q));
    WH_TRY(find_module(f, names->k, kv_width, a->hidden, form, &block->k));
    WH_TRY(find_module(f, names->v, kv_width, a->hidden, form, &block->v));
    if (names->qkv) {
        wh_module fused;
        WH_TRY(find_module(f, names->qkv, q_width + 2 * kv_width, a->hidden, form, &fused));
        block->q = slice(fused, 0, q_width);
        block->k = slice(fused, q_width, kv_width);
        block->v = slice(fused, q_width + kv_width, kv_width);
    }
    return find_module(f, names->o, a->hidden, q_width, form, &block->o);
}

static wh_status find_mlp(finder *f, wh_block_tensors *block) {
    const wh_architecture *a = f->architecture;
    const wh_tensor_names *names = a->family->names;
    int form = projection_form(a, a->mlp_bias);
    WH_TRY(find_norm(f, names->mlp_norm, &block->mlp_norm));
    WH_TRY(find_module(f, names->gate, a->mlp_width, a->hidden, form, &block->gate));
    WH_TRY(find_module(f, names->up, a->mlp_width, a->hidden, form, &block->up));
    return find_module(f, names->down, a->hidden, a->mlp_width, form, &block->down);
}

/* Compares in pieces, so that neither tensor becomes resident as a whole. */
static bool same_values(const wh_stored_tensor *a, const wh_stored_tensor *b) {
    enum { PIECE = 8 << 20 };
    bool same = a->type == b->type;
    for (size_t done = 0; same && done < a->bytes; done += PIECE) {
        const char *from_a = (const char *)a->data + done, *from_b = (const char *)b->data + done;
        size_t bytes = wh_min(PIECE, (int64_t)(a->bytes - done));
        same = memcmp(from_a, from_b, bytes) == 0;
        wh_safetensors_evict(from_a, bytes);
        wh_safetensors_evict(from_b, bytes);
    }
    return same;
}

/* A tied checkpoint may hold either table or both. If the two differ, both are used, as in
 * transformers. */
static wh_status find_tables(finder *f, const char *prefix, wh_tensors *t) {
    const wh_architecture *a = f->architecture;
    const wh_tensor_names *names = a->family->names;
    f->scope[0] = '\0';
    bool has_head = has(f, names->head, "weight");
    if (has_head || !a->tied)
        WH_TRY(find_module(f, names->head, a->vocabulary, a->hidden, PLAIN, &t->head));

    snprintf(f->scope, sizeof f->scope, "%s", prefix);
    bool only_head = a->tied && has_head && !has(f, names->embedding, "weight");
    if (only_head) t->embedding = t->head;
    else WH_TRY(find_module(f, names->embedding, a->vocabulary, a->hidden, PLAIN, &t->embedding));
    if (only_head || (a->tied && has_head && same_values(&t->embedding.stored, &t->head.stored)))
        t->head = (wh_module){0};
    return find_module(f, names->positions, a->context, a->hidden, PLAIN, &t->positions);
}

wh_status wh_tensors_find(const wh_architecture *architecture, const wh_safetensors *store,
                          wh_tensors *tensors) {
    const wh_tensor_names *names = architecture->family->names;
    *tensors = (wh_tensors){0};
    tensors->blocks = wh_calloc(architecture->layers, sizeof *tensors->blocks, "the layers");
    if (!tensors->blocks) return WH_NO_MEMORY;

    finder f = {.architecture = architecture, .store = store};
    const char *prefix = has(&f, names->final_norm, "weight") ? "" : names->prefix;
    WH_TRY(find_tables(&f, prefix, tensors));
    WH_TRY(find_norm(&f, names->final_norm, &tensors->final_norm));
    for (int layer = 0;; layer++) {
        snprintf(f.scope, sizeof f.scope, "%s%s.%d.", prefix, names->layer, layer);
        if (layer == architecture->layers) break;
        WH_TRY(find_attention(&f, &tensors->blocks[layer]));
        WH_TRY(find_mlp(&f, &tensors->blocks[layer]));
    }
    tensors->type = f.type;
    return refuse_unexpected(&f, names->attention_norm, "weight");
}
