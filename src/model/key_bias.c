/* Finds the models whose keys are too coarse in 16 bits.
 *
 * A key is rounded in proportion to its size, so a large bias swamps the small part that tells one
 * token from another: near 600, as in Qwen2, bf16 has steps of 4. f16 would only move the limit,
 * and ends at 65,504, so such keys are kept in f32. */
#include <math.h>
#include <string.h>

#include "cache/snapshot_file.h"
#include "model/model.h"

/* The longest bias, as a vector, that one head's keys may have in bf16. It costs SmolLM2 a KL of
 * about 0.001. f16 has three more bits. */
enum { MAX_BF16_BIAS = 64, MAX_F16_BIAS = 8 * MAX_BF16_BIAS };

static double bias_length(const wh_tensors *tensors, const wh_module *keys, int64_t first,
                          int width) {
    const wh_weight head = wh_slice_part(keys->part, first, width).weight;
    float bias[WH_MAX_DIM];
    if (!head.bias ||
        wh_read_floats(&tensors->reader, head.bias, head.bias_type, width, bias) != WH_OK)
        return 0;
    double squares = 0;
    for (int i = 0; i < width; i++) squares += (double)bias[i] * bias[i];
    return sqrt(squares);
}

wh_type wh_default_key_type(const wh_model_config *c, const wh_tensors *tensors) {
    wh_type type = tensors->type;
    for (int layer = 0; layer < c->layer_count && type != WH_F32; layer++) {
        const wh_attention_tensors *t = &tensors->blocks[layer].attention;
        const wh_layer_config *shape = &c->layers[layer];
        const wh_module *keys = shape->latent ? &t->kv_down : &t->k;
        int64_t stride = t->group_stride ? t->group_stride : shape->head_dim;
        for (int head = 0; head < shape->kv_heads; head++)
            if (bias_length(tensors, keys, head * stride, shape->head_dim) >
                (type == WH_F16 ? MAX_F16_BIAS : MAX_BF16_BIAS))
                return WH_F32;
    }
    return type;
}

wh_key_bias wh_find_key_bias(wh_checkpoint *checkpoint, const wh_config *file) {
    wh_model_config c;
    wh_tensors tensors = {0};
    wh_key_bias found = WH_KEY_BIAS_SMALL;
    if (wh_model_config_read_to_run(file, &c) == WH_OK && c.family.qkv_bias && c.dtype != WH_F32) {
        if (wh_tensors_open(&c, checkpoint, NULL, &tensors) != WH_OK) found = WH_KEY_BIAS_UNKNOWN;
        else if (wh_default_key_type(&c, &tensors) != tensors.type) found = WH_KEY_BIAS_LARGE;
    }
    wh_tensors_close(&tensors);
    wh_model_config_free(&c);
    return found;
}

bool wh_snapshot_has_coarse_keys(const wh_snapshot *snapshot, const wh_model_info *model) {
    const wh_file_layer *saved = snapshot->layers;
    return model->kv_type != model->checkpoint_type && saved->type == model->checkpoint_type &&
           saved->value_type == saved->type && strcmp(snapshot->info.model, model->identity) == 0;
}
