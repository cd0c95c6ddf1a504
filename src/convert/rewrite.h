/* A copy of a checkpoint's tensors in which attention is replaced, a layer at a time. */
#ifndef WH_CONVERT_REWRITE_H
#define WH_CONVERT_REWRITE_H

#include "convert/projections.h"
#include "writehead/model.h"

typedef struct wh_rewrite wh_rewrite;

/* Creates model.safetensors in the folder, and copies the tensors that stay as they are: all of
 * them, if kv_heads is the model's own. An adapter is merged in. The model must outlive the
 * rewrite. */
wh_status wh_rewrite_create(const wh_model *model, int kv_heads, const char *folder,
                            wh_rewrite **rewrite);
void wh_rewrite_destroy(wh_rewrite *rewrite);

/* A layer of the source, as wh_projections_read gives it. */
wh_status wh_rewrite_read_layer(const wh_rewrite *r, wh_workspace *w, int layer, wh_projections *p);

/* Each tensor keeps its type. */
wh_status wh_rewrite_write_layer(wh_rewrite *r, wh_workspace *w, int layer,
                                 const wh_projections *p);

wh_status wh_rewrite_finish(wh_rewrite *r);

#endif
