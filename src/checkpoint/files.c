/* Paths, whole files and the text in them. */
#include "checkpoint/files.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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

static wh_status map_descriptor(int descriptor, const char *path, wh_mapped_file *file) {
    struct stat info;
    if (fstat(descriptor, &info) != 0) return wh_path_fail("read", path);
    if (!S_ISREG(info.st_mode)) return WH_FAIL(WH_IO, "%s is not a regular file", path);
    if (info.st_size == 0)
        return WH_FAIL(WH_CORRUPT, "%s is empty; delete it and download it again", path);
    void *data = mmap(NULL, info.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return wh_path_fail("map", path);
    *file = (wh_mapped_file){data, info.st_size};
    return WH_OK;
}

wh_status wh_file_map(const char *path, wh_mapped_file *file) {
    /* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0 && errno == ENOENT) return WH_FAIL(WH_NOT_FOUND, "%s does not exist", path);
    if (descriptor < 0) return wh_path_fail("open", path);
    wh_status status = map_descriptor(descriptor, path, file);
    close(descriptor);
    if (status != WH_OK || !wh_file_starts_with(file, "version https://git-lfs")) return status;
    wh_file_unmap(file);
    return WH_FAIL(WH_CORRUPT,
                   "%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                   path);
}

void wh_file_unmap(wh_mapped_file *file) {
    if (file->data) munmap((void *)file->data, file->bytes);
    *file = (wh_mapped_file){0};
}

bool wh_file_starts_with(const wh_mapped_file *file, const char *prefix) {
    size_t length = strlen(prefix);
    return file->bytes >= length && memcmp(file->data, prefix, length) == 0;
}

static bool hash_stream(FILE *file, unsigned char *digest) {
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool good = hash && EVP_DigestInit_ex(hash, EVP_sha256(), NULL);
    char block[1 << 16];
    while (good && !feof(file))
        good = EVP_DigestUpdate(hash, block, fread(block, 1, sizeof block, file)) && !ferror(file);
    good = good && EVP_DigestFinal_ex(hash, digest, NULL);
    EVP_MD_CTX_free(hash);
    return good;
}

wh_status wh_file_sha256(const char *path, char digits[WH_SHA256_DIGITS + 1]) {
    FILE *file = fopen(path, "re");
    if (!file) return wh_path_fail("open", path);
    unsigned char digest[WH_SHA256_DIGITS / 2];
    wh_status status = hash_stream(file, digest) ? WH_OK : wh_path_fail("hash", path);
    fclose(file);
    WH_TRY(status);
    for (size_t i = 0; i < sizeof digest; i++) snprintf(digits + 2 * i, 3, "%02x", digest[i]);
    return WH_OK;
}
