/* A template's values, which behave as Python's do. They are passed by copy, and what they point to
 * belongs to a job. Only a namespace changes once it has been made. */
#ifndef WH_JINJA_VALUE_H
#define WH_JINJA_VALUE_H

#include <jansson.h>

#include "jinja/job.h"
#include "tokenizer/text.h"

/* A character and its marks, which travel with it through every slice and join. Comparisons ignore
 * them. */
typedef uint32_t wh_letter;
#define QUOTED ((wh_letter)1 << 31)   /* it came from the conversation */
#define QUESTION ((wh_letter)1 << 30) /* it came from the user's last message */
#define MARKS (QUOTED | QUESTION)

static inline int32_t wh_code(wh_letter letter) { return (int32_t)(letter & ~MARKS); }

/* One bit each, so that a set of kinds is a mask. */
typedef enum wh_kind {
    ABSENT = 0, /* an argument that was not given, or a key that was not found */
    UNDEFINED = 1 << 0,
    NONE = 1 << 1,
    BOOLEAN = 1 << 2,
    INTEGER = 1 << 3,
    REAL = 1 << 4,
    STRING = 1 << 5,
    LIST = 1 << 6,
    TUPLE = 1 << 7,
    DICT = 1 << 8,
    VIEW = 1 << 9,       /* a range, or a dict's keys, values or items */
    GENERATOR = 1 << 10, /* from a filter such as select: always true, and with no length */
    NAMESPACE = 1 << 11,
    LOOP = 1 << 12,
    FUNCTION = 1 << 13,
} wh_kind;

enum {
    WHOLE = BOOLEAN | INTEGER,
    NUMBER = WHOLE | REAL,
    SEQUENCE = STRING | LIST | TUPLE,
    SIZED = SEQUENCE | DICT | VIEW | UNDEFINED,
};

typedef struct wh_value {
    wh_kind kind;
    size_t length; /* in letters or items */
    union {
        int64_t integer; /* of a BOOLEAN too */
        double real;
        void *elements; /* the letters or the items */
        wh_letter *letters;
        struct wh_value *items; /* a DICT has each key followed by its value */
        struct wh_value *dict;  /* of a NAMESPACE */
        const char *name;       /* of what is UNDEFINED, if it is known */
        struct wh_loop *loop;
        const struct wh_function *function;
    };
    union {
        struct wh_room *room; /* after the elements; see wh_value_extend */
        bool *spent;          /* of a GENERATOR */
    };
} wh_value;

static inline wh_value wh_boolean(bool truth) { return (wh_value){BOOLEAN, .integer = truth}; }
static inline wh_value wh_integer(int64_t n) { return (wh_value){INTEGER, .integer = n}; }
static inline wh_value wh_real(double x) { return (wh_value){REAL, .real = x}; }

/* Fails unless the value is of one of the kinds. `user` is the operation that wants it. */
wh_value wh_value_expect(wh_job *job, wh_value value, unsigned kinds, const char *user);
/* Such as "a string". */
const char *wh_value_describe(wh_value value);

bool wh_value_is_true(wh_value value);
bool wh_value_equal(wh_job *job, wh_value a, wh_value b);

/* Lengthens *value by count elements, and returns them to be filled in. Other copies of the value
 * stay as they were. Growing one value again and again takes linear time in all. */
void *wh_value_extend(wh_job *job, wh_value *value, size_t count);
void wh_value_append(wh_job *job, wh_value *value, wh_value more);
void wh_list_push(wh_job *job, wh_value *list, wh_value item);

/* A view of the elements from start to end. */
wh_value wh_value_slice(wh_value value, size_t start, size_t end);

/* Of a string, a string of one letter. */
wh_value wh_value_at(wh_value value, size_t index);

/* The list of what a loop over the value would see. */
wh_value wh_value_items(wh_job *job, wh_value value);

wh_value wh_generator(wh_job *job, wh_value list);

/* ABSENT if there is no such key. */
wh_value wh_dict_get(wh_job *job, wh_value dict, wh_value key);
/* Only for a dict that has no copies yet. */
void wh_dict_set(wh_job *job, wh_value *dict, wh_value key, wh_value value);

/* From valid UTF-8. Each letter gets `mark`. */
wh_value wh_string(wh_job *job, wh_span text, wh_letter mark);
wh_value wh_word(wh_job *job, const char *text);
/* As UTF-8, with a NUL after it. */
wh_span wh_string_text(wh_job *job, wh_value string);
bool wh_string_is(wh_value string, const char *word);

wh_value wh_value_from_json(wh_job *job, json_t *json, wh_letter mark);

#endif
