/* The tokens: their ids by text, and their bytes by id. */
#ifndef WH_TEXT_VOCABULARY_H
#define WH_TEXT_VOCABULARY_H

#include "text/fields.h"

enum { WH_NO_ID = -1, WH_MAX_ID = (1 << 21) - 1 };

/* WH_NO_ID unless the value is an integer from 0 to WH_MAX_ID. */
int32_t wh_id_from_json(const json_t *value);

typedef struct wh_vocabulary {
    struct wh_entry *entries, *by_text; /* the model's own tokens, and their hash table */
    size_t count;                       /* of those */
    char *texts;                        /* what the entries' keys point into */
    wh_list places;                     /* where each id's bytes are */
    wh_list bytes;
} wh_vocabulary;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_vocabulary_load(wh_vocabulary *vocabulary, json_t *model);
void wh_vocabulary_free(wh_vocabulary *vocabulary);

/* The id of one of the model's own tokens, or WH_NO_ID. */
int32_t wh_vocabulary_find(const wh_vocabulary *vocabulary, wh_span text);

/* Makes an id decode as the token with this text does. */
wh_status wh_vocabulary_define(wh_vocabulary *vocabulary, int32_t id, wh_span text);

/* data is NULL if no token has this id; otherwise a NUL follows the bytes. */
wh_span wh_vocabulary_bytes(const wh_vocabulary *vocabulary, int32_t id);

#endif
