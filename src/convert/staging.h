/* A folder that appears whole or not at all: it is filled under a hidden name, and then renamed. */
#ifndef WH_CONVERT_STAGING_H
#define WH_CONVERT_STAGING_H

#include "checkpoint/files.h"

/* A zeroed struct may be closed. */
typedef struct wh_staging {
    bool open, published;
    int descriptor;        /* of the hidden folder, which is locked while it is in use */
    char path[PATH_MAX];   /* of the hidden folder */
    char target[PATH_MAX]; /* its name to be */
    char parent[PATH_MAX];
    bool made[PATH_MAX]; /* whether the start of `parent` of that length is a folder made for it */
} wh_staging;

/* Refuses a target that exists, or that lies in `source`, which need not be a folder's name.
 * Removes the hidden folders that killed runs have left beside the target, but never the source. */
wh_status wh_staging_open(wh_staging *s, const char *target, const char *source);

/* Renames the folder, whose files must be on the disk already. It never replaces anything. */
wh_status wh_staging_publish(wh_staging *s);

/* Unless the folder was published, removes it and the parents that were made for it. A signal
 * handler may call this. */
void wh_staging_close(wh_staging *s);

#endif
