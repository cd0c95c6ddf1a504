/* Strings are appended as they are set, so ids may come in any order. */
#include "tokenizer/token_table.h"

#include <stdlib.h>

/* Offsets into the bytes. The end is past the string's NUL, so it is 0 only for an unused id. */
typedef struct place {
    size_t start, end;
} place;

int32_t wh_token_table_end(const wh_token_table *table) {
    return table->places.bytes / sizeof(place);
}

wh_status wh_token_table_set(wh_token_table *table, int32_t id, wh_span bytes) {
    while (wh_token_table_end(table) <= id)
        WH_TRY(wh_list_append(&table->places, &(place){0}, sizeof(place)));
    size_t start = table->bytes.bytes;
    WH_TRY(wh_list_append(&table->bytes, bytes.data, bytes.length));
    WH_TRY(wh_list_append(&table->bytes, "", 1));
    ((place *)table->places.data)[id] = (place){start, table->bytes.bytes};
    return WH_OK;
}

wh_span wh_token_table_get(const wh_token_table *table, int32_t id) {
    const place *places = table->places.data;
    if (id < 0 || id >= wh_token_table_end(table) || !places[id].end) return (wh_span){0};
    return wh_span_slice(wh_list_span(&table->bytes), places[id].start, places[id].end - 1);
}

void wh_token_table_free(wh_token_table *table) {
    free(table->places.data);
    free(table->bytes.data);
}
