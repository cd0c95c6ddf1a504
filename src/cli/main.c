/* The writehead program: finds the command and runs it. */
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/files.h"
#include "cli/cli.h"

/* The converter is a program of its own beside this one, because OpenBLAS would add 48 MiB and some
 * milliseconds to every command. OpenBLAS reads its settings as it loads: its own threads would
 * compete with ours, and it gives narrow vectors to a CPU that is newer than its table of models.
 */
static int run_converter(int argc, const char **argv) {
    (void)argc;
    const char *isa = "";
    setenv("OPENBLAS_NUM_THREADS", "1", true);
    if (wh_isa(&isa) == WH_OK && strstr(isa, "avx"))
        setenv("OPENBLAS_CORETYPE", strstr(isa, "avx512") ? "SkylakeX" : "Haswell", false);
    char self[PATH_MAX], path[PATH_MAX] = "writehead-convert";
    if (realpath("/proc/self/exe", self) &&
        wh_path_format(path, "%s/writehead-convert", dirname(self)) == WH_OK) {
        argv[0] = path;
        execv(path, (char **)argv);
    }
    return cli_finish(wh_path_fail("run", path));
}

typedef struct command {
    const char *name; /* one word, or two with a space between */
    cli_command *run;
    const char *summary;
} command;

static const command commands[] = {
    {"generate", cli_generate, "continue a prompt"},
    {"chat", cli_chat, "talk with an instruction-tuned model"},
    {"serve", cli_serve, "answer OpenAI clients over HTTP"},
    {"perplexity", cli_perplexity, "measure how well a model predicts a text"},
    {"plan", cli_plan, "size a model's KV cache, and say what fits in memory"},
    {"convert", run_converter, "give a checkpoint fewer KV heads, and show what that costs"},
    {"bench attention", cli_bench_attention, "time attention against this machine's limits"},
    {"bench model", cli_bench_model, "time a model's prefill and decode"},
    {0},
};

/* Lists the commands whose names start with prefix. */
static void list_commands(FILE *stream, const char *prefix) {
    for (const command *c = commands; c->name; c++)
        if (strncmp(c->name, prefix, strlen(prefix)) == 0)
            fprintf(stream, "  %-18s%s\n", c->name, c->summary);
}

static void print_help(FILE *stream, const char *prefix) {
    fputs("Usage: writehead COMMAND [OPTION...]\n\n"
          "Runs language models on attention with shared keys and values.\n\n"
          "Commands:\n",
          stream);
    list_commands(stream, prefix);
    fputs("\n'writehead COMMAND --help' explains a command; 'writehead --version' gives the "
          "version.\n\n"
          "Example:\n"
          "  writehead generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'Once upon a time'\n",
          stream);
}

static bool is_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static int run_command(int argc, const char **argv) {
    if (argc < 2) {
        print_help(stderr, "");
        return CLI_USAGE;
    }
    if (is_help(argv[1])) {
        print_help(stdout, "");
        return cli_finish(WH_OK);
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("writehead %s\n", wh_version());
        return cli_finish(WH_OK);
    }

    bool is_group = false; /* argv[1] is the first of a command's two words */
    for (const command *c = commands; c->name; c++) {
        size_t first = strcspn(c->name, " ");
        if (strlen(argv[1]) != first || strncmp(argv[1], c->name, first) != 0) continue;
        is_group = c->name[first] == ' ';
        if (is_group && (argc < 3 || strcmp(argv[2], c->name + first + 1) != 0)) continue;
        int words = is_group ? 2 : 1;
        argv[words] = c->name;
        return c->run(argc - words, argv + words);
    }
    if (!is_group) return cli_usage_error(NULL, "unknown command '%s'", argv[1]);
    bool help = argc > 2 && is_help(argv[2]);
    print_help(help ? stdout : stderr, argv[1]);
    return help ? cli_finish(WH_OK) : CLI_USAGE;
}

int main(int argc, const char **argv) { return cli_main(run_command, argc, argv); }
