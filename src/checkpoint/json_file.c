/* Reads a JSON file through jansson. */
#include "checkpoint/json_file.h"

#include <errno.h>
#include <string.h>

#include "base/error.h"

wh_status wh_json_read_file(const char *path, json_t **object) {
    FILE *file = fopen(path, "re");
    if (!file)
        return WH_FAIL(errno == ENOENT ? WH_NOT_FOUND : WH_IO, "%s: %s", path, strerror(errno));
    json_error_t error;
    *object = json_loadf(file, JSON_ALLOW_NUL, &error);
    fclose(file);
    if (!*object) return WH_FAIL(WH_CORRUPT, "%s, line %d: %s", path, error.line, error.text);
    return WH_OK;
}
