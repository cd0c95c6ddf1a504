/* writehead convert: gives a checkpoint fewer KV heads. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/sizes.h"
#include "cli/cli.h"
#include "cli/commands.h"
#include "cli/convert_report.h"
#include "cli/progress.h"
#include "cli/text_file.h"
#include "convert/staging.h"

enum { MOST_TOKENS = 1 << 22 };

typedef struct job {
    wh_conversion_desc desc;
    const char *folder;
    bool json;
    progress_bar progress;
    char *calibration, *evaluation;
    wh_conversion *conversion;
} job;

static wh_staging staging; /* where a signal's handler finds it */

static void abandon(int signal_number) {
    wh_staging_close(&staging);
    raise(signal_number);
}

static void handle_signals(void) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < WH_COUNT(endings); i++) {
        struct sigaction old, action = {.sa_handler = abandon, .sa_flags = SA_RESETHAND};
        if (sigaction(endings[i], NULL, &old) == 0 && old.sa_handler != SIG_IGN)
            sigaction(endings[i], &action, NULL);
    }
    signal(SIGXFSZ, SIG_IGN); /* a write past the limit on a file's size then fails */
}

static void show_progress(void *bar, const char *stage, int64_t done, int64_t total) {
    progress_show(bar, stage, done, total, "");
}

static wh_status read_text(wh_named_text *named, char **text) {
    if (!named->name) return WH_OK;
    WH_TRY(text_file_read(named->name, text));
    named->text = *text;
    return WH_OK;
}

static wh_status run(job *j) {
    wh_conversion_desc *d = &j->desc;
    d->model = (wh_model_desc){d->model.name, progress_download, &j->progress,
                               .load_progress = progress_load};
    d->watcher = (wh_watcher){show_progress, &j->progress};
    WH_TRY(read_text(&d->calibration, &j->calibration));
    WH_TRY(read_text(&d->evaluation, &j->evaluation));
    WH_TRY(wh_conversion_open(d, &j->conversion));

    wh_conversion_report report;
    handle_signals();
    WH_TRY(wh_staging_open(&staging, j->folder, d->model.name));
    WH_TRY(wh_conversion_run(j->conversion, staging.path, &report));
    WH_TRY(wh_staging_publish(&staging));
    if (j->json) return convert_print_json(d, &report);
    convert_print_text(d, j->folder, &report);
    return WH_OK;
}

int cli_convert(int argc, const char **argv) {
    job j = {0};
    wh_conversion_desc *d = &j.desc;
    const char *method = "calibrated";
    cli_syntax syntax = {
        .about = "Writes a copy of a model with fewer KV heads, as an ordinary Hugging Face\n"
                 "checkpoint, and reports what that costs beside a quantised cache. MODEL is a\n"
                 "folder or a Hugging Face name. OUT is a new folder outside MODEL.",
        .example = "writehead convert gpt2 gpt2-mqa --kv-heads 1",
        .operands = {{"MODEL", &d->model.name}, {"OUT", &j.folder}},
        .options =
            {
                {"kv-heads", "G", "the new count, which divides the heads; 1 is MQA (required)",
                 .integer = &d->kv_heads, .low = 1, .high = WH_MAX_HEADS},
                {"method", "NAME", "calibrated, or mean for mean pooling (default: calibrated)",
                 .text = &method},
                {"calibration", "FILE",
                 "UTF-8 text like that which the model will see (default: sampled from the model)",
                 .text = &d->calibration.name},
                {"tokens", "N",
                 "tokens that the calibrated method uses; what the calibration file lacks is "
                 "sampled (default: 32 x the hidden size, up to 32768)",
                 .integer = &d->tokens, .low = 1, .high = MOST_TOKENS},
                {"evaluation", "FILE",
                 "text for the report (default: the end of the calibration file, kept apart, or "
                 "else sampled)",
                 .text = &d->evaluation.name},
                {"context", "N",
                 "tokens in a window (default: the model's context, but with RoPE at most 1024)",
                 .integer = &d->context, .low = 2, .high = WH_MAX_TOKENS},
                cli_threads_option(&d->threads),
                cli_json_option(&j.json),
            },
    };
    int code;
    if (!cli_parse(&syntax, argc, argv, &code)) return code;
    if (!d->kv_heads) return cli_usage_error(argv[0], "--kv-heads is required");
    d->mean = strcmp(method, "mean") == 0;
    if (!d->mean && strcmp(method, "calibrated") != 0)
        return cli_usage_error(argv[0], "--method is '%s'; it must be calibrated or mean", method);

    wh_status status = run(&j);
    progress_end(&j.progress);
    wh_staging_close(&staging);
    wh_conversion_destroy(j.conversion);
    free(j.calibration);
    free(j.evaluation);
    return cli_finish(status);
}
