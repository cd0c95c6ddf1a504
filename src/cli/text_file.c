/* Reads a text file so that the editor which saved it does not change its tokens. */
#include "cli/cli.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"

enum { MAX_MIB = 256 };

static wh_status copy_lines(const char *path, FILE *from, FILE *to) {
    size_t bytes = 0;
    for (int byte, previous = 0; (byte = getc_unlocked(from)) != EOF; previous = byte) {
        if (byte == '\0')
            return WH_FAIL(WH_CORRUPT, "%s holds a NUL byte; save it as UTF-8 text", path);
        if (++bytes > (size_t)MAX_MIB << 20)
            return WH_FAIL(WH_INVALID, "%s is over the limit of %d MiB", path, MAX_MIB);
        if (byte == '\n' && previous == '\r') continue;
        if (putc_unlocked(byte == '\r' ? '\n' : byte, to) == EOF) break;
    }
    if (ferror(from) || !feof(from) || fflush(to) != 0)
        return WH_FAIL(WH_IO, "%s: %s", path, strerror(errno));
    return WH_OK;
}

wh_status text_file_read(const char *path, char **text) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "re");
    if (!file) return WH_FAIL(WH_IO, "%s: %s", path, strerror(errno));
    size_t length;
    FILE *memory = open_memstream(text, &length);
    wh_status status = memory ? copy_lines(path, file, memory)
                              : WH_FAIL(WH_NO_MEMORY, "%s: %s", path, strerror(errno));
    if (memory) fclose(memory);
    if (file != stdin) fclose(file);

    if (status == WH_OK && strncmp(*text, "\xEF\xBB\xBF", 3) == 0)
        memmove(*text, *text + 3, length - 2);
    return status;
}
