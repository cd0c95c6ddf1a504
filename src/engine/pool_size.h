/* How a budget of bytes becomes a cache's room. */
#ifndef WH_ENGINE_POOL_SIZE_H
#define WH_ENGINE_POOL_SIZE_H

#include "writehead/engine.h"

/* Sets the room of `cache` for an engine with these settings, and lowers info->context to what one
 * sequence can reach in it. */
wh_status wh_size_pool(const wh_engine_desc *desc, wh_engine_info *info, wh_cache_desc *cache);

#endif
