/* Arithmetic, comparisons, indexing and slicing. */
#ifndef WH_JINJA_OPERATORS_H
#define WH_JINJA_OPERATORS_H

#include "jinja/value.h"

/* symbol is + - * / // % ** or ~. */
wh_value wh_operate(wh_job *job, const char *symbol, wh_value a, wh_value b);

/* symbol is == != < <= > >= "in" or "not in". */
bool wh_compare(wh_job *job, const char *symbol, wh_value a, wh_value b);

/* container[key], or ABSENT. */
wh_value wh_index(wh_job *job, wh_value container, wh_value key);

/* sequence[start:stop:step], with NONE for a bound that is left out. */
wh_value wh_slice(wh_job *job, wh_value sequence, wh_value start, wh_value stop, wh_value step);

/* Where `part` first stands in a string, from the place `from` on; SIZE_MAX if nowhere. */
size_t wh_string_find(wh_job *job, wh_value string, wh_value part, size_t from);

#endif
