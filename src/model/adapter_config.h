/* The settings of a LoRA adapter, from the adapter_config.json that peft writes. */
#ifndef WH_MODEL_ADAPTER_CONFIG_H
#define WH_MODEL_ADAPTER_CONFIG_H

#include "checkpoint/config.h"

/* Refuses, by name, any adapter that is more than a low-rank term added to some matrices. */
wh_status wh_adapter_config_check(const wh_config *config);

/* A matrix W becomes W + scale B A, where A has `rank` rows. */
typedef struct wh_lora_settings {
    int rank;
    float scale;
    bool biased; /* B has a bias */
} wh_lora_settings;

/* The settings for a module or a parameter, by its whole name. Fails if the config does not target
 * it, since peft would then leave its tensors out. */
wh_status wh_adapter_config_settings(const wh_config *config, const char *name,
                                     wh_lora_settings *settings);

/* Whether target_parameters lists this name. */
bool wh_adapter_config_has_parameter(const wh_config *config, const char *name);

#endif
