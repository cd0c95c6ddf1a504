/* One commit of a model on the Hugging Face hub, through the cache that huggingface_hub uses. */
#ifndef WH_CHECKPOINT_HUB_H
#define WH_CHECKPOINT_HUB_H

#include <jansson.h>
#include <limits.h>

#include "checkpoint/checkpoint.h"

typedef struct wh_hub wh_hub;

/* Set before any hub is opened. By default nothing is told, and sleep is usleep. */
WH_PRIVATE_API extern struct wh_hub_hooks {
    void (*warn)(const char *message); /* of a pause, or of going on without the hub's answer */
    int (*sleep)(unsigned microseconds);
} wh_hub_hooks;

/* name is REPO or REPO@REVISION. A revision that is cached stays at its cached commit; any other
 * is fixed by the first file. */
wh_status wh_hub_open(const char *name, wh_download_progress *progress, void *context,
                      wh_hub **hub);
void wh_hub_destroy(wh_hub *hub);

/* In these, file is NAME or FOLDER/NAME, and neither part starts with a dot.
 *
 * A model whose config and weights were cached must open while the hub is away. So for such a model
 * wh_hub_file takes an optional file for absent if the hub gives no answer, with a warning.
 * wh_hub_file_strictly fails instead. */
wh_status wh_hub_file(wh_hub *hub, const char *file, char path[PATH_MAX]);
wh_status wh_hub_file_strictly(wh_hub *hub, const char *file, char path[PATH_MAX]);
bool wh_hub_is_cached(const wh_hub *hub, const char *file);

/* Adds the path of each file in "" or "FOLDER/" to the keys of `names`. Call it after a file has
 * been found. WH_NOT_FOUND if there is no list to be had: offline, or from some mirrors. */
wh_status wh_hub_list(wh_hub *hub, const char *folder, json_t *names);

#endif
