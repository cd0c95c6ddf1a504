/* One commit of a model on the Hugging Face hub, through the cache that huggingface_hub uses. */
#ifndef WH_CHECKPOINT_HUB_H
#define WH_CHECKPOINT_HUB_H

#include <limits.h>

#include "checkpoint/checkpoint.h"

typedef struct wh_hub wh_hub;

/* name is REPO or REPO@REVISION. A revision that is cached stays at its cached commit; any other
 * is fixed by the first file. */
wh_status wh_hub_open(const char *name, wh_download_progress *progress, void *context,
                      wh_hub **hub);
void wh_hub_destroy(wh_hub *hub);

/* In both, file must be a plain name that does not start with a dot. */
wh_status wh_hub_file(wh_hub *hub, const char *file, char path[PATH_MAX]);
bool wh_hub_is_cached(const wh_hub *hub, const char *file);

#endif
