/* Settings that a normaliser or a pre-tokenizer shares with the decoder that undoes it. */
#ifndef WH_TOKENIZER_SETTINGS_H
#define WH_TOKENIZER_SETTINGS_H

#include "tokenizer/fields.h"

/* A setting's own copy of a string of a few characters. A NUL follows it. */
typedef struct wh_short_text {
    char data[16];
    size_t length;
} wh_short_text;

static inline wh_span wh_short_span(const wh_short_text *text) {
    return (wh_span){text->data, text->length};
}

/* Reads the string under `key` in the stage called `what`. */
wh_status wh_short_text_read(json_t *stage, const char *what, const char *key, wh_short_text *text);

/* The same, for a string that must be one character. */
wh_status wh_character_read(json_t *stage, const char *what, const char *key, wh_short_text *text);

/* A part has at most this many Replace stages and their like. */
enum { WH_MAX_REWRITES = 4 };

typedef struct wh_replacement {
    wh_short_text from, to; /* from is not empty */
} wh_replacement;

wh_status wh_replacement_read(json_t *stage, wh_replacement *replacement);

/* Which pieces of text get a space before them, unless they start with one. */
typedef enum wh_prefix { WH_PREFIX_NEVER, WH_PREFIX_FIRST, WH_PREFIX_ALWAYS } wh_prefix;

typedef struct wh_metaspace {
    wh_short_text space; /* the character that stands for one */
    wh_prefix prefix;
    bool split;
} wh_metaspace;

wh_status wh_metaspace_read(json_t *stage, wh_metaspace *metaspace);

#endif
