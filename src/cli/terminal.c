/* Switches the terminal's modes from signal handlers. */
#include "cli/editor.h"

#include <errno.h>
#include <stdlib.h>
#include <termios.h>
#include <unistd.h>

#include "base/sizes.h"

typedef struct modes {
    struct termios settings;
    const char *paste_code; /* turns bracketed paste on or off */
} modes;

static modes saved = {.paste_code = "\033[?2004l"}, kept = {.paste_code = "\033[?2004h"};
static int screen_fd;
static volatile sig_atomic_t is_keeping, was_resumed;

/* In the background, the terminal belongs to another program. */
static void apply(const modes *m) {
    pid_t foreground = tcgetpgrp(STDIN_FILENO);
    if (!is_keeping || (foreground > 0 && foreground != getpgrp())) return;
    if (write(screen_fd, m->paste_code, strlen(m->paste_code)) < 0) errno = 0; /* it has hung up */
    tcsetattr(STDIN_FILENO, TCSANOW, &m->settings);
}

static void handle(int number, void (*handler)(int), int flags) {
    struct sigaction old, action = {.sa_handler = handler, .sa_flags = SA_RESTART | flags};
    if (sigaction(number, NULL, &old) == 0 && old.sa_handler == SIG_DFL)
        sigaction(number, &action, NULL);
}

static void on_continue(int number) {
    int error = errno;
    apply(&kept);
    was_resumed = number;
    errno = error;
}

/* Lets the signal take its default action. Only Ctrl-Z's comes back from that. */
static void on_leave(int number) {
    int error = errno;
    apply(&saved);
    raise(number);
    handle(number, on_leave, SA_RESETHAND | SA_NODEFER);
    apply(&kept); /* no SIGCONT has come if there is no shell to stop for */
    errno = error;
}

void terminal_save_modes(void) {
    tcdrain(STDIN_FILENO); /* a background job stops here, and does not save the shell's modes */
    tcgetattr(STDIN_FILENO, &saved.settings);
}

void terminal_keep_modes(int screen) {
    static const int leaving[] = {SIGTSTP, SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGPIPE, SIGALRM,
                                  SIGUSR1, SIGUSR2, SIGXCPU, SIGABRT, SIGSEGV, SIGBUS,  SIGILL};
    const char *type = getenv("TERM");
    if (type && strcmp(type, "dumb") == 0) saved.paste_code = kept.paste_code = "";
    tcgetattr(STDIN_FILENO, &kept.settings);
    screen_fd = screen;
    is_keeping = true;
    for (size_t i = 0; i < WH_COUNT(leaving); i++)
        handle(leaving[i], on_leave, SA_RESETHAND | SA_NODEFER);
    handle(SIGCONT, on_continue, 0);
    apply(&kept);
}

void terminal_restore_modes(void) {
    apply(&saved);
    is_keeping = false;
}

bool terminal_was_resumed(void) {
    bool was = was_resumed;
    if (was) was_resumed = false;
    return was;
}
