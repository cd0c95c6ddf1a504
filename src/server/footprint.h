/* The memory that a request will take, worked out before it is taken. The figures are rounded up
 * from what jansson, the engine and glibc's malloc use. */
#ifndef WH_SERVER_FOOTPRINT_H
#define WH_SERVER_FOOTPRINT_H

#include "server/request.h"

/* Of the tree that a JSON text is parsed into. The text need not be valid. */
size_t footprint_of_json(wh_span text);

/* Of a request that has been read, and of the engine's copies of its prompts and settings. */
size_t footprint_of_request(const request *r);

/* What the engine adds to that for each token that it generates. */
size_t footprint_of_token(const request *r);

#endif
