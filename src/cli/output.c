/* How every command prints its result or its failure. */
#include <errno.h>
#include <stdarg.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"
#include "cli/cli.h"

int cli_usage_error(const char *command, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("writehead: ", stderr);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fprintf(stderr, "\nTry 'writehead %s%s--help'.\n", command ? command : "", command ? " " : "");
    return CLI_USAGE;
}

int cli_finish(wh_status status) {
    if (status == WH_OK) status = cli_flush();
    if (status == WH_OK) return CLI_OK;
    fprintf(stderr, "writehead: %s\n", wh_last_error());
    return CLI_FAILED;
}

wh_status cli_flush(void) {
    if (fflush(stdout) == 0 && !ferror(stdout)) return WH_OK;
    return WH_FAIL(WH_IO, "cannot write to standard output: %s", strerror(errno));
}

json_t *cli_json_append(json_t *array, json_t *value) {
    if (json_array_append_new(array, value) == 0) return array;
    json_decref(array);
    return NULL;
}

json_t *cli_json_merge(json_t *object, json_t *more) {
    if (json_object_update_new(object, more) == 0) return object;
    json_decref(object);
    return NULL;
}

wh_status cli_print_json(json_t *value) {
    if (!value) return WH_FAIL(WH_INVALID, "the result cannot be written as JSON");
    json_dumpf(value, stdout, 0);
    json_decref(value);
    putchar('\n');
    return cli_flush();
}

cli_label cli_format_kv_types(cli_kv_types types) {
    cli_label name;
    bool differ = types.keys != types.values;
    snprintf(name.text, sizeof name.text, "%s%s%s", wh_type_name(types.keys), differ ? "," : "",
             differ ? wh_type_name(types.values) : "");
    return name;
}

cli_label cli_format_size(double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < WH_COUNT(units); unit++) bytes /= 1024;
    cli_label size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
    return size;
}
