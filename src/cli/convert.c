/* writehead convert: gives a checkpoint fewer KV heads. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/sizes.h"
#include "cli/cli.h"
#include "cli/convert_report.h"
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
static bool reported;

/* Runs however the program ends, even in a signal's handler or when a library calls exit. */
static void close_output(void) {
    const char *const words[] = {"writehead: the converted model is complete and is kept in ",
                                 staging.target, "; only the report of its scores is missing\n"};
    wh_staging_close(&staging);
    for (size_t i = 0; staging.published && !reported && i < WH_COUNT(words); i++)
        if (write(STDERR_FILENO, words[i], strlen(words[i])) < 0) break;
}

static void abandon(int signal_number) {
    if (isatty(STDERR_FILENO)) (void)!write(STDERR_FILENO, "\n", 1); /* ends a progress bar */
    close_output();
    raise(signal_number);
}

static void handle_endings(void) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    for (size_t i = 0; i < WH_COUNT(endings); i++) {
        struct sigaction old, action = {.sa_handler = abandon, .sa_flags = SA_RESETHAND};
        if (sigaction(endings[i], NULL, &old) == 0 && old.sa_handler != SIG_IGN)
            sigaction(endings[i], &action, NULL);
    }
    atexit(close_output);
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
    handle_endings();
    WH_TRY(wh_staging_open(&staging, j->folder, d->model.name));
    WH_TRY(wh_conversion_write(j->conversion, staging.path, &report));
    WH_TRY(wh_staging_publish(&staging));
    WH_TRY(wh_conversion_score(j->conversion, staging.target, &report));
    if (j->json) WH_TRY(convert_print_json(d, &report));
    else convert_print_text(d, j->folder, &report);
    WH_TRY(cli_flush());
    reported = true;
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
    wh_conversion_destroy(j.conversion);
    free(j.calibration);
    free(j.evaluation);
    return cli_finish(status);
}
