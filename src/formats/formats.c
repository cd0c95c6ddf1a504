/* Finds formats by their names, and says which would do where one is refused. */
#include "formats/formats.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

const char *wh_type_name(wh_type type) {
    return type && (unsigned)type < WH_TYPES ? wh_formats[type].names[0] : NULL;
}

wh_type_list wh_list_types(unsigned uses, const char *last) {
    wh_type_list list = {""};
    int left = 0, length = 0;
    for (int type = 0; type < WH_TYPES; type++) left += wh_serves(type, uses);
    for (int type = 0; type < WH_TYPES && length < (int)sizeof list.text; type++) {
        if (!wh_serves(type, uses)) continue;
        const char *after = --left > 1 ? ", " : left ? last : "";
        length += snprintf(list.text + length, sizeof list.text - length, "%s%s",
                           wh_type_name(type), after);
    }
    return list;
}

void wh_refuse_format(const char *name, wh_type type, unsigned uses) {
    if (!wh_type_name(type))
        wh_set_error("%s has type %d, which is not a wh_type", name, (int)type);
    else
        wh_set_error("%s is %s; it must be %s", name, wh_type_name(type),
                     wh_list_types(uses, " or ").text);
}

wh_type wh_find_format(const char *text, size_t length, unsigned uses) {
    for (int type = 0; length && type < WH_TYPES; type++) {
        for (size_t i = 0; wh_serves(type, uses) && i < WH_COUNT(wh_formats->names); i++) {
            const char *name = wh_formats[type].names[i];
            if (strlen(name) == length && strncasecmp(text, name, length) == 0) return type;
        }
    }
    return WH_TYPE_DEFAULT;
}
