/* What a wh_model holds, and the parts of loading and running one. */
#ifndef WH_MODEL_MODEL_H
#define WH_MODEL_MODEL_H

#include "model/generation.h"
#include "model/tensors.h"
#include "tokenizer/config.h"
#include "writehead/model.h"
#include "writehead/snapshot.h"

/* A norm that the family lacks has no weight. */
typedef struct wh_block_weights {
    wh_norm attention_norm, attention_output_norm, mlp_norm, mlp_output_norm;
    wh_layer *attention;
    wh_feed_forward feed_forward;

    /* Gemma 4's experts read the residual, beside an MLP that has none. */
    wh_feed_forward experts;
    wh_norm shared_output_norm, experts_output_norm;
    /* Then the layer adds output_norm(output (f(gate x) * its per-layer embedding)). */
    struct {
        const wh_linear *gate, *output; /* NULL without per-layer embeddings */
        wh_norm output_norm;
    } input;
    float scalar; /* multiplies the residual at the end */
} wh_block_weights;

typedef struct wh_weights {
    wh_arena arena;             /* holds every matrix, layer and norm */
    const wh_linear *embedding; /* [vocabulary][hidden] */
    const wh_linear *positions; /* [context][hidden], or NULL */
    const wh_linear *head;      /* [vocabulary][hidden]; it is the embedding if they are tied */
    wh_norm final_norm;
    /* A token's per-layer embeddings are (sqrt(width) table[token] + norm(projection x)) / sqrt(2),
     * where x is its usual embedding, and the norm is of each layer's part. */
    struct {
        const wh_linear *table;      /* [vocabulary][layers * width], or NULL */
        const wh_linear *projection; /* [layers * width][hidden] */
        wh_norm norm;
    } layer_inputs;
    size_t bytes;
    wh_parameters matrix_bytes; /* by part, since the parts may differ in type */
    int layers;
    wh_block_weights blocks[];
} wh_weights;

/* Copies the tensors as the store says, but into an arena of their own. */
wh_status wh_weights_create(const wh_model_config *c, wh_tensors *tensors, wh_store store,
                            wh_weights **weights);
void wh_weights_destroy(wh_weights *weights);

struct wh_model {
    wh_checkpoint *checkpoint;    /* of the weights */
    wh_checkpoint *adapter;       /* NULL unless there is one apart from them */
    wh_quantization quantization; /* as far as the files at hand told when it was opened */
    wh_config config_file;
    wh_model_config config;
    wh_cache_desc cache; /* each layer's shape and window */
    wh_generation generation;
    wh_tokenizer_config tokenizer_config; /* read when it is first needed */
    /* Whether info has the tokenizer's start and end tokens. A caller that never generates may set
     * it, so that wh_model_load does not look for them. */
    bool knows_tokenizer;
    wh_tokenizer *spare_tokenizer; /* opened for them, and kept for wh_model_open_tokenizer */
    wh_weights *weights;           /* NULL until the model is loaded */
    wh_model_info info;
    wh_model_desc desc;         /* without the names, which the caller may have freed */
    const char *weights_option; /* by which the user asks for a type of weights; NULL if none */
    uint64_t config_hash;
    char identity[128];
};

static inline wh_status wh_model_check_loaded(const wh_model *model) {
    WH_REQUIRE(model);
    if (model->weights) return WH_OK;
    return WH_FAIL(WH_INVALID, "the model has no weights yet; call wh_model_load first");
}

/* As wh_model_desc's context, for a model that is open but not yet loaded. */
void wh_model_expect_context(wh_model *model, int64_t tokens);

/* checkpoints.c: opens the checkpoint of the weights, and that of an adapter which is apart from
 * them, and reads the config.json that counts. The caller zeroes all three, and closes them even
 * after a failure. */
wh_status wh_open_checkpoints(const wh_model_desc *desc, wh_checkpoint **base,
                              wh_checkpoint **adapter, wh_config *config);

/* The adapter's checkpoint if that has the file, and otherwise that of the weights. */
wh_status wh_model_checkpoint_with(const wh_model *model, const char *file,
                                   wh_checkpoint **checkpoint);

/* For wh_model_load: finds the tokenizer's start and end tokens, if nobody has opened it yet. */
wh_status wh_model_complete_stop_ids(wh_model *model);

/* Checks that the model has each of ids[count]. `name` says whose they are, for the message. */
wh_status wh_model_check_ids(const wh_model *model, const char *name, const int32_t *ids,
                             size_t count);

static inline wh_status wh_model_check_sparse(float sparse) {
    if (sparse >= 0 && sparse < 1) return WH_OK;
    return WH_FAIL(WH_INVALID, "sparse must be at least 0 and less than 1");
}

/* Whether the checkpoint's matrices are stored as quants. It need not be loaded. */
bool wh_model_is_quantized(const wh_model *model);

/* ---- Parts of loading ---- */

/* fit.c: WH_NO_MEMORY, with the sizes and the remedy, unless this many weights fit in the memory
 * that is available. */
wh_status wh_check_fit(const wh_model *model, double weights, wh_type type);
/* The same for a quantised checkpoint's weights, which take so many bytes as they are. */
wh_status wh_check_stored_fit(const wh_model *model, double weights, double bytes);

/* identity.c: a hash of settings, in which the file's spacing and the order of its keys do not
 * count; and of every byte of the weights' files, with any adapter's settings and tensors. */
wh_status wh_hash_config(const wh_config *config, uint64_t *hash);
wh_status wh_hash_weights(const wh_tensors *tensors, int threads, uint64_t *hash);

/* ---- Parts of the forward pass ---- */

/* Falcon's ALiBi, as a mask for sequences of at most `keys` tokens, which borrows `memory`. */
wh_status wh_alibi_mask(int heads, int head_dim, int keys, wh_buffer *memory, wh_mask *mask);

/* The rest are for a caller that keeps the residual and runs attention itself. The model is loaded
 * and has neither parallel blocks nor per-layer embeddings. Arrays are [rows][hidden]; threads is
 * at least 1. */

/* The residual that enters the first layer. Each of the batch's texts starts at position 0, and its
 * sequences and outputs are not read. The ids must be in the vocabulary. */
wh_status wh_pass_embed(const wh_model *model, wh_pass *pass, const wh_batch *batch, int64_t rows,
                        float *residual);

/* Takes the residual from a layer's start to its end, given what its attention made. */
wh_status wh_pass_finish_layer(const wh_model *model, wh_pass *pass, int layer, float *residual,
                               float *attended, int64_t rows, int threads);

/* [outputs][hidden]: what the head read in the latest wh_model_forward. */
const float *wh_pass_head_inputs(const wh_pass *pass);

/* ---- Keys with a large bias ---- */

/* Each is the checkpoint's own type, or f32 if the keys' bias makes that too coarse. */
void wh_default_cache_types(const wh_model_config *c, const wh_tensors *tensors, wh_type *key_type,
                            wh_type *value_type);

/* The same without loading, for a 16-bit checkpoint with a key bias; any other leaves the types
 * alone. It downloads nothing, and returns false if it cannot read the biases. */
bool wh_find_cache_types(wh_checkpoint *checkpoint, const wh_config *file, wh_type *key_type,
                         wh_type *value_type);

/* Whether a snapshot is of this model, which was opened with `identify`, and has keys of the
 * checkpoint's 16-bit type where the default is f32. */
bool wh_snapshot_has_coarse_keys(const wh_snapshot *snapshot, const wh_model_info *model);

#endif
