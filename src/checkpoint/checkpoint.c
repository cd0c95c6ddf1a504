/* Tells a folder from a name on the hub, and gives the paths of a model's files. */
#include "checkpoint/checkpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "checkpoint/files.h"
#include "checkpoint/hub.h"

typedef struct kept_path {
    struct kept_path *next;
    char text[];
} kept_path;

struct wh_checkpoint {
    char model[PATH_MAX];
    wh_hub *hub; /* NULL if model is a folder */
    kept_path *paths;
};

static bool is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

/* Whether model is written as only a path can be. */
static bool has_path_syntax(const char *model) {
    const char *name_end = model + strcspn(model, "@");
    const char *slash = memchr(model, '/', name_end - model);
    if (strchr("/.~", model[0]) || strchr(model, '\\')) return true;
    return slash && (slash + 1 == name_end || memchr(slash + 1, '/', name_end - slash - 1));
}

/* Whether a possible name is more likely a mistyped path, as models/gtp2 is beside models/. */
static bool resembles_path(const char *model) {
    static const char *const endings[] = {".json", ".safetensors", ".bin", ".gguf"};
    if (strchr(model, '@')) return false;
    const char *ending = strrchr(model, '.');
    for (size_t i = 0; ending && i < WH_COUNT(endings); i++)
        if (strcmp(ending, endings[i]) == 0) return true;
    char parent[PATH_MAX];
    return wh_path_format(parent, "%.*s", (int)strcspn(model, "/"), model) == WH_OK &&
           is_folder(parent);
}

static wh_status locate(wh_checkpoint *checkpoint, wh_download_progress *progress, void *context) {
    const char *model = checkpoint->model;
    if (!model[0]) return WH_FAIL(WH_INVALID, "the model is empty; give a folder or owner/name");
    if (is_folder(model)) return WH_OK;
    if (access(model, F_OK) == 0)
        return WH_FAIL(WH_INVALID, "%s is a file; give the folder that holds config.json", model);
    if (errno != ENOENT && errno != ENOTDIR) return wh_path_fail("open", model);
    if (strstr(model, "://"))
        return WH_FAIL(WH_INVALID, "the model is a URL; give a folder, or just owner/name");
    if (has_path_syntax(model)) return WH_FAIL(WH_NOT_FOUND, "the folder %s does not exist", model);
    if (resembles_path(model))
        return WH_FAIL(WH_NOT_FOUND,
                       "the folder %s does not exist; for a model on the hub, write %s@main", model,
                       model);
    return wh_hub_open(model, progress, context, &checkpoint->hub);
}

wh_status wh_checkpoint_open(const char *model, wh_download_progress *progress, void *context,
                             wh_checkpoint **checkpoint) {
    WH_REQUIRE(model);
    WH_REQUIRE(checkpoint);
    wh_checkpoint *opened = wh_calloc(1, sizeof *opened, "a checkpoint");
    if (!opened) return WH_NO_MEMORY;
    wh_status status = wh_path_format(opened->model, "%s", model);
    if (status == WH_OK) status = locate(opened, progress, context);
    if (status == WH_OK) *checkpoint = opened;
    else wh_checkpoint_destroy(opened);
    return status;
}

void wh_checkpoint_destroy(wh_checkpoint *checkpoint) {
    if (!checkpoint) return;
    for (kept_path *path = checkpoint->paths, *next; path; path = next) {
        next = path->next;
        free(path);
    }
    wh_hub_destroy(checkpoint->hub);
    free(checkpoint);
}

const char *wh_checkpoint_name(const wh_checkpoint *checkpoint) { return checkpoint->model; }

wh_hub *wh_checkpoint_hub(const wh_checkpoint *checkpoint) { return checkpoint->hub; }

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
    if (!file[0] || file[0] == '.' || strpbrk(file, "/\\"))
        return WH_FAIL(WH_INVALID, "\"%s\" is not the name of a file in the model's own folder",
                       file);
    char found[PATH_MAX];
    WH_TRY(checkpoint->hub ? wh_hub_file(checkpoint->hub, file, found)
                           : find_in_folder(checkpoint->model, file, found));
    size_t bytes = strlen(found) + 1;
    kept_path *kept = wh_calloc(1, sizeof *kept + bytes, "a path");
    if (!kept) return WH_NO_MEMORY;
    memcpy(kept->text, found, bytes);
    kept->next = checkpoint->paths;
    checkpoint->paths = kept;
    *path = kept->text;
    return WH_OK;
}

bool wh_checkpoint_has_locally(const wh_checkpoint *checkpoint, const char *file) {
    if (checkpoint->hub) return wh_hub_is_cached(checkpoint->hub, file);
    char path[PATH_MAX];
    return wh_path_format(path, "%s/%s", checkpoint->model, file) == WH_OK &&
           access(path, F_OK) == 0;
}
