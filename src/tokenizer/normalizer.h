/* The stages that rewrite text before it is cut. */
#ifndef WH_TOKENIZER_NORMALIZER_H
#define WH_TOKENIZER_NORMALIZER_H

#include "tokenizer/passage.h"
#include "tokenizer/settings.h"

typedef struct wh_normalizer {
    struct wh_normalizer_stage {
        enum { WH_NFC, WH_PREPEND, WH_REPLACE } type;
        wh_replacement replacement; /* Prepend has only its `to` */
    } stages[WH_MAX_REWRITES];
    int count;
} wh_normalizer;

/* Fills a zeroed struct. */
wh_status wh_normalizer_load(wh_normalizer *normalizer, json_t *file);

/* A zeroed struct is ready. */
typedef struct wh_normalizer_scratch {
    wh_draft drafts[2]; /* the stages write to them in turn */
    wh_list codes;
} wh_normalizer_scratch;

void wh_normalizer_scratch_free(wh_normalizer_scratch *scratch);

/* *passage becomes the normal form, which lies where it was or in scratch. */
wh_status wh_normalize(const wh_normalizer *normalizer, wh_normalizer_scratch *scratch,
                       wh_passage *passage);

#endif
