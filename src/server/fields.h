/* Reading the fields of a request's JSON object. A field that is null counts as absent.
 *
 * The first failure sticks: later reads give their fallbacks, and fields_finish reports it. */
#ifndef WH_SERVER_FIELDS_H
#define WH_SERVER_FIELDS_H

#include <jansson.h>

#include "writehead/base.h"

enum { FIELDS_MAX_READ = 128 };

typedef struct fields {
    json_t *object;
    char path[64]; /* what stands before a field's name in a message, such as "messages[2]." */
    wh_status status;
    const char *read[FIELDS_MAX_READ];
    int read_count;
} fields;

/* Starts on `value`, which must be an object. The format names it, and is "" for the body. */
void fields_open(fields *f, json_t *value, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Fails with "'PATH.name' " and then the format. */
wh_status fields_fail(fields *f, wh_status status, const char *name, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* Borrowed, or NULL. Calling this alone accepts any value. */
json_t *fields_get(fields *f, const char *name);

bool fields_flag(fields *f, const char *name);
bool fields_flag_or(fields *f, const char *name, bool fallback);
int64_t fields_integer(fields *f, const char *name, int64_t fallback, int64_t low, int64_t high);
double fields_real(fields *f, const char *name, double fallback, double low, double high);

/* Borrowed, or NULL. It holds no NUL. */
const char *fields_string(fields *f, const char *name);

/* For what is not implemented: `neutral` is a JSON array of the values that ask for nothing. */
void fields_neutral(fields *f, const char *name, const char *neutral);

/* The fields that were not read, as a new object in *rest, or NULL if there are none. */
wh_status fields_take_rest(fields *f, json_t **rest);

/* Also refuses any field that was not read. */
wh_status fields_finish(fields *f);

#endif
