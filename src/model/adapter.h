/* A LoRA adapter that peft saved, laid over a checkpoint's tensors. Applying it to a weight gives
 * that weight a new stored address, and the two are merged as that address is read. */
#ifndef WH_MODEL_ADAPTER_H
#define WH_MODEL_ADAPTER_H

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "nn/linear.h"

typedef struct wh_adapter wh_adapter;

/* *adapter is NULL if the checkpoint has no adapter_config.json. The checkpoint, which need not be
 * that of the weights, must outlive it. prefix is the family's, which names may have or lack. */
wh_status wh_adapter_open(wh_checkpoint *checkpoint, const char *prefix, wh_adapter **adapter);
void wh_adapter_destroy(wh_adapter *adapter);

/* Applies what the adapter has for a module: a new weight or bias, and a low-rank term. `stored` is
 * the module's weight, which is [inputs][outputs] if it is transposed. */
wh_status wh_adapter_apply(wh_adapter *adapter, const char *module, const wh_stored_tensor *stored,
                           bool transposed, wh_weight *weight);

/* Some of one expert's outputs, in a parameter of [experts][outputs][inputs]. */
typedef struct wh_expert_part {
    const char *parameter;
    bool last; /* of its module's two parameters */
    int experts, outputs, inputs;
    int expert, first_output;
} wh_expert_part;

/* The same for such a part, however the checkpoint stores it. A layer's parts come in order. */
wh_status wh_adapter_apply_to_expert(wh_adapter *adapter, const wh_expert_part *part,
                                     wh_weight *weight);

/* Refuses an adapter with a tensor that has not been applied. */
wh_status wh_adapter_check_applied(const wh_adapter *adapter);

/* Gives a whole tensor of the checkpoint the address and the type that wh_adapter_apply gave it. */
void wh_adapter_redirect(const wh_adapter *adapter, const void **data, wh_type *type);

/* Reads an address that the adapter gave out, or returns false for one of the checkpoint's own.
 * `reader` reads both kinds. */
bool wh_adapter_read(const wh_adapter *adapter, const wh_weight_reader *reader, const void *address,
                     size_t bytes, void *to);

wh_safetensors *wh_adapter_store(const wh_adapter *adapter);
const wh_config *wh_adapter_config(const wh_adapter *adapter);

#endif
