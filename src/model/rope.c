/* Computes RoPE's frequencies. The arithmetic is f32, as in training: a position multiplies any
 * difference in a frequency, so more exact ones would give other logits. */
#include "model/rope.h"

#include <math.h>
#include <string.h>

/* A setting may stand beside the RoPE section or inside it, where it wins. */
static wh_status read_shared(const wh_config *config, const wh_config *rope, const char *key,
                             double *value) {
    return wh_config_positive(wh_config_get(rope, key) ? rope : config, key, value);
}

static wh_status scale_linear(const wh_config *rope, int pairs, float *frequencies) {
    double factor = 0;
    WH_TRY(wh_config_positive(rope, "factor", &factor));
    for (int i = 0; i < pairs; i++) frequencies[i] /= (float)factor;
    return WH_OK;
}

/* A pair that turns fewer than `low` times over the original context slows by `factor`. One that
 * turns more than `high` times keeps its speed, and those between get a blend. */
static wh_status scale_llama3(const wh_config *config, const wh_config *rope, int context,
                              int pairs, float *frequencies) {
    double factor = 0, low = 0, high = 0, original = context;
    WH_TRY(wh_config_positive(rope, "factor", &factor));
    WH_TRY(wh_config_positive(rope, "low_freq_factor", &low));
    WH_TRY(wh_config_positive(rope, "high_freq_factor", &high));
    /* For this key alone, the value beside the section wins. */
    WH_TRY(read_shared(rope, config, "original_max_position_embeddings", &original));
    if (high < low)
        return wh_config_refuse(rope, WH_CORRUPT, "high_freq_factor",
                                "it must be at least low_freq_factor");

    for (int i = 0; i < pairs; i++) {
        float turns = (float)original / ((float)(2 * M_PI) / frequencies[i]);
        if (turns >= (float)high) continue;
        float kept = turns <= (float)low ? 0 : (turns - (float)low) / (float)(high - low);
        frequencies[i] = (1 - kept) * frequencies[i] / (float)factor + kept * frequencies[i];
    }
    return WH_OK;
}

wh_status wh_rope_read_frequencies(const wh_config *config, int head_dim, int context,
                                   float *frequencies) {
    if (head_dim % 2 != 0)
        return WH_FAIL(WH_CORRUPT, "%s: a head is %d wide; RoPE needs an even width", config->path,
                       head_dim);
    wh_config rope;
    WH_TRY(wh_config_section(config, "rope_scaling", &rope));
    if (json_object_size(rope.object) == 0)
        WH_TRY(wh_config_section(config, "rope_parameters", &rope));

    double theta = 10000, fraction = 1;
    WH_TRY(read_shared(config, &rope, "rope_theta", &theta));
    WH_TRY(read_shared(config, &rope, "partial_rotary_factor", &fraction));
    if (fraction != 1)
        return WH_FAIL(WH_UNSUPPORTED, "%s: partial_rotary_factor is not 1; that is not supported",
                       config->path);
    int pairs = head_dim / 2;
    for (int i = 0; i < pairs; i++)
        frequencies[i] = 1 / powf((float)theta, (float)(2 * i) / (float)head_dim);

    /* A section that holds more than the shared settings must say what kind of RoPE it means. */
    size_t shared = (wh_config_get(&rope, "rope_theta") != NULL) +
                    (wh_config_get(&rope, "partial_rotary_factor") != NULL);
    const char *type = json_object_size(rope.object) > shared ? NULL : "default";
    const char *key =
        wh_config_get(&rope, "type") && !wh_config_get(&rope, "rope_type") ? "type" : "rope_type";
    WH_TRY(wh_config_string(&rope, key, &type));
    if (strcmp(type, "default") == 0) return WH_OK;
    if (strcmp(type, "linear") == 0) return scale_linear(&rope, pairs, frequencies);
    if (strcmp(type, "llama3") == 0)
        return scale_llama3(config, &rope, context, pairs, frequencies);
    return wh_config_refuse(&rope, WH_UNSUPPORTED, key,
                            "the supported kinds of RoPE are default, linear and llama3");
}
