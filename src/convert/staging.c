/* Fills a folder under a hidden name. A lock on it tells a live run's from a killed one's. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "convert/convert.h"

#define PREFIX ".writehead-partial-"

enum { TAG_DIGITS = 16, AS_FOLDER = O_RDONLY | O_DIRECTORY | O_CLOEXEC };

static bool is_hidden_name(const char *name) {
    if (strncmp(name, PREFIX, strlen(PREFIX)) != 0) return false;
    const char *tag = name + strlen(PREFIX);
    return strspn(tag, "0123456789abcdef") == TAG_DIGITS && !tag[TAG_DIGITS];
}

/* Whether path, or else the nearest folder above it that exists, is `folder` or lies in it. */
static bool lies_in(const char *path, const char *folder) {
    char outer[PATH_MAX], inner[PATH_MAX], existing[PATH_MAX];
    if (!realpath(folder, outer)) return false;
    snprintf(existing, sizeof existing, "%s", path);
    while (!realpath(existing, inner)) {
        char *slash = strrchr(existing, '/');
        if (!slash) return false;
        *slash = '\0';
    }
    size_t length = strlen(outer);
    return strncmp(inner, outer, length) == 0 && (inner[length] == '/' || !inner[length]);
}

/* With system calls alone, since readdir allocates and this may run in a signal's handler. A
 * checkpoint has one level of folders, so `depth` starts at 1. */
static void empty_folder(int folder, int depth) {
    alignas(struct dirent64) char entries[4096];
    for (ssize_t bytes; (bytes = getdents64(folder, entries, sizeof entries)) > 0;) {
        for (ssize_t at = 0; at < bytes; at += ((struct dirent64 *)(entries + at))->d_reclen) {
            const char *name = ((struct dirent64 *)(entries + at))->d_name;
            if (strcmp(name, ".") == 0 || strcmp(name, "..") == 0) continue;
            int inner = depth ? openat(folder, name, AS_FOLDER | O_NOFOLLOW) : -1;
            if (inner >= 0) {
                empty_folder(inner, depth - 1);
                close(inner);
            }
            unlinkat(folder, name, inner >= 0 ? AT_REMOVEDIR : 0);
        }
    }
}

static void remove_if_abandoned(const char *path) {
    int folder = open(path, AS_FOLDER | O_NOFOLLOW);
    if (folder < 0) return;
    /* A run that ended just before the lock was taken has renamed its folder. */
    if (flock(folder, LOCK_EX | LOCK_NB) == 0 && access(path, F_OK) == 0) {
        empty_folder(folder, 1);
        rmdir(path);
    }
    close(folder);
}

static void sweep(const char *parent, const char *source) {
    DIR *entries = opendir(parent);
    if (!entries) return;
    char path[PATH_MAX];
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (is_hidden_name(entry->d_name) &&
            wh_path_format(path, "%s%s", parent, entry->d_name) == WH_OK && !lies_in(source, path))
            remove_if_abandoned(path);
    closedir(entries);
}

static wh_status refuse_existing(const char *target) {
    if (lstat(target, &(struct stat){0}) == 0)
        return WH_FAIL(WH_INVALID, "%s exists already; remove it or choose another name", target);
    return errno == ENOENT ? WH_OK : wh_path_fail("create", target);
}

static wh_status name_target(wh_staging *s, const char *target) {
    size_t length = strlen(target);
    if (length == 0) return WH_FAIL(WH_INVALID, "the output folder's name is empty");
    while (length > 1 && (target[length - 1] == '/' || strncmp(target + length - 2, "/.", 2) == 0))
        length--;
    WH_TRY(wh_path_format(s->target, "%.*s", (int)length, target));
    const char *slash = strrchr(s->target, '/'), *name = slash ? slash + 1 : s->target;
    if (is_hidden_name(name))
        return WH_FAIL(WH_INVALID, "%s would be taken for a killed run's; choose another name",
                       s->target);
    return wh_path_format(s->parent, "%s%.*s", target[0] == '/' ? "" : "./",
                          (int)(name - s->target), s->target);
}

static void remove_hidden(wh_staging *s) {
    if (!s->open) return;
    s->open = false;
    if (access(s->path, F_OK) == 0)
        empty_folder(s->descriptor, 1); /* it may just have been renamed */
    rmdir(s->path);
    close(s->descriptor);
}

/* Another run may sweep the folder away until it is locked. Then s->open stays false. */
static wh_status try_to_create(wh_staging *s) {
    unsigned long long tag;
    if (getentropy(&tag, sizeof tag) != 0) return wh_path_fail("name a folder in", s->parent);
    WH_TRY(wh_path_format(s->path, "%s" PREFIX "%0*llx", s->parent, TAG_DIGITS, tag));
    if (mkdir(s->path, 0777) != 0) return wh_path_fail("create a folder in", s->parent);
    s->descriptor = open(s->path, AS_FOLDER);
    if (s->descriptor < 0) return errno == ENOENT ? WH_OK : wh_path_fail("open", s->path);
    s->open = true;
    flock(s->descriptor, LOCK_EX); /* where folders cannot be locked, none is ever removed */
    if (access(s->path, F_OK) != 0) remove_hidden(s);
    return WH_OK;
}

static wh_status make_parents(wh_staging *s) {
    char folder[PATH_MAX] = "";
    for (int end = 1; s->parent[end]; end++) {
        if (s->parent[end] != '/') continue;
        memcpy(folder, s->parent, end);
        s->made[end] = mkdir(folder, 0777) == 0;
        if (!s->made[end] && errno != EEXIST) return wh_path_fail("create", folder);
    }
    return WH_OK;
}

/* One that is no longer empty stays. */
static void remove_parents(const wh_staging *s) {
    char folder[PATH_MAX];
    memcpy(folder, s->parent, sizeof folder);
    for (int end = PATH_MAX - 1; end > 0; end--) {
        folder[end] = '\0';
        if (s->made[end]) rmdir(folder);
    }
}

wh_status wh_staging_open(wh_staging *s, const char *target, const char *source) {
    WH_TRY(name_target(s, target));
    WH_TRY(refuse_existing(s->target));
    if (lies_in(s->parent, source))
        return WH_FAIL(WH_INVALID, "%s is inside the model's folder %s; choose a place outside it",
                       s->target, source);
    WH_TRY(make_parents(s));
    sweep(s->parent, source);
    while (!s->open) WH_TRY(try_to_create(s));
    return WH_OK;
}

static wh_status rename_without_replacing(const wh_staging *s) {
    if (renameat2(AT_FDCWD, s->path, AT_FDCWD, s->target, RENAME_NOREPLACE) == 0) return WH_OK;
    /* Network file systems lack that flag. There, only an empty folder could be replaced. */
    WH_TRY(refuse_existing(s->target));
    return rename(s->path, s->target) == 0 ? WH_OK : wh_path_fail("create", s->target);
}

/* An nftw callback, which puts a file, or the names in a folder, on the disk. */
static int sync_path(const char *path, const struct stat *info, int kind, struct FTW *position) {
    (void)info, (void)kind, (void)position;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    bool synced = descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL);
    if (descriptor >= 0) close(descriptor);
    return !synced;
}

wh_status wh_staging_publish(wh_staging *s) {
    if (nftw(s->path, sync_path, 2, FTW_PHYS) != 0) return wh_path_fail("write", s->path);
    WH_TRY(rename_without_replacing(s));
    s->published = true;
    s->open = false;
    memset(s->made, false, sizeof s->made);
    close(s->descriptor);
    sync_path(s->parent, NULL, 0, NULL);
    return WH_OK;
}

void wh_staging_close(wh_staging *s) {
    remove_hidden(s);
    remove_parents(s);
}
