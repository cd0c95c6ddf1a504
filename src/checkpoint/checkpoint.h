/* The files of one model, in a local folder or on the Hugging Face hub. */
#ifndef WH_CHECKPOINT_CHECKPOINT_H
#define WH_CHECKPOINT_CHECKPOINT_H

#include <limits.h>

#include "base/error.h"

/* One thread at a time may use a checkpoint. */
typedef struct wh_checkpoint wh_checkpoint;

/* How to get the files of a model that is not a local folder. */
typedef struct wh_remote {
    struct wh_hub *hub; /* NULL for a folder */
    wh_status (*fetch)(struct wh_hub *hub, const char *file, char path[PATH_MAX]);
    bool (*is_cached)(const struct wh_hub *hub, const char *file);
    void (*destroy)(struct wh_hub *hub);
} wh_remote;

/* For wh_checkpoint_open in hub/hub.h. On success the checkpoint owns remote.hub. */
wh_status wh_checkpoint_create(const char *name, wh_remote remote, wh_checkpoint **checkpoint);
WH_PRIVATE_API void wh_checkpoint_destroy(wh_checkpoint *checkpoint);

/* model, as it was given. */
const char *wh_checkpoint_name(const wh_checkpoint *checkpoint);

/* NULL if the model is a folder. */
struct wh_hub *wh_checkpoint_hub(const wh_checkpoint *checkpoint);

/* The local path of a file such as "config.json", which is downloaded if it is not cached. The
 * path is valid until the checkpoint is destroyed. All files come from one commit.
 *
 * WH_NOT_FOUND if the model has no such file, or does not exist: ask for a file that every model
 * has before an optional one. Under HF_HUB_OFFLINE, the model has only what is cached. */
WH_PRIVATE_API wh_status wh_checkpoint_file(wh_checkpoint *checkpoint, const char *file,
                                            const char **path);

/* Downloads are allowed at first. While they are not, the model has only what is cached. */
void wh_checkpoint_allow_downloads(wh_checkpoint *checkpoint, bool allowed);

/* Whether a file is in the folder, or in the cache already. Never uses the network. */
bool wh_checkpoint_has_locally(const wh_checkpoint *checkpoint, const char *file);

/* For a checkpoint without config.json or weights: fails, with advice, if it has an adapter. */
wh_status wh_checkpoint_refuse_lone_adapter(const wh_checkpoint *checkpoint);

#endif
