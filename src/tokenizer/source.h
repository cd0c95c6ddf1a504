/* A tokenizer.json in memory. Its vocab and merges are nearly all of it, and as a tree of JSON
 * values they would take several times the time and the memory, so they are flat lists. */
#ifndef WH_TOKENIZER_SOURCE_H
#define WH_TOKENIZER_SOURCE_H

#include "tokenizer/fields.h"

enum { WH_NO_ID = -1, WH_MAX_ID = (1 << 21) - 1 };

/* WH_NO_ID unless the value is an integer from 0 to WH_MAX_ID. */
int32_t wh_id_from_json(const json_t *value);

/* Offsets are into the source's texts. */
typedef struct wh_listed_token {
    uint32_t start, end;
    int32_t id; /* as from wh_id_from_json */
} wh_listed_token;

/* Its two tokens lie side by side, and so spell the one that they join into. */
typedef struct wh_listed_merge {
    uint32_t start, middle, end;
    enum { WH_MERGE_PAIR, WH_MERGE_HEADER, WH_MERGE_UNREADABLE } form;
} wh_listed_merge;

typedef struct wh_source {
    /* The file's object. A vocab that is an object and merges that are a list are left empty. */
    json_t *settings;
    wh_list tokens, merges, texts;
} wh_source;

/* Takes the files that wh_json_read_file does, and fails as that does. */
wh_status wh_source_read(const char *path, wh_source *source);
void wh_source_free(wh_source *source);

static inline wh_span wh_source_text(const wh_source *source, uint32_t start, uint32_t end) {
    return wh_span_slice(wh_list_span(&source->texts), start, end);
}

#endif
