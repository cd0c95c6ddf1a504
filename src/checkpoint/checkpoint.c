/* Gives the local paths of a model's files. */
#include "checkpoint/checkpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "checkpoint/files.h"

typedef struct kept_path {
    struct kept_path *next;
    char text[];
} kept_path;

struct wh_checkpoint {
    char model[PATH_MAX];
    wh_remote remote;
    bool local_only;
    kept_path *paths;
};

wh_status wh_checkpoint_create(const char *name, wh_remote remote, wh_checkpoint **checkpoint) {
    wh_checkpoint *created = wh_calloc(1, sizeof *created, "a checkpoint");
    if (!created) return WH_NO_MEMORY;
    wh_status status = wh_path_format(created->model, "%s", name);
    created->remote = remote;
    if (status == WH_OK) *checkpoint = created;
    else free(created);
    return status;
}

void wh_checkpoint_destroy(wh_checkpoint *checkpoint) {
    if (!checkpoint) return;
    for (kept_path *path = checkpoint->paths, *next; path; path = next) {
        next = path->next;
        free(path);
    }
    if (checkpoint->remote.hub) checkpoint->remote.destroy(checkpoint->remote.hub);
    free(checkpoint);
}

const char *wh_checkpoint_name(const wh_checkpoint *checkpoint) { return checkpoint->model; }

struct wh_hub *wh_checkpoint_hub(const wh_checkpoint *checkpoint) {
    return checkpoint->remote.hub;
}

static wh_status find_in_folder(const char *folder, const char *file, char path[PATH_MAX]) {
    const char *separator = folder[strlen(folder) - 1] == '/' ? "" : "/";
    WH_TRY(wh_path_format(path, "%s%s%s", folder, separator, file));
    struct stat info;
    if (stat(path, &info) == 0) return WH_OK;
    if (errno != ENOENT) return wh_path_fail("open", path);
    if (lstat(path, &info) == 0)
        return WH_FAIL(WH_CORRUPT, "%s is a link to a missing file; copy a model with `cp -rL`",
                       path);
    return WH_FAIL(WH_NOT_FOUND, "the folder %s has no %s", folder, file);
}

wh_status wh_checkpoint_file(wh_checkpoint *checkpoint, const char *file, const char **path) {
    WH_REQUIRE(checkpoint);
    WH_REQUIRE(file);
    WH_REQUIRE(path);
    if (!wh_is_plain_name(file))
        return WH_FAIL(WH_INVALID, "\"%s\" is not the name of a file in the model's own folder",
                       file);
    char found[PATH_MAX];
    const wh_remote *remote = &checkpoint->remote;
    if (remote->hub && checkpoint->local_only && !remote->is_cached(remote->hub, file))
        return WH_FAIL(WH_NOT_FOUND, "%s of %s is not cached", file, checkpoint->model);
    wh_status status = remote->hub ? remote->fetch(remote->hub, file, found)
                                   : find_in_folder(checkpoint->model, file, found);
    if (status == WH_NOT_FOUND && strcmp(file, "config.json") == 0)
        WH_TRY(wh_checkpoint_refuse_lone_adapter(checkpoint));
    WH_TRY(status);
    size_t bytes = strlen(found) + 1;
    kept_path *kept = wh_calloc(1, sizeof *kept + bytes, "a path");
    if (!kept) return WH_NO_MEMORY;
    memcpy(kept->text, found, bytes);
    kept->next = checkpoint->paths;
    checkpoint->paths = kept;
    *path = kept->text;
    return WH_OK;
}

void wh_checkpoint_allow_downloads(wh_checkpoint *checkpoint, bool allowed) {
    checkpoint->local_only = !allowed;
}

bool wh_checkpoint_has_locally(const wh_checkpoint *checkpoint, const char *file) {
    if (checkpoint->remote.hub) return checkpoint->remote.is_cached(checkpoint->remote.hub, file);
    char path[PATH_MAX];
    return wh_path_format(path, "%s/%s", checkpoint->model, file) == WH_OK &&
           access(path, F_OK) == 0;
}

wh_status wh_checkpoint_refuse_lone_adapter(const wh_checkpoint *checkpoint) {
    if (!wh_checkpoint_has_locally(checkpoint, "adapter_config.json")) return WH_OK;
    return WH_FAIL(WH_NOT_FOUND,
                   "%s holds an adapter without its base model; put the adapter_* files in one "
                   "folder with the config.json, weights and tokenizer of the model that "
                   "adapter_config.json names",
                   checkpoint->model);
}
