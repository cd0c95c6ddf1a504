/* The stages that rewrite text before it is cut. */
#ifndef WH_TEXT_NORMALIZER_H
#define WH_TEXT_NORMALIZER_H

#include "text/fields.h"

typedef struct wh_normalizer {
    bool nfc;
} wh_normalizer;

wh_status wh_normalizer_load(wh_normalizer *normalizer, json_t *file);

/* *text becomes the normal form, which lies where it was or in scratch. */
wh_status wh_normalize(const wh_normalizer *normalizer, wh_list *scratch, wh_span *text);

#endif
