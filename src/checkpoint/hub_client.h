/* The hub's HTTP interface: which files there are, what each is, and its bytes. */
#ifndef WH_CHECKPOINT_HUB_CLIENT_H
#define WH_CHECKPOINT_HUB_CLIENT_H

#include <jansson.h>

#include "base/error.h"

#define WH_WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

enum { WH_COMMIT_DIGITS = 40, WH_MAX_ETAG = 128 };

typedef struct wh_hub_client wh_hub_client;

typedef struct wh_hub_address {
    const char *repo, *revision, *file;
} wh_hub_address;

/* What a 404 said about a file. */
typedef enum wh_absence {
    WH_ABSENCE_NONE,
    WH_ABSENCE_STATED,     /* the commit exists, and lacks the file */
    WH_ABSENCE_UNEXPLAINED /* a mirror's bare 404, which may mean the whole model */
} wh_absence;

/* commit and etag are safe as file names. */
typedef struct wh_remote_file {
    char commit[WH_COMMIT_DIGITS + 1];
    char etag[WH_MAX_ETAG + 1];
    int64_t bytes; /* -1 if the hub did not say */
    wh_absence absence;
} wh_remote_file;

/* The start of a file, open for appending. */
typedef struct wh_partial_file {
    int descriptor;
    const char *path, *etag;
    int64_t bytes, total; /* total is -1 until it is known */
    void (*grew)(void *context, int64_t bytes);
    void *context;
} wh_partial_file;

bool wh_is_hex(const char *text, size_t digits);
static inline bool wh_is_commit(const char *text) { return wh_is_hex(text, WH_COMMIT_DIGITS); }

/* Whether a name is of a file that is not hidden, and leads to no other folder. */
bool wh_is_plain_name(const char *name);

wh_status wh_hub_client_create(wh_hub_client **client);
void wh_hub_client_destroy(wh_hub_client *client);

/* On WH_NOT_FOUND, absence is set, and commit is too if the hub named one. A hurried call
 * gets one short retry at most. */
wh_status wh_hub_client_describe(wh_hub_client *client, wh_hub_address address, bool hurried,
                                 wh_remote_file *remote);

/* Adds the path of each file in a folder to the keys of `names`. The address has a commit, and ""
 * or "folder/" as its file. WH_NOT_FOUND from a mirror that does not list files. */
wh_status wh_hub_client_list(wh_hub_client *client, wh_hub_address address, json_t *names);

/* Appends the rest of the file. What arrived before a failure stays. */
wh_status wh_hub_client_complete(wh_hub_client *client, wh_hub_address address,
                                 wh_partial_file *partial);

#endif
