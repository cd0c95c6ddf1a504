/* The chain of stages that cuts normalised text into words. */
#ifndef WH_TOKENIZER_PRE_TOKENIZER_H
#define WH_TOKENIZER_PRE_TOKENIZER_H

#include "tokenizer/passage.h"
#include "tokenizer/settings.h"
#include "tokenizer/split.h"

enum { WH_MAX_PRE_STAGES = 32 };

/* A stage takes each piece through these steps, in this order. */
typedef struct wh_pre_stage {
    wh_prefix prefix;
    wh_short_text space; /* what each space becomes; empty if they stay */
    wh_split split;
    bool spell_bytes; /* in the byte alphabet */
} wh_pre_stage;

typedef struct wh_pre_tokenizer {
    wh_pre_stage stages[WH_MAX_PRE_STAGES];
    int count;
} wh_pre_tokenizer;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_pre_tokenizer_load(wh_pre_tokenizer *chain, json_t *file);
void wh_pre_tokenizer_free(wh_pre_tokenizer *chain);

/* One encode call's scratch. It must not move once it has started. */
typedef struct wh_pre_run {
    struct wh_stage_run {
        const wh_pre_stage *stage;
        struct wh_pre_run *shared;
        wh_draft spaced;
        wh_list spelled;
        wh_sink next;
    } stages[WH_MAX_PRE_STAGES];
    wh_matcher matcher;
    /* Where the start of the whole text now lies, or NULL. The caller sets it with each piece. */
    const char *origin;
} wh_pre_run;

/* Given a zeroed run, returns the sink that takes text and passes its words on. */
wh_sink wh_pre_run_start(wh_pre_run *run, const wh_pre_tokenizer *chain, wh_sink words);
void wh_pre_run_free(wh_pre_run *run);

#endif
