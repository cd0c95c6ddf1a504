/* Reading a JSON file. */
#ifndef WH_CHECKPOINT_JSON_FILE_H
#define WH_CHECKPOINT_JSON_FILE_H

#include <jansson.h>

#include "writehead/base.h"

enum { WH_MAX_JSON_MIB = 128 };

/* Parses a UTF-8 file that holds one object; the caller owns *object. WH_NOT_FOUND if there is no
 * such file. A broken one gets its path, line and cause.
 *
 * These files are written by Python and for it. So the last of two equal keys counts, and an
 * integer past 64 bits is read as a real. Infinity, -Infinity and NaN are read as strings: they
 * are harmless where nothing looks at them, and are refused where a number is needed. */
wh_status wh_json_read_file(const char *path, json_t **object);

/* The same for a file's content, which messages call `name`. */
wh_status wh_json_read_text(const char *name, const char *text, json_t **object);

/* The same for the one value that such a text starts with, whose bytes go in *used. NULL, with no
 * message, if it is not valid. */
json_t *wh_json_read_front(const char *text, size_t length, size_t *used);

/* json_loadb, whatever the locale. */
json_t *wh_json_parse(const char *text, size_t length, size_t flags, json_error_t *error);

#endif
