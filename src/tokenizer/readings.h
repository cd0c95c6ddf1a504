/* The file's decoder, applied to every token once: what each reads as, and how a text begins. */
#ifndef WH_TOKENIZER_READINGS_H
#define WH_TOKENIZER_READINGS_H

#include "tokenizer/settings.h"
#include "tokenizer/token_table.h"

typedef struct wh_readings {
    wh_token_table bytes;
    wh_token_table opening_bytes; /* as the first token of a text; empty if that is no different */
    wh_short_text stripped;       /* a character that a text loses from its start */
    int strip_count;              /* up to this many times */
} wh_readings;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_readings_load(wh_readings *readings, json_t *file, const wh_token_table *texts);
void wh_readings_free(wh_readings *readings);

#endif
