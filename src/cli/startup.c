/* Sets the process up for a command. */
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/cli.h"
#include "hub/hub.h"

/* The next file to be opened would get the number of a closed stdin, stdout or stderr, and with it
 * what is printed. A descriptor made with O_PATH holds the number, and still fails every read and
 * write. */
static void hold_standard_descriptors(void) {
    for (int number = STDIN_FILENO; number <= STDERR_FILENO; number++)
        if (fcntl(number, F_GETFD) < 0 && open("/", O_PATH) != number) _exit(CLI_FAILED);
}

static bool returned; /* from the command */

/* The program never calls exit, but OpenMP does, with a message that does not name the cause. */
static void explain_exit(void) {
    if (!returned)
        fputs("writehead: out of memory, or of threads; raise that limit, or use fewer --threads\n",
              stderr);
}

int cli_main(cli_command *run, int argc, const char **argv) {
    hold_standard_descriptors();
    signal(SIGXFSZ, SIG_IGN); /* a write past `ulimit -f` then fails, and its file is removed */
    atexit(explain_exit);
    wh_hub_hooks.warn = progress_warn;
    int code = run(argc, argv);
    returned = true;
    return code;
}
