/* The ids that go around an encoded text, such as BOS. */
#ifndef WH_TOKENIZER_POST_PROCESSOR_H
#define WH_TOKENIZER_POST_PROCESSOR_H

#include "tokenizer/fields.h"

typedef struct wh_post_processor {
    wh_list before, after; /* of int32_t */
    bool has_template;
    bool single_bos; /* `before` is just BOS, and a BOS that starts the text is dropped */
} wh_post_processor;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_post_processor_load(wh_post_processor *processor, json_t *file);
void wh_post_processor_free(wh_post_processor *processor);

/* Makes every text open with exactly one `bos`, whether or not the template has it. */
wh_status wh_post_processor_open_with(wh_post_processor *processor, int32_t bos);

#endif
