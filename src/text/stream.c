/* Lists that grow by doubling. */
#include "text/stream.h"

#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"

enum { LEAST_BYTES = 256 };

wh_status wh_list_reserve(wh_list *list, size_t bytes) {
    if (list->data && bytes <= list->capacity - list->bytes) return WH_OK;
    size_t capacity = wh_size_add(list->capacity + list->bytes + LEAST_BYTES, bytes);
    void *data = realloc(list->data, capacity);
    if (!data) return WH_FAIL(WH_NO_MEMORY, "out of memory: %zu bytes for tokenizing", capacity);
    list->data = data;
    list->capacity = capacity;
    return WH_OK;
}

wh_status wh_list_append(wh_list *list, const void *data, size_t bytes) {
    WH_TRY(wh_list_reserve(list, bytes));
    if (bytes) memcpy((char *)list->data + list->bytes, data, bytes);
    list->bytes += bytes;
    return WH_OK;
}
