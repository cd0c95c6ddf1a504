/* The program's commands. argv[0] is the command's whole name; each returns its exit code. */
#ifndef WH_CLI_COMMANDS_H
#define WH_CLI_COMMANDS_H

typedef int cli_command(int argc, const char **argv);

cli_command cli_generate, cli_chat, cli_perplexity, cli_serve, cli_plan, cli_convert,
    cli_bench_attention, cli_bench_model;

#endif
