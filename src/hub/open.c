/* Tells a folder from a name on the hub. */
#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sizes.h"
#include "hub/internal.h"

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

/* Leaves *hub alone if model is a folder. */
static wh_status locate(const char *model, wh_download_progress *progress, void *context,
                        wh_hub **hub) {
    WH_TRY(wh_path_format((char[PATH_MAX]){0}, "%s", model));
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
    return wh_hub_open(model, progress, context, hub);
}

wh_status wh_checkpoint_open(const char *model, wh_download_progress *progress, void *context,
                             wh_checkpoint **checkpoint) {
    WH_REQUIRE(model);
    WH_REQUIRE(checkpoint);
    wh_remote remote = {NULL, wh_hub_file, wh_hub_is_cached, wh_hub_destroy};
    WH_TRY(locate(model, progress, context, &remote.hub));
    wh_status status = wh_checkpoint_create(model, remote, checkpoint);
    if (status != WH_OK) wh_hub_destroy(remote.hub);
    return status;
}
