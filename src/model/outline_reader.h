/* What the parts of the outline's reader share. */
#ifndef WH_MODEL_OUTLINE_READER_H
#define WH_MODEL_OUTLINE_READER_H

#include "model/outline_types.h"

typedef struct wh_outline_reader {
    wh_outline *outline;
    const wh_config *text;
    const wh_model_type *type;
    const char *hidden_key;
} wh_outline_reader;

/* Gives each of the outline's layers its role, in roles[layer_count], and its kind and window. */
wh_status wh_outline_read_roles(const wh_outline_reader *reader, char *roles);

/* The layers that a list or a pattern of roles names, or 0 if the config has neither. */
int wh_outline_listed_layers(const wh_config *text);

/* False if no_rope_layers, despite its name, has a 0 for the layer. */
bool wh_outline_has_rope(const wh_config *text, int layer);

/* Gives each attending layer its heads and widths. */
wh_status wh_outline_read_heads(const wh_outline_reader *reader, const char *roles);

/* Refuses a model that is no decoder, or whose cache an outline cannot describe. */
wh_status wh_outline_check_scope(const wh_config *config, const wh_model_type *type);

/* Notes what the config may keep in memory besides the outline's cache. */
wh_status wh_outline_note_gaps(const wh_outline_reader *reader);

#endif
