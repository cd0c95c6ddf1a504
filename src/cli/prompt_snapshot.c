/* Reuses the start that a prompt has in common with a snapshot, and keeps the snapshot current. */
#include "cli/prompt_snapshot.h"

#include <libgen.h>
#include <unistd.h>

#include "base/sizes.h"
#include "checkpoint/files.h"

static wh_status check_creatable(const char *path) {
    if (!path[0]) return WH_FAIL(WH_INVALID, "the snapshot's path is empty");
    char folder[PATH_MAX];
    WH_TRY(wh_path_format(folder, "%s", path));
    return access(dirname(folder), W_OK) == 0 ? WH_OK : wh_path_fail("create the snapshot", path);
}

wh_status prompt_snapshot_open(prompt_snapshot *s) {
    if (!s->path) return WH_OK;
    wh_status status = wh_snapshot_open(s->path, &s->saved);
    if (status == WH_NOT_FOUND) return check_creatable(s->path);
    WH_TRY(status);
    const wh_snapshot_info *info = wh_snapshot_get_info(s->saved);
    if (!info->tokens)
        return WH_FAIL(WH_INVALID, "the snapshot %s does not list its tokens; name another file",
                       s->path);
    while (s->common < wh_min(s->count, info->length) &&
           s->prompt[s->common] == info->tokens[s->common])
        s->common++;
    return WH_OK;
}

wh_status prompt_snapshot_restore(const prompt_snapshot *s, runner *r) {
    if (!s->saved) return WH_OK;
    int length = (int)wh_min(s->common, s->count - 1);
    if (length < wh_snapshot_get_info(s->saved)->min_length) length = 0;
    wh_sequence *restored;
    wh_status status =
        wh_snapshot_load(s->saved, r->info->identity, length, r->state.cache, &restored);
    if (status == WH_INVALID)
        return WH_FAIL(status, "%s; delete it or name another file", wh_last_error());
    WH_TRY(status);
    wh_sequence_release(r->state.sequence);
    r->state.sequence = restored;
    return WH_OK;
}

wh_status prompt_snapshot_save(const prompt_snapshot *s, const runner *r) {
    if (!s->path) return WH_OK;
    if (s->common == s->count && s->count > wh_snapshot_get_info(s->saved)->min_length)
        return WH_OK;
    wh_snapshot_desc desc = {.model = r->info->identity, .tokens = s->prompt};
    return wh_snapshot_save(r->state.sequence, &desc, s->path);
}
