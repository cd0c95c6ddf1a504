/* The `read` functions of the table of families. */
#ifndef WH_MODEL_PARTICULARS_H
#define WH_MODEL_PARTICULARS_H

#include "model/architecture.h"

/* For a family that has nothing of its own. */
wh_status wh_read_rope(const wh_config *config, wh_architecture *a);

wh_status wh_read_falcon(const wh_config *config, wh_architecture *a);
wh_status wh_read_chatglm(const wh_config *config, wh_architecture *a);
wh_status wh_read_gemma3(const wh_config *config, wh_architecture *a);
wh_status wh_read_deepseek_v2(const wh_config *config, wh_architecture *a);
wh_status wh_read_deepseek_v3(const wh_config *config, wh_architecture *a);

#endif
