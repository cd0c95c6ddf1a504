/* Reading a JSON file. */
#ifndef WH_CHECKPOINT_JSON_FILE_H
#define WH_CHECKPOINT_JSON_FILE_H

#include <jansson.h>

#include "writehead/base.h"

/* Parses a file that holds one object; the caller owns *object. WH_NOT_FOUND if there is no such
 * file. A broken one gets its path, line and cause. */
wh_status wh_json_read_file(const char *path, json_t **object);

#endif
