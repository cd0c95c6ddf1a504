/* Memory for weights, which is freed all at once. Small matrices that lie together in it get huge
 * pages, which they could not get alone. */
#ifndef WH_NN_ARENA_H
#define WH_NN_ARENA_H

#include "base/error.h"

/* A zeroed struct is an empty arena. */
typedef struct wh_arena {
    struct wh_region *last;
    struct wh_linear *last_matrix;
} wh_arena;

/* Zeroed memory, aligned to WH_LINE. NULL, with the message set, on failure. */
WH_PRIVATE_API void *wh_arena_take(wh_arena *arena, size_t bytes, const char *what);
WH_PRIVATE_API void wh_arena_free(wh_arena *arena);

/* An f32 copy of data[count], or NULL if data is. */
WH_PRIVATE_API wh_status wh_arena_copy_floats(wh_arena *arena, const void *data, wh_type type,
                                              int count, float **floats);

#endif
