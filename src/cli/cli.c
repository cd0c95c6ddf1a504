/* Reads a command's options, through popt. The program never leaves the "C" locale. */
#include "cli/cli.h"

#include <errno.h>
#include <inttypes.h>
#include <popt.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/sizes.h"
#include "cli/quantity.h"

cli_option cli_threads_option(int *threads) {
    return (cli_option){
        "threads",          "N",      "threads to use (default: the CPUs available)",
        .integer = threads, .low = 1, .high = WH_MAX_THREADS};
}

cli_option cli_json_option(bool *json) {
    return (cli_option){"json", NULL, "print the result as one JSON object", .flag = json};
}

void cli_add_options(cli_syntax *syntax, const cli_option *options, size_t count) {
    for (size_t i = 0, added = 0; i < CLI_MAX_OPTIONS && added < count; i++)
        if (!syntax->options[i].name) syntax->options[i] = options[added++];
}

/* ---- Values ---- */

/* Also as PyTorch, vLLM and llama.cpp spell it, in either case. */
static bool names_type(const char *text, size_t length, wh_type type) {
    static const char *const others[WH_INT4 + 1][3] = {[WH_F32] = {"fp32", "float32", "float"},
                                                       [WH_F16] = {"fp16", "float16", "half"},
                                                       [WH_BF16] = {"bfloat16"},
                                                       [WH_INT8] = {"i8"},
                                                       [WH_INT4] = {"i4"}};
    const char *names[] = {wh_type_name(type), others[type][0], others[type][1], others[type][2]};
    for (size_t i = 0; i < WH_COUNT(names) && names[i]; i++)
        if (strlen(names[i]) == length && strncasecmp(text, names[i], length) == 0) return true;
    return false;
}

/* Finds text[length] among the types up to `last`. */
static wh_status find_type(const cli_option *option, const char *text, size_t length, wh_type last,
                           wh_type *type) {
    char names[64] = "";
    for (*type = WH_F32; *type <= last; ++*type) {
        if (names_type(text, length, *type)) return WH_OK;
        size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "", wh_type_name(*type));
    }
    return WH_FAIL(WH_INVALID, "--%s cannot be '%.*s'; it must be one of %s", option->name,
                   (int)length, text, names);
}

static wh_status store_kv_types(const cli_option *option, const char *text) {
    size_t length = strcspn(text, ",");
    const char *values = text[length] ? text + length + 1 : text;
    WH_TRY(find_type(option, text, length, WH_INT4, &option->kv_types->keys));
    return find_type(option, values, strlen(values), WH_INT4, &option->kv_types->values);
}

static wh_status store_number(const cli_option *option, const char *text) {
    char *end;
    bool in_range;
    if (option->real) {
        *option->real = strtod(text, &end);
        in_range = *option->real >= (double)option->low && *option->real <= (double)option->high;
    } else {
        errno = 0;
        int64_t value = strtoll(text, &end, 10);
        in_range = errno == 0 && value >= option->low && value <= option->high;
        if (option->integer) *option->integer = (int)value;
        else *option->long_integer = value;
    }
    if (end != text && *end == '\0' && in_range) return WH_OK;
    return WH_FAIL(WH_INVALID, "--%s is '%s'; it must be a %s from %" PRId64 " to %" PRId64,
                   option->name, text, option->real ? "number" : "whole number", option->low,
                   option->high);
}

static wh_status store_another(const cli_option *option, const char *text) {
    if (*option->text_count == option->high)
        return WH_FAIL(WH_INVALID, "--%s may be given at most %" PRId64 " times", option->name,
                       option->high);
    option->text[(*option->text_count)++] = text;
    return WH_OK;
}

/* word is the last word that the option took: "--name", "--name=value" or the value alone. */
static wh_status store(const cli_option *option, const char *word) {
    size_t length = strlen(option->name);
    bool joined = strncmp(word, "--", 2) == 0 && strncmp(word + 2, option->name, length) == 0 &&
                  word[2 + length] == '=';
    const char *text = joined ? word + 3 + length : word;

    if (option->flag) *option->flag = true;
    else if (option->text_count) return store_another(option, text);
    else if (option->text) *option->text = text;
    else if (option->type) return find_type(option, text, strlen(text), WH_INT4, option->type);
    else if (option->weight_type)
        return find_type(option, text, strlen(text), WH_INT8, option->weight_type);
    else if (option->bytes)
        return quantity_parse(option->name, text, QUANTITY_BYTES, option->high, option->bytes);
    else return option->kv_types ? store_kv_types(option, text) : store_number(option, text);
    return WH_OK;
}

/* ---- Parsing ---- */

/* What popt returns: 0 for an operand, i + 1 for option i, and this. */
enum { HELP = CLI_MAX_OPTIONS + 1 };

static int count_operands(const cli_syntax *syntax) {
    int count = 0;
    while (count < CLI_MAX_OPERANDS && syntax->operands[count].name) count++;
    return count;
}

/* popt reads "!#:+" in a value as an alias's placeholder, and may loop for ever on it. So it parses
 * a copy of the words that has no "!", and the values come from the originals. */
static const char **disarm(int count, const char **words) {
    const char **copy = NULL;
    if (poptDupArgv(count, words, NULL, &copy) != 0) return NULL;
    for (int i = 0; i < count; i++)
        for (char *mark = strchr(copy[i], '!'); mark; mark = strchr(mark, '!')) *mark = '_';
    return copy;
}

static wh_status read_words(const cli_syntax *syntax, poptContext popt, const char **argv,
                            const char **copy, bool *help) {
    int operands = 0, at = 0;
    for (int found; (found = poptGetNextOpt(popt)) != -1;) {
        while (copy[at + 1] && copy[at] != poptBadOption(popt, POPT_BADOPTION_NOALIAS)) at++;
        const char *word = argv[at]; /* the last one that popt took */
        free(poptGetOptArg(popt));
        if (found < 0) return WH_FAIL(WH_INVALID, "%s: %s", word, poptStrerror(found));
        *help = found == HELP;
        if (*help) return WH_OK;

        if (found > 0) WH_TRY(store(&syntax->options[found - 1], word));
        else if (operands < count_operands(syntax)) *syntax->operands[operands++].text = word;
        else return WH_FAIL(WH_INVALID, "unexpected argument '%s'", word);
    }
    if (operands < count_operands(syntax) && !syntax->operands[operands].optional)
        return WH_FAIL(WH_INVALID, "%s is missing", syntax->operands[operands].name);
    return WH_OK;
}

static void print_help(const cli_syntax *syntax, const char *command, poptContext popt) {
    char *usage = NULL;
    size_t length;
    FILE *stream = open_memstream(&usage, &length);
    if (stream) {
        fprintf(stream, "writehead %s", command);
        for (int i = 0; i < count_operands(syntax); i++)
            fprintf(stream, syntax->operands[i].optional ? " [%s]" : " %s",
                    syntax->operands[i].name);
        fprintf(stream, " [OPTION...]\n\n%s\n", syntax->about);
        if (fclose(stream) == 0) poptSetOtherOptionHelp(popt, usage);
        free(usage);
    }
    poptPrintHelp(popt, stdout, 0);
    printf("\nExample:\n  %s\n", syntax->example);
}

bool cli_parse(const cli_syntax *syntax, int argc, const char **argv, int *code) {
    struct poptOption table[CLI_MAX_OPTIONS + 2] = {0};
    int count = 0;
    for (; count < CLI_MAX_OPTIONS && syntax->options[count].name; count++) {
        const cli_option *option = &syntax->options[count];
        table[count] = (struct poptOption){
            .longName = option->name,
            .argInfo = option->flag ? POPT_ARG_NONE : POPT_ARG_STRING,
            .val = count + 1,
            .descrip = option->help,
            .argDescrip = option->value,
        };
    }
    table[count] = (struct poptOption){"help", 'h', .val = HELP, .descrip = "show this help"};

    const char **copy = disarm(argc, argv);
    if (!copy) {
        *code = cli_finish(WH_FAIL(WH_NO_MEMORY, "out of memory for the command line"));
        return false;
    }
    poptContext popt =
        poptGetContext(NULL, argc - 1, copy + 1, table,
                       POPT_CONTEXT_KEEP_FIRST | POPT_CONTEXT_ARG_OPTS | POPT_CONTEXT_NO_EXEC);
    bool help = false;
    wh_status status = read_words(syntax, popt, argv, copy, &help);
    if (help) print_help(syntax, argv[0], popt);
    poptFreeContext(popt);
    free(copy);
    *code = status == WH_OK ? cli_finish(WH_OK) : cli_usage_error(argv[0], "%s", wh_last_error());
    return status == WH_OK && !help;
}
