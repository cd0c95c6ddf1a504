/* How a checkpoint asks to be run: its start and end tokens, and its generation settings. */
#ifndef WH_MODEL_GENERATION_H
#define WH_MODEL_GENERATION_H

#include "checkpoint/config.h"
#include "writehead/engine.h"

enum { WH_MAX_END_TOKENS = 1024 };

typedef struct wh_generation {
    /* generation_config.json. Without that file, config.json's keys over those of text_config. */
    wh_config settings;
    int32_t stop_ids[WH_MAX_END_TOKENS];
    /* What the requests from wh_model_describe_request point to. */
    wh_logit_bias *bans;
    int ban_count;
    const char *stop_strings[WH_MAX_STOPS];
} wh_generation;

/* Fills model->generation, and the start and stop ids that the model's configs give as numbers. */
wh_status wh_generation_open(wh_model *model);
void wh_generation_close(wh_generation *generation);

/* Does nothing if the id is a stop id already, or the model has no such token. */
wh_status wh_model_add_stop_id(wh_model *model, int32_t id);

/* The two halves of wh_model_describe_request. The second holds even for a greedy answer:
 * banned tokens, stop strings, max_new_tokens and, unless do_sample is true, repetition_penalty. */
wh_status wh_model_read_sampling(const wh_model *model, wh_sampling *sampling);
wh_status wh_model_read_rules(wh_model *model, wh_request_desc *request);

#endif
