/* A fast 64-bit hash. It detects accidents, not forgeries. */
#ifndef WH_BASE_HASH_H
#define WH_BASE_HASH_H

#include "base/error.h"

/* XXH64. Snapshots store its values, so it can never change. */
WH_PRIVATE_API uint64_t wh_hash(const void *data, size_t bytes, uint64_t seed);

#endif
