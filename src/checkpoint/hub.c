/* Keeps a model's files in the Hugging Face cache:
 *
 *   models--OWNER--NAME/blobs/ETAG               a file's bytes; ETAG.incomplete until all are in
 *                      /snapshots/COMMIT/FILE    a link to its blob
 *                      /.no_exist/COMMIT/FILE    an empty marker of a file that the commit lacks
 *                      /refs/REVISION            the commit of a branch or tag
 *   .locks/models--OWNER--NAME/ETAG.lock         held with flock while a blob is written or linked
 */
#include "checkpoint/hub.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "checkpoint/hub_client.h"
#include "checkpoint/hub_settings.h"

enum { MAX_NAME_PART = 96, LOCK_POLL_MICROSECONDS = 100000 };

struct wh_hub {
    char repo[PATH_MAX], revision[PATH_MAX];
    char folder[PATH_MAX], locks[PATH_MAX], ref[PATH_MAX];
    char commit[WH_COMMIT_DIGITS + 1]; /* "" until it is known */
    wh_hub_client *client;             /* NULL until the network is needed */
    wh_download_progress *progress;
    void *context;
};

/* One file on its way into the cache. */
typedef struct download {
    const wh_hub *hub;
    const char *file;
    const wh_remote_file *remote;
    char blob[PATH_MAX], incomplete[PATH_MAX];
    bool reported;
} download;

/* Whether text is at most max_parts words between slashes, none of which can leave a folder. */
static bool is_safe_name(const char *text, const char *characters, int max_parts) {
    for (int part = 0; part < max_parts; part++) {
        size_t length = strspn(text, characters);
        if (length == 0 || length > MAX_NAME_PART || text[0] == '.') return false;
        if (text[length] != '/') return !text[length];
        text += length + 1;
    }
    return false;
}

static wh_status parse_name(wh_hub *hub, const char *name) {
    size_t length = strcspn(name, "@");
    WH_TRY(wh_path_format(hub->repo, "%.*s", (int)length, name));
    WH_TRY(wh_path_format(hub->revision, "%s", name[length] ? name + length + 1 : "main"));
    /* -- stands for the slash in the cache, so a--b would share the folder of a/b. */
    if (!is_safe_name(hub->repo, WH_WORD_CHARACTERS "-.", 2) || strstr(hub->repo, "--"))
        return WH_FAIL(WH_NOT_FOUND,
                       "%s is neither a folder nor a name on the hub, such as owner/name", name);
    if (!is_safe_name(hub->revision, WH_WORD_CHARACTERS "-.+=", 8))
        return WH_FAIL(WH_INVALID, "%s: the revision after @ must be a branch, a tag or a commit",
                       name);
    return WH_OK;
}

static wh_status find_folders(wh_hub *hub) {
    char cache[PATH_MAX], name[PATH_MAX];
    WH_TRY(wh_hub_cache_folder(cache));
    const char *slash = strchrnul(hub->repo, '/');
    WH_TRY(wh_path_format(name, "models--%.*s%s%s", (int)(slash - hub->repo), hub->repo,
                          *slash ? "--" : "", *slash ? slash + 1 : ""));
    WH_TRY(wh_path_format(hub->folder, "%s/%s", cache, name));
    WH_TRY(wh_path_format(hub->locks, "%s/.locks/%s", cache, name));
    return wh_path_format(hub->ref, "%s/refs/%s", hub->folder, hub->revision);
}

/* A ref that holds no commit counts as absent. */
static void recall_commit(wh_hub *hub) {
    char line[WH_COMMIT_DIGITS + 3] = "";
    FILE *ref = fopen(hub->ref, "re");
    if (ref && fgets(line, sizeof line, ref)) line[strcspn(line, "\r\n")] = '\0';
    if (ref) fclose(ref);
    const char *commit = wh_is_commit(hub->revision) ? hub->revision : line;
    if (wh_is_commit(commit)) memcpy(hub->commit, commit, sizeof hub->commit);
}

wh_status wh_hub_open(const char *name, wh_download_progress *progress, void *context,
                      wh_hub **hub) {
    wh_hub *opened = wh_calloc(1, sizeof *opened, "a checkpoint");
    if (!opened) return WH_NO_MEMORY;
    opened->progress = progress;
    opened->context = context;
    wh_status status = parse_name(opened, name);
    if (status == WH_OK) status = find_folders(opened);
    if (status != WH_OK) {
        wh_hub_destroy(opened);
        return status;
    }
    recall_commit(opened);
    *hub = opened;
    return WH_OK;
}

void wh_hub_destroy(wh_hub *hub) {
    if (!hub) return;
    wh_hub_client_destroy(hub->client);
    free(hub);
}

static wh_status commit_path(const wh_hub *hub, const char *kind, const char *file,
                             char path[PATH_MAX]) {
    return wh_path_format(path, "%s/%s/%s/%s", hub->folder, kind, hub->commit, file);
}

static bool commit_has(const wh_hub *hub, const char *kind, const char *file) {
    char path[PATH_MAX];
    return hub->commit[0] && commit_path(hub, kind, file, path) == WH_OK && access(path, F_OK) == 0;
}

bool wh_hub_is_cached(const wh_hub *hub, const char *file) {
    return commit_has(hub, "snapshots", file);
}

static wh_status open_in_cache(const char *path, int flags, int *descriptor) {
    WH_TRY(wh_path_make_parents(path));
    *descriptor = open(path, flags | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    return *descriptor >= 0 ? WH_OK : wh_path_fail("write", path);
}

/* Renamed into place, so that a reader never sees half of it. */
static wh_status write_ref(const wh_hub *hub) {
    char draft[PATH_MAX];
    int descriptor;
    WH_TRY(wh_path_format(draft, "%s.%d.tmp", hub->ref, (int)gettid()));
    WH_TRY(open_in_cache(draft, O_WRONLY | O_TRUNC, &descriptor));
    bool written = write(descriptor, hub->commit, WH_COMMIT_DIGITS) == WH_COMMIT_DIGITS;
    if (close(descriptor) == 0 && written && rename(draft, hub->ref) == 0) return WH_OK;
    wh_status status = wh_path_fail("write", hub->ref);
    unlink(draft);
    return status;
}

/* The snapshot comes first, since huggingface_hub takes a ref without one for damage. */
static wh_status adopt_commit(wh_hub *hub, const char *commit) {
    char snapshot[PATH_MAX];
    memcpy(hub->commit, commit, sizeof hub->commit);
    wh_status status = commit_path(hub, "snapshots", "", snapshot);
    if (status == WH_OK) status = wh_path_make_parents(snapshot);
    if (status == WH_OK) status = write_ref(hub);
    if (status != WH_OK) hub->commit[0] = '\0';
    return status;
}

static wh_hub_address address_of(const wh_hub *hub, const char *file) {
    return (wh_hub_address){hub->repo, hub->commit[0] ? hub->commit : hub->revision, file};
}

/* -1 if there is no such file. */
static int64_t size_of(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

/* The call with done == total waits until the file is published. */
static void report_part(void *context, int64_t done) {
    download *job = context;
    job->reported = true;
    if (job->hub->progress && done < job->remote->bytes)
        job->hub->progress(job->hub->context, job->file, done < 0 ? 0 : done, job->remote->bytes);
}

/* While it waits, it reports the progress of the process that holds the lock. */
static wh_status lock_blob(download *job, int *lock) {
    char path[PATH_MAX];
    WH_TRY(wh_path_format(path, "%s/%s.lock", job->hub->locks, job->remote->etag));
    for (;;) {
        WH_TRY(open_in_cache(path, O_RDWR, lock));
        bool held = flock(*lock, LOCK_EX | LOCK_NB) == 0;
        wh_status status = held || errno == EWOULDBLOCK ? WH_OK : wh_path_fail("lock", path);
        /* Some releases of Python's filelock delete the file as they let go of it. */
        struct stat info;
        if (held && fstat(*lock, &info) == 0 && info.st_nlink > 0) return WH_OK;
        close(*lock);
        WH_TRY(status);
        report_part(job, size_of(job->incomplete));
        usleep(LOCK_POLL_MICROSECONDS);
    }
}

/* The etag of a large file is its SHA-256. Wrong bytes are deleted, so as not to be resumed. */
static wh_status check_content(const download *job, const char *path) {
    const char *etag = job->remote->etag;
    if (!wh_is_hex(etag, WH_SHA256_DIGITS)) return WH_OK;
    char digits[WH_SHA256_DIGITS + 1];
    WH_TRY(wh_file_sha256(path, digits));
    if (strcmp(digits, etag) == 0) return WH_OK;
    unlink(path);
    return WH_FAIL(
        WH_CORRUPT,
        "%s of %s arrived damaged: its SHA-256 is %s, not %s; run again to fetch it afresh",
        job->file, job->hub->repo, digits, etag);
}

static wh_status fetch_blob(download *job) {
    wh_partial_file partial = {
        .path = job->incomplete, .total = job->remote->bytes, .grew = report_part, .context = job};
    WH_TRY(open_in_cache(job->incomplete, O_WRONLY | O_APPEND, &partial.descriptor));
    partial.bytes = lseek(partial.descriptor, 0, SEEK_END);
    report_part(job, partial.bytes);
    wh_status status =
        wh_hub_client_complete(job->hub->client, address_of(job->hub, job->file), &partial);
    /* Without this, a power cut could leave the final name on bytes that were never stored. */
    if (status == WH_OK && fsync(partial.descriptor) != 0)
        status = wh_path_fail("write", job->incomplete);
    close(partial.descriptor);
    WH_TRY(status);
    WH_TRY(check_content(job, job->incomplete));
    return rename(job->incomplete, job->blob) == 0 ? WH_OK : wh_path_fail("write", job->blob);
}

static wh_status link_blob(const download *job) {
    char link[PATH_MAX], target[PATH_MAX];
    WH_TRY(commit_path(job->hub, "snapshots", job->file, link));
    if (access(link, F_OK) == 0) return WH_OK;
    WH_TRY(wh_path_format(target, "../../blobs/%s", job->remote->etag));
    WH_TRY(wh_path_make_parents(link));
    unlink(link); /* one whose blob was deleted */
    return symlink(target, link) == 0 ? WH_OK : wh_path_fail("create the symbolic link", link);
}

static wh_status download_file(const wh_hub *hub, const char *file, const wh_remote_file *remote) {
    download job = {.hub = hub, .file = file, .remote = remote};
    WH_TRY(wh_path_format(job.blob, "%s/blobs/%s", hub->folder, remote->etag));
    WH_TRY(wh_path_format(job.incomplete, "%s.incomplete", job.blob));
    int lock;
    WH_TRY(lock_blob(&job, &lock));
    bool whole = size_of(job.blob) == remote->bytes && check_content(&job, job.blob) == WH_OK;
    wh_status status = whole ? WH_OK : fetch_blob(&job);
    if (status == WH_OK) status = link_blob(&job);
    close(lock);
    if (status == WH_OK && job.reported && hub->progress)
        hub->progress(hub->context, file, remote->bytes, remote->bytes);
    return status;
}

static wh_status lacks(const wh_hub *hub, const char *file) {
    return WH_FAIL(WH_NOT_FOUND, "%s has no %s", hub->repo, file);
}

/* A marker is for good, so a bare 404 counts only from a server that does have the commit. */
static bool is_absent(const wh_hub *hub, wh_absence absence) {
    wh_remote_file config;
    if (absence != WH_ABSENCE_UNEXPLAINED) return absence == WH_ABSENCE_STATED;
    return hub->commit[0] &&
           wh_hub_client_describe(hub->client, address_of(hub, "config.json"), &config) == WH_OK;
}

/* A read-only cache does without. */
static void mark_absent(const wh_hub *hub, const char *file) {
    char marker[PATH_MAX];
    int descriptor;
    if (hub->commit[0] && commit_path(hub, ".no_exist", file, marker) == WH_OK &&
        open_in_cache(marker, O_WRONLY, &descriptor) == WH_OK)
        close(descriptor);
}

/* Once part of a model is cached, a refusal leaves open whether this file exists. Were it
 * WH_NOT_FOUND, the model would run without an optional file that it may have. */
static wh_status leave_open(const wh_hub *hub, const char *file, wh_status status) {
    if (hub->commit[0] && status == WH_NOT_FOUND && !wh_is_commit(hub->revision))
        wh_set_error("%s. To leave the cached commit for the newest, delete %s", wh_last_error(),
                     hub->ref);
    if (!wh_hub_is_cached(hub, "config.json")) return status;
    return WH_FAIL(status == WH_NOT_FOUND ? WH_NETWORK : status,
                   "%s. Part of the model is cached, but not %s: set HF_HUB_OFFLINE=1 to use only "
                   "that part",
                   wh_last_error(), file);
}

static wh_status fetch(wh_hub *hub, const char *file) {
    if (!hub->client) WH_TRY(wh_hub_client_create(&hub->client));
    wh_remote_file remote;
    wh_status status = wh_hub_client_describe(hub->client, address_of(hub, file), &remote);
    if (status != WH_OK && !is_absent(hub, remote.absence)) return leave_open(hub, file, status);
    if (remote.commit[0] && !hub->commit[0]) WH_TRY(adopt_commit(hub, remote.commit));
    if (remote.commit[0] && strcmp(remote.commit, hub->commit) != 0)
        return WH_FAIL(WH_NETWORK,
                       "the server gave %s of %s from commit %s, when asked for %s; delete %s to "
                       "start from the newest commit",
                       file, hub->repo, remote.commit, hub->commit, hub->ref);
    if (status == WH_OK) return download_file(hub, file, &remote);
    mark_absent(hub, file);
    return lacks(hub, file);
}

wh_status wh_hub_file(wh_hub *hub, const char *file, char path[PATH_MAX]) {
    if (!wh_hub_is_cached(hub, file)) {
        if (commit_has(hub, ".no_exist", file)) return lacks(hub, file);
        if (wh_hub_is_offline())
            return WH_FAIL(WH_NOT_FOUND, "%s of %s is not in %s, and HF_HUB_OFFLINE is set", file,
                           hub->repo, hub->folder);
        WH_TRY(fetch(hub, file));
    }
    return commit_path(hub, "snapshots", file, path);
}
