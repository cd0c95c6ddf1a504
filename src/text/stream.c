/* Lists that grow by doubling. */
#include "text/stream.h"

#include <stdlib.h>

#include "base/sizes.h"

enum { LEAST_BYTES = 256 };

wh_status wh_list_grow(wh_list *list, size_t bytes) {
    size_t capacity = wh_size_add(list->capacity + list->bytes + LEAST_BYTES, bytes);
    void *data = realloc(list->data, capacity);
    if (!data) return WH_FAIL(WH_NO_MEMORY, "out of memory: %zu bytes for text", capacity);
    list->data = data;
    list->capacity = capacity;
    return WH_OK;
}
