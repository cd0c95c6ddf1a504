/* What every command shares: its options, its errors and its JSON. */
#ifndef WH_CLI_CLI_H
#define WH_CLI_CLI_H

#include <jansson.h>

#include "writehead/base.h"

/* Exit codes. Functions that return one have already printed the cause of a failure. */
enum { CLI_OK = 0, CLI_FAILED = 1, CLI_USAGE = 2 };

typedef struct cli_kv_types {
    wh_type keys, values;
} cli_kv_types;

/* An option, and the variable that receives it: set one pointer. An option that is not given leaves
 * its variable alone. */
typedef struct cli_option {
    const char *name;  /* without the dashes */
    const char *value; /* what --help calls the value; NULL for a flag */
    const char *help;

    bool *flag;
    const char **text; /* points into argv */
    int *text_count;   /* with `text`: the option may be repeated, and fills text[high] */
    wh_type *type, *weight_type;
    cli_kv_types *kv_types; /* one type for both, or KEYS,VALUES */
    int *integer;
    int64_t *long_integer;
    double *real;
    int64_t *bytes;    /* a size with a unit, from 1 on */
    int64_t low, high; /* the range of a number, ends included */
} cli_option;

enum { CLI_MAX_OPERANDS = 2, CLI_MAX_OPTIONS = 32 };

/* A command's syntax. Both arrays end at the first entry without a name. */
typedef struct cli_syntax {
    const char *about, *example;
    struct {
        const char *name;
        const char **text; /* points into argv */
        bool optional;     /* only the last may be */
    } operands[CLI_MAX_OPERANDS];
    cli_option options[CLI_MAX_OPTIONS];
} cli_syntax;

/* The options that mean the same in every command. */
cli_option cli_threads_option(int *threads);
cli_option cli_json_option(bool *json);

/* Appends options[count] to those that the syntax has. */
void cli_add_options(cli_syntax *syntax, const cli_option *options, size_t count);

/* Fills the syntax's variables from argv, in which argv[0] is the command's name. False if the
 * command must not run, after --help or a usage error; *code is then its exit code. */
bool cli_parse(const cli_syntax *syntax, int argc, const char **argv, int *code);

/* Prints what is wrong with a command line, and returns CLI_USAGE. command may be NULL. */
int cli_usage_error(const char *command, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Ends a command: flushes stdout, prints the cause of a failure and gives the exit code. */
int cli_finish(wh_status status);

/* WH_IO if any write to stdout has failed. */
wh_status cli_flush(void);

/* Prints value on one line of stdout and frees it. NULL, as from a failed json_pack, is an error.
 */
wh_status cli_print_json(json_t *value);

typedef struct cli_kv_name {
    char text[16];
} cli_kv_name;

/* As an option spells them, such as "bf16" or "int8,int4". */
cli_kv_name cli_format_kv_types(cli_kv_types types);

typedef struct cli_size {
    char text[16];
} cli_size;

/* A size for people, such as "1.4 MiB". */
cli_size cli_format_size(double bytes);

static inline const char *cli_plural(int64_t count) { return count == 1 ? "" : "s"; }

#endif
