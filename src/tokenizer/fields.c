/* Typed fields, and the walk over a part's stages. */
#include "tokenizer/fields.h"

#include <stdarg.h>
#include <string.h>

wh_status wh_fields_read(json_t *object, const char *what, const char *format, ...) {
    if (!json_is_object(object)) return WH_FAIL(WH_CORRUPT, "%s must be an object", what);
    json_error_t error;
    va_list arguments;
    va_start(arguments, format);
    int failed = json_vunpack_ex(object, &error, 0, format, arguments);
    va_end(arguments);
    return failed ? WH_FAIL(WH_CORRUPT, "%s: %s", what, error.text) : WH_OK;
}

/* NOLINTNEXTLINE(misc-no-recursion): jansson bounds the depth. */
static wh_status load_stage(const wh_part *part, json_t *stage, void *owner) {
    const char *name;
    WH_TRY(wh_fields_read(stage, part->key, "{s:s}", "type", &name));
    if (strcmp(name, "Sequence") == 0) {
        json_t *stages = json_object_get(stage, part->list_key);
        if (!json_is_array(stages))
            return WH_FAIL(WH_CORRUPT, "%s: a Sequence needs the list \"%s\"", part->key,
                           part->list_key);
        for (size_t i = 0; i < json_array_size(stages); i++)
            WH_TRY(load_stage(part, json_array_get(stages, i), owner));
        return WH_OK;
    }
    for (const wh_stage_type *type = part->types; type < part->types + part->type_count; type++)
        if (strcmp(name, type->name) == 0) return type->load ? type->load(owner, stage) : WH_OK;
    return WH_FAIL(WH_UNSUPPORTED, "the %s %s is not supported", part->key, name);
}

wh_status wh_part_load(const wh_part *part, json_t *file, void *owner) {
    json_t *stage = json_object_get(file, part->key);
    return wh_field_is_set(stage) ? load_stage(part, stage, owner) : WH_OK;
}
