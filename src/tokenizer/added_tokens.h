/* Tokens that are found in the text before it is cut into words, such as <|endoftext|>. */
#ifndef WH_TOKENIZER_ADDED_TOKENS_H
#define WH_TOKENIZER_ADDED_TOKENS_H

#include "tokenizer/normalizer.h"
#include "tokenizer/vocabulary.h"

typedef struct wh_token_set {
    wh_list nodes;       /* a trie */
    uint32_t roots[256]; /* the node of each first byte; 0 for none */
} wh_token_set;

typedef struct wh_added_tokens {
    wh_token_set raw, normalized; /* sought before and after the normaliser */
    json_t *ids;                  /* by content */
    bool split_special;           /* set before loading: special tokens are left as text */
} wh_added_tokens;

/* Fills a zeroed struct, which is to be freed after a failure too, and defines the tokens' ids. */
wh_status wh_added_tokens_load(wh_added_tokens *added, json_t *file,
                               const wh_normalizer *normalizer, wh_vocabulary *vocabulary);
void wh_added_tokens_free(wh_added_tokens *added);

/* In the text's order, appends each token found to ids and gives the rest to the sink. The leftmost
 * token wins, and then the longest; a reserved one is not found where any of it is quoted. */
wh_status wh_token_set_split(const wh_token_set *set, wh_passage passage, wh_list *ids,
                             wh_sink rest);

#endif
