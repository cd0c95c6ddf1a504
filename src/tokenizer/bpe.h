/* The model: byte-pair encoding of one word. */
#ifndef WH_TOKENIZER_BPE_H
#define WH_TOKENIZER_BPE_H

#include <stdatomic.h>

#include "tokenizer/alphabet.h"
#include "tokenizer/merges.h"

typedef struct wh_bpe {
    wh_vocabulary vocabulary;
    wh_merges merges;
    int32_t character_ids[WH_ALPHABET_END]; /* spares most characters a hash lookup */
    /* What spells a character with no token: its bytes with byte_fallback, or else unk_token. Where
     * both are WH_NO_ID, it is dropped. */
    int32_t byte_ids[256], unknown_id;
    bool unknown_missing; /* the file names an unk_token that it lacks */
    bool fuse_unknown;
    bool ignore_merges; /* a word that is a token is taken whole */
    /* For each id, whether merging its text has been seen to give just that id: bit 0 in any text,
     * and bit 1 with avoid_reserved. Most words are such tokens. Encoding fills this in, so
     * that opening need not try them all. */
    atomic_uchar *known_whole;
} wh_bpe;

/* Fills a zeroed struct, which is to be freed after a failure too. */
wh_status wh_bpe_load(wh_bpe *bpe, const wh_source *source);
void wh_bpe_free(wh_bpe *bpe);

/* One encode call's scratch, and where its ids go. */
typedef struct wh_bpe_run {
    const wh_bpe *bpe;
    wh_list *ids;
    bool avoid_reserved; /* spell a reserved token's text with other tokens */
    wh_list symbols, tree;
} wh_bpe_run;

/* The sink that takes words and appends their ids. */
wh_sink wh_bpe_sink(wh_bpe_run *run);
void wh_bpe_run_free(wh_bpe_run *run);

#endif
