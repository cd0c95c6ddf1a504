/* Getting one file from the hub into the cache. */
#ifndef WH_CHECKPOINT_HUB_BLOB_H
#define WH_CHECKPOINT_HUB_BLOB_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/hub_client.h"

typedef struct wh_blob_desc {
    wh_hub_client *client;
    wh_hub_address address;
    const wh_remote_file *remote;
    const char *folder, *locks; /* the model's two folders in the cache */
    const char *link;           /* the file's path in the snapshot */
    wh_download_progress *progress;
    void *context;
} wh_blob_desc;

/* Downloads the blob unless the cache has it whole, and links it into the snapshot. */
wh_status wh_blob_download(const wh_blob_desc *desc);

/* Opens a file, which it creates with its folders if need be. It follows no link. */
wh_status wh_open_in_cache(const char *path, int flags, int *descriptor);

#endif
