/* A progress bar on stderr: redrawn in place on a terminal, and an occasional line elsewhere. */
#ifndef WH_CLI_PROGRESS_H
#define WH_CLI_PROGRESS_H

#include "writehead/base.h"

/* A zeroed struct is ready for use. */
typedef struct progress_bar {
    bool active;
    double shown_at;
} progress_bar;

/* Shows "label [####    ] 50% detail"; total is 0 if it is unknown. The bar ends by itself once
 * done reaches total. */
void progress_show(progress_bar *bar, const char *label, int64_t done, int64_t total,
                   const char *detail);

/* Ends an unfinished bar, so that the next message starts on a line of its own. */
void progress_end(progress_bar *bar);

/* Prints a line in the place of any bar, which is drawn again below it. */
void progress_warn(const char *message);

/* A wh_download_progress whose context is a progress_bar. */
void progress_download(void *bar, const char *file, int64_t done, int64_t total);

/* The same for wh_model_desc's load_progress. A model too small to wait for shows nothing. */
void progress_load(void *bar, int64_t done, int64_t total);

#endif
