/* The ids that go around an encoded text, such as BOS. */
#ifndef WH_TEXT_POST_PROCESSOR_H
#define WH_TEXT_POST_PROCESSOR_H

#include "text/fields.h"

typedef struct wh_post_processor {
    wh_list before, after; /* of int32_t */
    bool has_template;
} wh_post_processor;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_post_processor_load(wh_post_processor *processor, json_t *file);
void wh_post_processor_free(wh_post_processor *processor);

#endif
