/* The files of a converted checkpoint other than its weights. */
#ifndef WH_CONVERT_SIDE_FILES_H
#define WH_CONVERT_SIDE_FILES_H

#include "writehead/model.h"

/* Writes config.json for kv_heads into the folder, and copies what wh_list_side_files finds. */
wh_status wh_write_side_files(const wh_model *model, int kv_heads, const char *folder);

#endif
