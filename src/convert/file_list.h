/* Which of a checkpoint's files go into a conversion of it. */
#ifndef WH_CONVERT_FILE_LIST_H
#define WH_CONVERT_FILE_LIST_H

#include <jansson.h>

#include "checkpoint/checkpoint.h"

/* The folders inside a checkpoint that transformers reads, each with its slash; then NULL. */
extern const char *const wh_inner_folders[];

/* Fetches the files, and maps the name of each to its local path in the object `files`. They are
 * all that transformers or writehead reads but for weights and adapters, and the licence. */
wh_status wh_list_side_files(wh_checkpoint *checkpoint, json_t *files);

#endif
