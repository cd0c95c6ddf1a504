/* A string for each token id, in two flat blocks. */
#ifndef WH_TOKENIZER_TOKEN_TABLE_H
#define WH_TOKENIZER_TOKEN_TABLE_H

#include "tokenizer/text.h"

/* A zeroed struct is empty. */
typedef struct wh_token_table {
    wh_list places; /* where each id's bytes are */
    wh_list bytes;
} wh_token_table;

wh_status wh_token_table_set(wh_token_table *table, int32_t id, wh_span bytes);
void wh_token_table_free(wh_token_table *table);

/* data is NULL if the id has no string; otherwise a NUL follows the bytes. */
wh_span wh_token_table_get(const wh_token_table *table, int32_t id);

/* The first id past all that have a string. */
int32_t wh_token_table_end(const wh_token_table *table);

#endif
