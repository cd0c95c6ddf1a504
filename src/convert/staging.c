/* Fills a folder under a hidden name. A lock on it tells a live run's from a killed one's. */
#include "convert/staging.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdalign.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#define PREFIX ".writehead-partial-"

enum { AS_FOLDER = O_RDONLY | O_DIRECTORY | O_CLOEXEC };

/* With system calls alone, as readdir allocates. */
static void empty_folder(int folder) {
    alignas(struct dirent64) char entries[4096];
    for (ssize_t bytes; (bytes = getdents64(folder, entries, sizeof entries)) > 0;) {
        for (ssize_t at = 0; at < bytes;) {
            const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
            unlinkat(folder, entry->d_name, 0);
            at += entry->d_reclen;
        }
    }
}

static void remove_abandoned(DIR *parent) {
    for (const struct dirent *entry; (entry = readdir(parent));) {
        if (strncmp(entry->d_name, PREFIX, strlen(PREFIX)) != 0) continue;
        int folder = openat(dirfd(parent), entry->d_name, AS_FOLDER | O_NOFOLLOW);
        if (folder < 0) continue;
        /* A run that ended just before the lock was taken has renamed its folder. */
        if (flock(folder, LOCK_EX | LOCK_NB) == 0 &&
            faccessat(dirfd(parent), entry->d_name, F_OK, 0) == 0) {
            empty_folder(folder);
            unlinkat(dirfd(parent), entry->d_name, AT_REMOVEDIR);
        }
        close(folder);
    }
}

static wh_status refuse_existing(const char *target) {
    if (lstat(target, &(struct stat){0}) == 0)
        return WH_FAIL(WH_INVALID, "%s exists already; remove it or choose another name", target);
    return errno == ENOENT ? WH_OK : wh_path_fail("create", target);
}

static wh_status name_folders(wh_staging *s, const char *target) {
    size_t length = strlen(target);
    if (length == 0) return WH_FAIL(WH_INVALID, "the output folder's name is empty");
    while (length > 1 && target[length - 1] == '/') length--;
    WH_TRY(wh_path_format(s->target, "%.*s", (int)length, target));
    const char *slash = strrchr(s->target, '/');
    if (slash) WH_TRY(wh_path_format(s->parent, "%.*s", (int)(slash + 1 - s->target), s->target));
    else strcpy(s->parent, "./");
    unsigned long long tag;
    if (getentropy(&tag, sizeof tag) != 0) return wh_path_fail("name a folder in", s->parent);
    return wh_path_format(s->path, "%s" PREFIX "%016llx", s->parent, tag);
}

static wh_status create_locked(wh_staging *s) {
    if (mkdir(s->path, 0777) != 0) return wh_path_fail("create a folder in", s->parent);
    s->descriptor = open(s->path, AS_FOLDER);
    if (s->descriptor < 0) return wh_path_fail("open", s->path);
    s->open = true;
    flock(s->descriptor, LOCK_EX); /* where folders cannot be locked, none is ever removed */
    return WH_OK;
}

wh_status wh_staging_open(wh_staging *s, const char *target) {
    WH_TRY(name_folders(s, target));
    WH_TRY(refuse_existing(s->target));
    WH_TRY(wh_path_make_parents(s->target));
    DIR *parent = opendir(s->parent);
    if (!parent) return wh_path_fail("open", s->parent);
    /* The parent's lock keeps other runs from sweeping until the new folder has its own. */
    if (flock(dirfd(parent), LOCK_EX | LOCK_NB) == 0) remove_abandoned(parent);
    wh_status status = create_locked(s);
    closedir(parent);
    return status;
}

static wh_status rename_without_replacing(const wh_staging *s) {
    if (renameat2(AT_FDCWD, s->path, AT_FDCWD, s->target, RENAME_NOREPLACE) == 0) return WH_OK;
    /* Network file systems lack that flag. There, only an empty folder could be replaced. */
    WH_TRY(refuse_existing(s->target));
    return rename(s->path, s->target) == 0 ? WH_OK : wh_path_fail("create", s->target);
}

wh_status wh_staging_publish(wh_staging *s) {
    if (fsync(s->descriptor) != 0 && errno != EINVAL) return wh_path_fail("write", s->path);
    WH_TRY(rename_without_replacing(s));
    s->open = false;
    close(s->descriptor);
    int parent = open(s->parent, AS_FOLDER);
    if (parent < 0) return WH_OK;
    fsync(parent);
    close(parent);
    return WH_OK;
}

void wh_staging_close(wh_staging *s) {
    if (!s->open) return;
    s->open = false;
    if (access(s->path, F_OK) == 0) empty_folder(s->descriptor); /* it may just have been renamed */
    rmdir(s->path);
    close(s->descriptor);
}
