/* Joins a word's neighbouring symbols, lowest rank first and then leftmost, in n log n time. */
#include "tokenizer/bpe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "tokenizer/text.h"

#define NONE UINT32_MAX

/* Files switch a setting off as null, false, 0 or "". */
static bool is_off(const json_t *value) {
    return !wh_field_is_set(value) || json_is_false(value) ||
           (json_is_number(value) && json_number_value(value) == 0) ||
           (json_is_string(value) && json_string_length(value) == 0);
}

static wh_status check_settings(json_t *model) {
    static const char *const refused[] = {"dropout", "continuing_subword_prefix",
                                          "end_of_word_suffix"};
    /* Older files, GPT-2's among them, do not name the type. */
    const char *type = json_object_get(model, "merges") ? "BPE" : "without merges";
    WH_TRY(wh_fields_read(model, "model", "{s?s}", "type", &type));
    if (strcmp(type, "BPE") != 0)
        return WH_FAIL(WH_UNSUPPORTED, "the model %s is not supported; only BPE is", type);
    for (size_t i = 0; i < WH_COUNT(refused); i++)
        if (!is_off(json_object_get(model, refused[i])))
            return WH_FAIL(WH_UNSUPPORTED, "BPE with %s is not supported", refused[i]);
    return WH_OK;
}

static void find_first_symbols(wh_bpe *bpe, bool byte_fallback) {
    for (int32_t code = 0; code < WH_ALPHABET_END; code++) {
        char text[WH_UTF8_MAX];
        size_t length = utf8proc_encode_char(code, (uint8_t *)text);
        bpe->character_ids[code] = wh_vocabulary_find(&bpe->vocabulary, (wh_span){text, length});
    }
    for (unsigned byte = 0; byte < WH_COUNT(bpe->byte_ids); byte++) {
        char text[sizeof "<0x00>"];
        wh_span token = {text, snprintf(text, sizeof text, "<0x%02X>", byte)};
        bpe->byte_ids[byte] =
            byte_fallback ? wh_vocabulary_find(&bpe->vocabulary, token) : WH_NO_ID;
    }
}

wh_status wh_bpe_load(wh_bpe *bpe, const wh_source *source) {
    json_t *model = json_object_get(source->settings, "model"), *unknown = NULL;
    WH_TRY(check_settings(model));
    int fuse_unknown = false, ignore_merges = false;
    WH_TRY(wh_fields_read(model, "model", "{s?o, s?b, s?b}", "unk_token", &unknown, "fuse_unk",
                          &fuse_unknown, "ignore_merges", &ignore_merges));
    bpe->fuse_unknown = fuse_unknown;
    bpe->ignore_merges = ignore_merges;
    WH_TRY(wh_vocabulary_load(&bpe->vocabulary, source));
    bpe->known_whole = wh_calloc(wh_token_table_end(&bpe->vocabulary.texts),
                                 sizeof *bpe->known_whole, "the vocabulary");
    if (!bpe->known_whole) return WH_NO_MEMORY;
    bpe->unknown_id = WH_NO_ID;
    if (wh_field_is_set(unknown)) {
        if (!json_is_string(unknown)) return WH_FAIL(WH_CORRUPT, "unk_token must be a string");
        bpe->unknown_id = wh_vocabulary_find(&bpe->vocabulary, wh_field_span(unknown));
        bpe->unknown_missing = bpe->unknown_id == WH_NO_ID;
    }
    find_first_symbols(bpe, json_is_true(json_object_get(model, "byte_fallback")));
    return wh_merges_load(&bpe->merges, source, &bpe->vocabulary);
}

void wh_bpe_free(wh_bpe *bpe) {
    wh_vocabulary_free(&bpe->vocabulary);
    wh_merges_free(&bpe->merges);
    free(bpe->known_whole);
}

/* A word is a linked list over its characters' places. */
typedef struct symbol {
    int32_t id;
    uint32_t previous, next;
} symbol;

/* A tournament over the places. Leaf `count + i` holds the rank of the merge of symbol i with its
 * next above i itself, and each node the least of its two children, so node 1 is the next merge. */
typedef struct word {
    const wh_bpe_run *run;
    const wh_merges *merges;
    symbol *symbols; /* [count] */
    uint64_t *tree;  /* [2 * count] */
    size_t count;
} word;

#define NO_MERGE UINT64_MAX

static bool is_usable(const wh_bpe_run *run, int32_t id) {
    return id != WH_NO_ID &&
           !(run->avoid_reserved && wh_vocabulary_is_reserved(&run->bpe->vocabulary, id));
}

static const wh_bpe_merge *merge_at(const word *w, uint32_t place) {
    const symbol *left = &w->symbols[place];
    return wh_merges_find(w->merges, left->id, w->symbols[left->next].id);
}

static uint64_t leaf_of(const word *w, uint32_t place) {
    uint64_t rank = w->symbols[place].next == NONE ? 0 : merge_at(w, place)->rank;
    return rank ? rank << 32 | place : NO_MERGE;
}

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void set_leaf(word *w, uint32_t place, uint64_t value) {
    for (size_t node = w->count + place; node > 1; node /= 2) {
        w->tree[node] = value;
        value = least(value, w->tree[node ^ 1]);
    }
    w->tree[1] = value;
}

static void merge_all(word *w) {
    for (size_t place = 0; place < w->count; place++) w->tree[w->count + place] = leaf_of(w, place);
    for (size_t node = w->count - 1; node > 0; node--)
        w->tree[node] = least(w->tree[2 * node], w->tree[2 * node + 1]);
    while (w->tree[1] != NO_MERGE) {
        uint32_t place = (uint32_t)w->tree[1];
        symbol *left = &w->symbols[place];
        int32_t joined = merge_at(w, place)->joined;
        if (!is_usable(w->run, joined)) {
            set_leaf(w, place, NO_MERGE);
            continue;
        }
        left->id = joined;
        set_leaf(w, left->next, NO_MERGE);
        left->next = w->symbols[left->next].next;
        if (left->next != NONE) w->symbols[left->next].previous = place;
        set_leaf(w, place, leaf_of(w, place));
        if (left->previous != NONE) set_leaf(w, left->previous, leaf_of(w, left->previous));
    }
}

/* Merges the symbols that have been added, appends their ids, and starts afresh. */
static wh_status flush(wh_bpe_run *run) {
    word w = {run, &run->bpe->merges, run->symbols.data,
              .count = run->symbols.bytes / sizeof(symbol)};
    if (!w.count) return WH_OK;
    if (w.count >= NONE) return WH_FAIL(WH_INVALID, "the text has a word of 4 GiB or more");
    run->symbols.bytes = 0;
    w.symbols[w.count - 1].next = NONE;
    WH_TRY(wh_list_reserve(&run->tree, 2 * w.count * sizeof *w.tree));
    w.tree = run->tree.data;
    merge_all(&w);
    for (uint32_t place = 0; place != NONE; place = w.symbols[place].next)
        WH_TRY(wh_list_append(run->ids, &w.symbols[place].id, sizeof(int32_t)));
    return WH_OK;
}

static wh_status add_symbol(wh_bpe_run *run, int32_t id) {
    wh_list *symbols = &run->symbols;
    WH_TRY(wh_list_reserve(symbols, sizeof(symbol)));
    uint32_t place = symbols->bytes / sizeof(symbol);
    ((symbol *)symbols->data)[place] = (symbol){id, place ? place - 1 : NONE, place + 1};
    symbols->bytes += sizeof(symbol);
    return WH_OK;
}

static wh_status add_owed_unknown(wh_bpe_run *run, bool *owed) {
    if (!*owed) return WH_OK;
    *owed = false;
    return add_symbol(run, run->bpe->unknown_id);
}

/* For a character with no token. As in `tokenizers`, an unknown token is owed until a character
 * that has a token, so it follows any bytes in between. */
static wh_status add_stranger(wh_bpe_run *run, wh_span character, bool *unknown_owed) {
    const wh_bpe *bpe = run->bpe;
    const uint8_t *bytes = (const uint8_t *)character.data;
    size_t spelled = 0;
    while (spelled < character.length && bpe->byte_ids[bytes[spelled]] != WH_NO_ID) spelled++;
    if (spelled == character.length) {
        for (size_t i = 0; i < spelled; i++) WH_TRY(add_symbol(run, bpe->byte_ids[bytes[i]]));
        return WH_OK;
    }
    if (bpe->unknown_missing)
        return WH_FAIL(WH_CORRUPT,
                       "the text needs the tokenizer's unk_token, which is not in its vocab");
    if (!bpe->fuse_unknown) WH_TRY(add_owed_unknown(run, unknown_owed));
    *unknown_owed = bpe->unknown_id != WH_NO_ID;
    return WH_OK;
}

/* With no pre-tokenizer a word is the whole text. Merging each stretch between characters that no
 * token spans gives the same ids, and keeps the tournament within the CPU's cache. */
static wh_status merge_word(wh_bpe_run *run, wh_span text) {
    const wh_bpe *bpe = run->bpe;
    bool unknown_owed = false;
    int32_t previous = -1; /* the character before, if it has a token */
    for (size_t start = 0, end = 0; start < text.length; start = end) {
        int32_t code = wh_utf8_next(text, &end);
        wh_span character = wh_span_slice(text, start, end);
        int32_t id = code < WH_ALPHABET_END ? bpe->character_ids[code]
                                            : wh_vocabulary_find(&bpe->vocabulary, character);
        if (!is_usable(run, id)) {
            WH_TRY(add_stranger(run, character, &unknown_owed));
            previous = -1;
            continue;
        }
        if (previous >= 0 && !wh_merges_may_join(&bpe->merges, previous, code)) WH_TRY(flush(run));
        WH_TRY(add_owed_unknown(run, &unknown_owed));
        WH_TRY(add_symbol(run, id));
        previous = code;
    }
    WH_TRY(add_owed_unknown(run, &unknown_owed));
    return flush(run);
}

static wh_status encode_word(void *state, wh_span text) {
    wh_bpe_run *run = state;
    int32_t whole = wh_vocabulary_find(&run->bpe->vocabulary, text);
    if (!is_usable(run, whole)) return merge_word(run, text);
    atomic_uchar *known = &run->bpe->known_whole[whole];
    unsigned char flag = 1 << run->avoid_reserved;
    if (run->bpe->ignore_merges || atomic_load_explicit(known, memory_order_relaxed) & flag)
        return wh_list_append(run->ids, &whole, sizeof whole);
    size_t before = run->ids->bytes;
    WH_TRY(merge_word(run, text));
    if (run->ids->bytes == before + sizeof whole &&
        ((int32_t *)run->ids->data)[before / sizeof whole] == whole)
        atomic_fetch_or_explicit(known, flag, memory_order_relaxed);
    return WH_OK;
}

wh_sink wh_bpe_sink(wh_bpe_run *run) { return (wh_sink){encode_word, run}; }

void wh_bpe_run_free(wh_bpe_run *run) {
    free(run->symbols.data);
    free(run->tree.data);
}
