/* Reading the parts of a tokenizer.json. Messages name the part; the caller adds the path. */
#ifndef WH_TOKENIZER_FIELDS_H
#define WH_TOKENIZER_FIELDS_H

#include <jansson.h>

#include "tokenizer/text.h"

static inline bool wh_field_is_set(const json_t *value) { return value && !json_is_null(value); }

static inline wh_span wh_field_span(const json_t *string) {
    return (wh_span){json_string_value(string), json_string_length(string)};
}

/* json_unpack for the object called `what`. */
wh_status wh_fields_read(json_t *object, const char *what, const char *format, ...);

/* One type of normaliser, pre-tokenizer, post-processor or decoder. */
typedef struct wh_stage_type {
    const char *name;
    wh_status (*load)(void *owner, json_t *stage); /* NULL: it changes no id */
} wh_stage_type;

/* The part of the file under `key`, whose Sequence lists its stages under `list_key`. */
typedef struct wh_part {
    const char *key, *list_key;
    const wh_stage_type *types;
    size_t type_count;
} wh_part;

/* Loads the part's stages in order, flattening Sequences. Other types are refused by name. */
wh_status wh_part_load(const wh_part *part, json_t *file, void *owner);

#endif
