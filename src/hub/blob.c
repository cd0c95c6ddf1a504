/* Downloads a file into blobs/, under the lock that huggingface_hub takes too. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sizes.h"
#include "hub/internal.h"

enum { LOCK_POLL_MICROSECONDS = 100000 };

typedef struct download {
    const wh_blob_desc *desc;
    char blob[PATH_MAX], incomplete[PATH_MAX];
    wh_partial_file partial;
    bool reported;
} download;

wh_status wh_open_in_cache(const char *path, int flags, int *descriptor) {
    WH_TRY(wh_path_make_parents(path));
    *descriptor = open(path, flags | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    return *descriptor >= 0 ? WH_OK : wh_path_fail("write", path);
}

/* -1 if there is no such file. */
static int64_t size_of(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

/* The call with done == total waits until the file is published. */
static void report_part(void *context, int64_t done) {
    download *job = context;
    const wh_blob_desc *d = job->desc;
    int64_t total = job->partial.total;
    job->reported = true;
    done = wh_max(done, 0);
    if (d->progress && (total < 0 ? done > 0 : done < total))
        d->progress(d->context, d->address.file, done, wh_max(total, 0));
}

/* While it waits, it reports the progress of the process that holds the lock. */
static wh_status lock_blob(download *job, int *lock) {
    char path[PATH_MAX];
    WH_TRY(wh_path_format(path, "%s/%s.lock", job->desc->locks, job->partial.etag));
    for (;;) {
        WH_TRY(wh_open_in_cache(path, O_RDWR, lock));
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
    const char *etag = job->partial.etag;
    if (!wh_is_hex(etag, WH_SHA256_DIGITS)) return WH_OK;
    char digits[WH_SHA256_DIGITS + 1];
    WH_TRY(wh_file_sha256(path, digits));
    if (strcmp(digits, etag) == 0) return WH_OK;
    unlink(path);
    return WH_FAIL(
        WH_CORRUPT,
        "%s of %s arrived damaged: its SHA-256 is %s, not %s; run again to fetch it afresh",
        job->desc->address.file, job->desc->address.repo, digits, etag);
}

static wh_status fetch_blob(download *job) {
    wh_partial_file *partial = &job->partial;
    WH_TRY(wh_open_in_cache(job->incomplete, O_WRONLY | O_APPEND, &partial->descriptor));
    partial->bytes = lseek(partial->descriptor, 0, SEEK_END);
    report_part(job, partial->bytes);
    wh_status status = wh_hub_client_complete(job->desc->client, job->desc->address, partial);
    /* Without this, a power cut could leave the final name on bytes that were never stored. */
    if (status == WH_OK && fsync(partial->descriptor) != 0)
        status = wh_path_fail("write", job->incomplete);
    close(partial->descriptor);
    WH_TRY(status);
    WH_TRY(check_content(job, job->incomplete));
    return rename(job->incomplete, job->blob) == 0 ? WH_OK : wh_path_fail("write", job->blob);
}

static wh_status link_blob(const wh_blob_desc *d) {
    char target[PATH_MAX];
    if (access(d->link, F_OK) == 0) return WH_OK;
    WH_TRY(wh_path_format(target, "%s../../blobs/%s", strchr(d->address.file, '/') ? "../" : "",
                          d->remote->etag));
    WH_TRY(wh_path_make_parents(d->link));
    unlink(d->link); /* one whose blob was deleted */
    return symlink(target, d->link) == 0 ? WH_OK
                                         : wh_path_fail("create the symbolic link", d->link);
}

wh_status wh_blob_download(const wh_blob_desc *d) {
    download job = {d};
    job.partial = (wh_partial_file){.path = job.incomplete,
                                    .etag = d->remote->etag,
                                    .total = d->remote->bytes,
                                    .grew = report_part,
                                    .context = &job};
    WH_TRY(wh_path_format(job.blob, "%s/blobs/%s", d->folder, d->remote->etag));
    WH_TRY(wh_path_format(job.incomplete, "%s.incomplete", job.blob));
    int lock;
    WH_TRY(lock_blob(&job, &lock));
    int64_t bytes = size_of(job.blob);
    bool whole = bytes >= 0 && (d->remote->bytes < 0 || bytes == d->remote->bytes) &&
                 check_content(&job, job.blob) == WH_OK;
    wh_status status = whole ? WH_OK : fetch_blob(&job);
    if (status == WH_OK) status = link_blob(d);
    close(lock);
    bytes = size_of(job.blob);
    if (status == WH_OK && job.reported && d->progress)
        d->progress(d->context, d->address.file, bytes, bytes);
    return status;
}
