/* Changes one place in a JSON tree, with parts of the seeds, words and awkward numbers. */
#include "mutate.h"

#include <stdlib.h>

#include "base/sizes.h"
#include "fuzz.h"
#include "libfuzzer.h"
#include "tokenizer/json.h"

enum { MAX_STRING = 2048, MAX_REPEATS = 300 };

static json_t *documents, *words, *strings;
static json_t *members; /* every [key, value] of the seeds; a list's items have the key "" */
static unsigned short random_state[3];

static size_t below(size_t count) { return count ? nrand48(random_state) % count : 0; }
static json_t *any_of(const json_t *list) {
    return json_array_get(list, below(json_array_size(list)));
}

/* ---- The material ---- */

/* Appends [key, value, parent, index] for every value inside. */
static void list_members(json_t *parent, json_t *list) {
    const char *key;
    json_t *value;
    size_t index;
    json_object_foreach(parent, key, value) {
        json_array_append_new(list, json_pack("[sOOi]", key, value, parent, 0));
        list_members(value, list);
    }
    json_array_foreach(parent, index, value) {
        json_array_append_new(list, json_pack("[sOOi]", "", value, parent, (int)index));
        list_members(value, list);
    }
}

typedef struct member {
    const char *key;
    json_t *value, *parent;
    int index;
} member;

static member member_of(json_t *entry) {
    member m;
    CHECK(json_unpack(entry, "[sooi]", &m.key, &m.value, &m.parent, &m.index) == 0);
    return m;
}

void mutate_start(json_t *seeds, const char *words_path) {
    documents = seeds;
    words = json_array(), strings = json_array(), members = json_array();
    list_members(seeds, members);
    for (size_t i = 0; i < json_array_size(members); i++) {
        member m = member_of(json_array_get(members, i));
        if (json_is_string(m.value)) json_array_append(strings, m.value);
        json_array_append_new(words, json_string(m.key));
    }
    FILE *file = fopen(words_path, "re");
    CHECK(file);
    for (char word[128]; fscanf(file, "%127s", word) == 1;)
        json_array_append_new(words, json_string(word));
    fclose(file);
}

/* ---- New values ---- */

static json_int_t any_integer(json_int_t old) {
    static const int bits[] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  10,
                               12, 16, 20, 24, 30, 31, 32, 53, 62, 63};
    uint64_t edge = ((uint64_t)1 << bits[below(WH_COUNT(bits))]) + below(3) - 1;
    switch (below(8)) {
    case 0: return (json_int_t)((uint64_t)old + below(5) - 2);
    case 1: return old < INT32_MAX && old > INT32_MIN ? 2 * old : old / 2;
    case 2: return (json_int_t)below(10);
    case 3: return (json_int_t)below(300);
    case 4: return (json_int_t)-edge;
    default: return (json_int_t)edge;
    }
}

static json_t *any_value(void) {
    static const double reals[] = {0.0,   -0.0,   0.5, 1,   -1,   2.5,  1e-5,
                                   1e-38, 1e-300, 1e4, 3e9, 3e38, 1e308};
    switch (below(10)) {
    case 0: return json_null();
    case 1: return json_boolean(below(2));
    case 2: return json_real(reals[below(WH_COUNT(reals))]);
    case 3: return json_copy(any_of(words));
    case 4: return below(2) ? json_pack("[o]", any_value()) : json_array();
    case 5: return json_pack("{so}", json_string_value(any_of(words)), any_value());
    case 6: return json_deep_copy(member_of(any_of(members)).value);
    default: return json_integer(any_integer(0));
    }
}

/* Some whole words of the text, or none between two of them. */
static wh_span any_stretch(wh_span text) {
    size_t start = below(text.length + 1), end = start;
    if (below(4) == 0) return wh_span_slice(text, start, wh_min(start + below(3), text.length));
    while (start > 0 && text.data[start - 1] != ' ') start--;
    for (size_t count = below(3) ? 1 : below(12); count; count--, end += count && end < text.length)
        while (end < text.length && text.data[end] != ' ') end++;
    return wh_span_slice(text, start, end);
}

static wh_span any_insertion(wh_span text, char number[32]) {
    static const char *const awkward[] = {"",  " ",      "\n",     "\r\n", "\t", "'",      "\\",
                                          "é", "\u0301", "\u0327", "中",   "😀",  "\u3000", "ß",
                                          "İ", "\u1100", "\u1161", "▁",    "Ġ",  "\uFEFF"};
    const char *piece = awkward[below(WH_COUNT(awkward))];
    switch (below(8)) {
    case 0: return (wh_span){piece, strlen(piece) + (below(8) == 0)}; /* perhaps with its NUL */
    case 1: return (wh_span){number, snprintf(number, 32, "%lld", any_integer(0))};
    case 2:
    case 3: return wh_field_span(any_of(words));
    case 4: return any_stretch(text);
    default: return any_stretch(wh_field_span(any_of(strings)));
    }
}

/* NULL if the outcome is not UTF-8. */
static json_t *edit_string(wh_span text) {
    char edited[MAX_STRING], number[32];
    if (text.length > MAX_STRING / 2) text.length = below(MAX_STRING / 2);
    memcpy(edited, text.data, text.length);
    if (below(4) == 0)
        return json_stringn(edited,
                            LLVMFuzzerMutate((uint8_t *)edited, text.length, text.length + 16));
    wh_span old = any_stretch(text), added = any_insertion(text, number);
    size_t length = old.data - text.data;
    wh_span rest = wh_span_slice(text, length + (below(4) ? old.length : 0), text.length);
    for (size_t repeats = below(16) ? 1 : below(MAX_REPEATS);
         repeats && length + added.length + rest.length <= MAX_STRING; repeats--) {
        memcpy(edited + length, added.data, added.length);
        length += added.length;
    }
    memcpy(edited + length, rest.data, rest.length);
    return json_stringn(edited, length + rest.length);
}

/* What one of the seeds has under the same key, if a few tries find any. */
static json_t *namesake(const char *key) {
    for (int tries = 0; tries < 64; tries++) {
        member m = member_of(any_of(members));
        if (strcmp(m.key, key) == 0) return json_deep_copy(m.value);
    }
    return any_value();
}

static json_t *changed(member m) {
    if (below(5) == 0) return below(2) ? namesake(m.key) : any_value();
    if (json_is_string(m.value))
        return below(4) ? edit_string(wh_field_span(m.value)) : json_copy(any_of(words));
    if (json_is_integer(m.value)) return json_integer(any_integer(json_integer_value(m.value)));
    return json_is_boolean(m.value) ? json_boolean(json_is_false(m.value)) : namesake(m.key);
}

/* ---- Changes ---- */

static void grow(json_t *container) {
    if (json_is_array(container)) {
        json_t *own = any_of(container), *item = own && below(2) ? json_incref(own) : namesake("");
        size_t index = below(json_array_size(container) + 1);
        for (size_t repeats = below(32) ? 1 : below(MAX_REPEATS); repeats; repeats--)
            json_array_insert(container, index, item);
        json_decref(item);
    } else if (below(2)) {
        json_object_set_new(container, json_string_value(any_of(words)), any_value());
    } else {
        member m = member_of(any_of(members));
        json_object_set_new(container, m.key, json_deep_copy(m.value));
    }
}

static void rename_member(member m) {
    json_t *key = edit_string((wh_span){m.key, strlen(m.key)});
    if (key) json_object_set(m.parent, json_string_value(key), m.value);
    json_decref(key);
}

static void change(member m) {
    bool in_list = json_is_array(m.parent);
    size_t choice = below(16);
    if (choice < 4) grow(json_is_object(m.value) || json_is_array(m.value) ? m.value : m.parent);
    else if (choice == 4 && in_list) json_array_remove(m.parent, m.index);
    else if (choice == 4) json_object_del(m.parent, m.key);
    else if (choice == 5 && !in_list) rename_member(m);
    else if (in_list) json_array_set_new(m.parent, m.index, changed(m));
    else json_object_set_new(m.parent, m.key, changed(m));
}

json_t *mutate(json_t *document, unsigned seed) {
    random_state[0] = 0x330E, random_state[1] = seed, random_state[2] = seed >> 16;
    if (!document) document = json_deep_copy(any_of(documents));
    json_t *holder = json_pack("[o]", document), *places = json_array();
    list_members(holder, places);
    change(member_of(any_of(places)));
    document = json_incref(json_array_get(holder, 0));
    json_decref(places);
    json_decref(holder);
    return document ? document : json_object();
}
