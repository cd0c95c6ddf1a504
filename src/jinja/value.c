/* Making, comparing and taking apart values. */
#include "jinja/value.h"

#include <string.h>

#include "tokenizer/text.h"

enum { SPARE_BYTES = 128 };

const char *wh_value_describe(wh_value value) {
    static const char *const names[] = {
        "nothing",
        "an undefined value",
        "none",
        "a boolean",
        "an integer",
        "a float",
        "a string",
        "a list",
        "a tuple",
        "a dict",
        "a range or a view of a dict",
        "a generator",
        "a namespace",
        "a loop",
        "a function",
    };
    return names[__builtin_ffs(value.kind)];
}

wh_value wh_value_expect(wh_job *job, wh_value value, unsigned kinds, const char *user) {
    if (value.kind & kinds) return value;
    if (value.kind == UNDEFINED && value.name)
        wh_job_fail(job, WH_INVALID, "%s is undefined", value.name);
    wh_job_fail(job, WH_INVALID, "%s cannot take %s", user, wh_value_describe(value));
}

bool wh_value_is_true(wh_value value) {
    if (value.kind & WHOLE) return value.integer != 0;
    if (value.kind == REAL) return value.real != 0;
    if (value.kind & SIZED) return value.length != 0;
    return value.kind != NONE && value.kind != ABSENT;
}

static bool same_elements(wh_job *job, wh_value a, wh_value b) {
    size_t i = 0;
    if (a.kind == STRING) {
        while (i < a.length && wh_code(a.letters[i]) == wh_code(b.letters[i])) i++;
        wh_job_charge(job, i);
    } else if (a.kind == DICT) {
        while (i < a.length && wh_value_equal(job, a.items[i + 1], wh_dict_get(job, b, a.items[i])))
            i += 2;
    } else {
        while (i < a.length && wh_value_equal(job, a.items[i], b.items[i])) i++;
    }
    return i == a.length;
}

bool wh_value_equal(wh_job *job, wh_value a, wh_value b) {
    wh_job_charge(job, 1);
    if (a.kind & WHOLE && b.kind & WHOLE) return a.integer == b.integer;
    if (a.kind & NUMBER && b.kind & NUMBER)
        return (a.kind == REAL ? a.real : (long double)a.integer) ==
               (b.kind == REAL ? b.real : (long double)b.integer);
    if (a.kind != b.kind) return false;
    if (a.kind & (UNDEFINED | NONE)) return true;
    if (a.kind & (VIEW | GENERATOR | FUNCTION))
        wh_job_fail(job, WH_UNSUPPORTED, "comparing %s is not supported", wh_value_describe(a));
    if (a.kind & (NAMESPACE | LOOP)) return a.elements == b.elements;
    if (a.length != b.length) return false;
    wh_job_enter(job);
    bool same = same_elements(job, a, b);
    wh_job_leave(job);
    return same;
}

/* The unused end of a block of elements. It goes to whichever value reaches up to it first. */
typedef struct wh_room {
    char *start;
    size_t bytes;
} room;

static size_t element_size(wh_value value) {
    return value.kind == STRING ? sizeof(wh_letter) : sizeof(wh_value);
}

void *wh_value_extend(wh_job *job, wh_value *value, size_t count) {
    size_t used = value->length * element_size(*value), added = count * element_size(*value);
    room *r = value->room;
    wh_job_charge(job, count);
    if (!r || r->start != (char *)value->elements + used || r->bytes < added) {
        wh_job_charge(job, value->length);
        size_t spare = added + SPARE_BYTES + (r ? used : 0);
        r = wh_job_allocate(job, 1, sizeof *r + used + spare);
        char *elements = (char *)(r + 1);
        if (used) memcpy(elements, value->elements, used);
        *r = (room){elements + used, spare};
        value->elements = elements;
        value->room = r;
    }
    r->start += added;
    r->bytes -= added;
    value->length += count;
    return r->start - added;
}

void wh_value_append(wh_job *job, wh_value *value, wh_value more) {
    if (!more.length) return;
    memcpy(wh_value_extend(job, value, more.length), more.elements,
           more.length * element_size(more));
}

void wh_list_push(wh_job *job, wh_value *list, wh_value item) {
    *(wh_value *)wh_value_extend(job, list, 1) = item;
}

wh_value wh_value_slice(wh_value value, size_t start, size_t end) {
    if (start) value.elements = (char *)value.elements + start * element_size(value);
    value.length = end - start;
    return value;
}

wh_value wh_value_at(wh_value value, size_t index) {
    return value.kind == STRING ? wh_value_slice(value, index, index + 1) : value.items[index];
}

wh_value wh_value_items(wh_job *job, wh_value value) {
    wh_value_expect(job, value, SIZED | GENERATOR, "a loop");
    if (value.kind == GENERATOR) {
        if (*value.spent)
            wh_job_fail(job, WH_UNSUPPORTED, "reading a generator twice is not supported");
        *value.spent = true;
    }
    if (!(value.kind & (STRING | DICT | UNDEFINED)))
        return (wh_value){LIST, value.length, .items = value.items};
    wh_value list = {LIST};
    for (size_t i = 0; i < value.length; i += value.kind == DICT ? 2 : 1)
        wh_list_push(job, &list, wh_value_at(value, i));
    return list;
}

wh_value wh_generator(wh_job *job, wh_value list) {
    return (wh_value){GENERATOR, list.length, .items = list.items,
                      .spent = wh_job_allocate(job, 1, sizeof(bool))};
}

/* The place of the key's value; NULL if there is none. */
static wh_value *find_value(wh_job *job, wh_value dict, wh_value key) {
    for (size_t i = 0; i < dict.length; i += 2)
        if (wh_value_equal(job, dict.items[i], key)) return &dict.items[i + 1];
    return NULL;
}

wh_value wh_dict_get(wh_job *job, wh_value dict, wh_value key) {
    const wh_value *found = find_value(job, dict, key);
    return found ? *found : (wh_value){ABSENT};
}

void wh_dict_set(wh_job *job, wh_value *dict, wh_value key, wh_value value) {
    wh_value *found = find_value(job, *dict, key);
    if (found) {
        *found = value;
        return;
    }
    wh_list_push(job, dict, key);
    wh_list_push(job, dict, value);
}

wh_value wh_string(wh_job *job, wh_span text, wh_letter mark) {
    wh_job_charge(job, text.length);
    wh_value string = {STRING, .letters = wh_job_allocate(job, text.length, sizeof(wh_letter))};
    for (size_t offset = 0; offset < text.length;)
        string.letters[string.length++] = wh_utf8_next(text, &offset) | mark;
    return string;
}

wh_value wh_word(wh_job *job, const char *text) {
    return wh_string(job, (wh_span){text, strlen(text)}, 0);
}

wh_span wh_string_text(wh_job *job, wh_value string) {
    wh_job_charge(job, string.length);
    uint8_t *text = wh_job_allocate(job, string.length + 1, WH_UTF8_MAX);
    size_t length = 0;
    for (size_t i = 0; i < string.length; i++)
        length += utf8proc_encode_char(wh_code(string.letters[i]), text + length);
    return (wh_span){(const char *)text, length};
}

bool wh_string_is(wh_value string, const char *word) {
    if (string.kind != STRING || string.length != strlen(word)) return false;
    size_t i = 0;
    while (i < string.length && wh_code(string.letters[i]) == word[i]) i++;
    return i == string.length;
}

static wh_value from_container(wh_job *job, json_t *json, wh_letter mark) {
    wh_value made = {json_is_array(json) ? LIST : DICT};
    wh_job_enter(job);
    for (size_t i = 0; i < json_array_size(json); i++)
        wh_list_push(job, &made, wh_value_from_json(job, json_array_get(json, i), mark));
    wh_span key;
    json_t *member;
    json_object_keylen_foreach(json, key.data, key.length, member) {
        wh_list_push(job, &made, wh_string(job, key, mark));
        wh_list_push(job, &made, wh_value_from_json(job, member, mark));
    }
    wh_job_leave(job);
    return made;
}

wh_value wh_value_from_json(wh_job *job, json_t *json, wh_letter mark) {
    if (json_is_string(json))
        return wh_string(job, (wh_span){json_string_value(json), json_string_length(json)}, mark);
    if (json_is_integer(json)) return wh_integer(json_integer_value(json));
    if (json_is_real(json)) return wh_real(json_real_value(json));
    if (json_is_boolean(json)) return wh_boolean(json_is_true(json));
    return json_is_null(json) ? (wh_value){NONE} : from_container(job, json, mark);
}
