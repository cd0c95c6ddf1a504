/* Paths, whole files and the text in them. */
#ifndef WH_CHECKPOINT_FILES_H
#define WH_CHECKPOINT_FILES_H

#include <limits.h>
#include <stdatomic.h>
#include <time.h>

#include "base/error.h"

/* strdup that reports its failure. */
wh_status wh_text_copy(const char *text, char **copy);

bool wh_text_ends_with(const char *text, const char *end);

/* The bytes of the UTF-8 BOM that a text starts with, or 0. */
size_t wh_byte_order_mark_length(const char *text, size_t length);

/* Finds a key or a token in the text that a user saved: one word of printable ASCII, which may be
 * empty, between any white space. NULL if the text holds anything else. */
const char *wh_text_only_word(const char *text, size_t *length);

#define WH_WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

/* Whether a name is of a file that is not hidden, and leads to no other folder. */
bool wh_is_plain_name(const char *name);

/* Refuses a path that does not fit. path must not be among the arguments. */
wh_status wh_path_format(char path[PATH_MAX], const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Makes the folders above path. */
wh_status wh_path_make_parents(const char *path);

/* Fails with errno's cause: "cannot ACTION PATH: cause". */
wh_status wh_path_fail(const char *action, const char *path);

/* A regular file that is read in pieces, from any thread. Files are never mapped, since reading a
 * mapping after its file has shrunk raises SIGBUS. A zeroed struct is no file. */
typedef struct wh_input_file {
    char *path;
    int descriptor;
    size_t bytes;
    struct timespec modified;
    atomic_int error; /* of a read that failed: its errno, or EOF */
} wh_input_file;

/* Refuses what a broken download leaves in a file's place: nothing, or a Git LFS pointer. The
 * caller closes the file, even after a failure. */
wh_status wh_file_open(const char *path, wh_input_file *file);
void wh_file_close(wh_input_file *file);

/* A read that fails gives zeros, and wh_file_check reports it. */
void wh_file_read(wh_input_file *file, int64_t offset, size_t bytes, void *to);

/* Fails if a read did, or if the file has been changed or replaced since it was opened. */
wh_status wh_file_check(const wh_input_file *file);

/* A copy in memory of a JSON file or a template. A zeroed struct is no file. */
typedef struct wh_whole_file {
    const char *data;
    size_t bytes;
} wh_whole_file;

wh_status wh_file_read_whole(const char *path, wh_whole_file *file);
void wh_file_free(wh_whole_file *file);

bool wh_file_starts_with(const wh_whole_file *file, const char *prefix);

#endif
