/* Draws progress bars. */

#include <unistd.h>

#include "base/clock.h"
#include "base/sizes.h"
#include "cli/cli.h"

void progress_show(progress_bar *bar, const char *label, int64_t done, int64_t total,
                   const char *detail) {
    static const char full[] = "####################";
    enum { WIDTH = sizeof full - 1 };
    bool terminal = isatty(STDERR_FILENO), finished = total > 0 && done >= total;
    double now = wh_seconds();
    if (!bar->active) *bar = (progress_bar){.active = true, .shown_at = now};
    if (!finished && now - bar->shown_at < (terminal ? 0.1 : 5)) return;
    bar->shown_at = now;

    int percent = total > 0 ? (int)(100.0 * (double)wh_min(done, total) / (double)total) : 0;
    /* The line stays under 80 columns, since one that wraps cannot be redrawn. */
    fprintf(stderr, "%s%-24.24s [%-*.*s] %3d%% %s%s", terminal ? "\r\033[K" : "", label, WIDTH,
            percent * WIDTH / 100, full, percent, detail, terminal ? "" : "\n");
    if (finished) progress_end(bar);
}

void progress_end(progress_bar *bar) {
    if (bar->active && isatty(STDERR_FILENO)) fputc('\n', stderr);
    bar->active = false;
}

void progress_warn(const char *message) {
    fprintf(stderr, "%swritehead: %s\n", isatty(STDERR_FILENO) ? "\r\033[K" : "", message);
}

void progress_download(void *bar, const char *file, int64_t done, int64_t total) {
    char detail[72];
    snprintf(detail, sizeof detail, "%s of %s", cli_format_size((double)done).text,
             total > 0 ? cli_format_size((double)total).text : "?");
    progress_show(bar, file, done, total, detail);
}

void progress_load(void *bar, int64_t done, int64_t total) {
    enum { MILLION = 1000000, LEAST_SHOWN = 20 * MILLION };
    if (total < LEAST_SHOWN) return;
    char detail[64];
    snprintf(detail, sizeof detail, "%.0fM of %.0fM weights", (double)done / MILLION,
             (double)total / MILLION);
    progress_show(bar, "loading", done, total, detail);
}
