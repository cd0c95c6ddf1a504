/* Paths, whole files and the text in them. */
#include "checkpoint/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_WHOLE_MIB = 128 };

wh_status wh_text_copy(const char *text, char **copy) {
    *copy = strdup(text);
    return *copy ? WH_OK : WH_FAIL(WH_NO_MEMORY, "out of memory for a copy of %s", text);
}

bool wh_text_ends_with(const char *text, const char *end) {
    size_t length = strlen(text), end_length = strlen(end);
    return length >= end_length && strcmp(text + length - end_length, end) == 0;
}

size_t wh_byte_order_mark_length(const char *text, size_t length) {
    return length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
}

const char *wh_text_only_word(const char *text, size_t *length) {
    static const char space[] = " \t\r\n";
    text += wh_byte_order_mark_length(text, strlen(text));
    const char *word = text + strspn(text, space), *end = word;
    while (*end > ' ' && *end <= '~') end++;
    *length = end - word;
    return end[strspn(end, space)] ? NULL : word;
}

bool wh_is_plain_name(const char *name) {
    return name[0] && name[0] != '.' && !strpbrk(name, "/\\");
}

wh_status wh_path_format(char path[PATH_MAX], const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    if (length >= 0 && length < PATH_MAX) return WH_OK;
    return WH_FAIL(WH_INVALID, "the path %.80s... is longer than %d bytes", path, PATH_MAX - 1);
}

wh_status wh_path_fail(const char *action, const char *path) {
    return WH_FAIL(WH_IO, "cannot %s %s: %s", action, path, strerror(errno));
}

wh_status wh_path_make_parents(const char *path) {
    char folder[PATH_MAX];
    WH_TRY(wh_path_format(folder, "%s", path));
    for (char *end = strchr(folder + 1, '/'); end; end = strchr(end + 1, '/')) {
        *end = '\0';
        if (mkdir(folder, 0777) != 0 && errno != EEXIST) return wh_path_fail("create", folder);
        *end = '/';
    }
    return WH_OK;
}

static wh_status refuse_lfs_pointer(wh_input_file *file) {
    static const char pointer[] = "version https://git-lfs";
    char start[sizeof pointer] = "";
    if (file->bytes >= strlen(pointer)) wh_file_read(file, 0, strlen(pointer), start);
    if (strcmp(start, pointer) != 0) return WH_OK;
    return WH_FAIL(WH_CORRUPT,
                   "%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                   file->path);
}

wh_status wh_file_open(const char *path, wh_input_file *file) {
    *file = (wh_input_file){0};
    WH_TRY(wh_text_copy(path, &file->path));
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->descriptor < 0 && errno == ENOENT)
        return WH_FAIL(WH_NOT_FOUND, "%s does not exist", path);
    struct stat info;
    if (file->descriptor < 0 || fstat(file->descriptor, &info) != 0)
        return wh_path_fail("open", path);
    if (!S_ISREG(info.st_mode)) return WH_FAIL(WH_IO, "%s is not a regular file", path);
    if (info.st_size == 0)
        return WH_FAIL(WH_CORRUPT, "%s is empty; delete it and download it again", path);
    file->bytes = info.st_size;
    file->modified = info.st_mtim;
    return refuse_lfs_pointer(file);
}

void wh_file_close(wh_input_file *file) {
    if (file->path && file->descriptor >= 0) close(file->descriptor);
    free(file->path);
    file->path = NULL;
}

void wh_file_read(wh_input_file *file, int64_t offset, size_t bytes, void *to) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(file->descriptor, (char *)to + done, bytes - done, offset + done);
        if (got > 0) {
            done += got;
        } else if (got == 0 || errno != EINTR) {
            file->error = got == 0 ? EOF : errno;
            memset(to, 0, bytes);
            return;
        }
    }
}

wh_status wh_file_check(const wh_input_file *file) {
    struct stat held, named;
    if (file->error > 0) errno = file->error;
    if (file->error > 0 || fstat(file->descriptor, &held) != 0)
        return wh_path_fail("read", file->path);
    const char *change = NULL;
    if (file->error == EOF || (size_t)held.st_size < file->bytes) change = "cut short";
    else if ((size_t)held.st_size > file->bytes || held.st_mtim.tv_sec != file->modified.tv_sec ||
             held.st_mtim.tv_nsec != file->modified.tv_nsec)
        change = "changed";
    else if (stat(file->path, &named) == 0 && named.st_ino != held.st_ino) change = "replaced";
    if (!change) return WH_OK;
    return WH_FAIL(WH_IO, "%s was %s while it was being read; try again once it is complete",
                   file->path, change);
}

static wh_status copy_whole(wh_input_file *from, wh_whole_file *file) {
    if (from->bytes > (size_t)MAX_WHOLE_MIB << 20)
        return WH_FAIL(WH_UNSUPPORTED, "%s has %zu bytes; such a file may have at most %d MiB",
                       from->path, from->bytes, MAX_WHOLE_MIB);
    void *data = mmap(NULL, from->bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (data == MAP_FAILED) return WH_FAIL(WH_NO_MEMORY, "out of memory for %s", from->path);
    *file = (wh_whole_file){data, from->bytes};
    wh_file_read(from, 0, from->bytes, data);
    wh_status status = wh_file_check(from);
    if (status != WH_OK) wh_file_free(file);
    return status;
}

wh_status wh_file_read_whole(const char *path, wh_whole_file *file) {
    wh_input_file from;
    wh_status status = wh_file_open(path, &from);
    if (status == WH_OK) status = copy_whole(&from, file);
    wh_file_close(&from);
    return status;
}

void wh_file_free(wh_whole_file *file) {
    if (file->data) munmap((void *)file->data, file->bytes);
    *file = (wh_whole_file){0};
}

bool wh_file_starts_with(const wh_whole_file *file, const char *prefix) {
    size_t length = strlen(prefix);
    return file->bytes >= length && memcmp(file->data, prefix, length) == 0;
}
