/* A test's own working folder, and checks on failures. */
#include "scratch_folder.h"

#include <ftw.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/files.h"

static char before[PATH_MAX], folder[PATH_MAX];

int scratch_enter(void **state) {
    (void)state;
    const char *temporary = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/writehead-XXXXXX", temporary ? temporary : "/tmp");
    setenv("HF_HUB_OFFLINE", "1", 1);
    setenv("HF_HUB_CACHE", "cache", 1);
    return getcwd(before, sizeof before) && mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

int scratch_leave(void **state) {
    (void)state;
    return chdir(before) == 0 ? nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS) : -1;
}

void scratch_write(const char *path, const void *data, size_t bytes) {
    assert_int_equal(wh_path_make_parents(path), WH_OK);
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

void scratch_write_text(const char *path, const char *text) {
    scratch_write(path, text, strlen(text));
}

/* Pashto's decimal point has two bytes. localedef needs the sources in the locales package. */
void scratch_use_foreign_decimal_point(void) {
    scratch_write_text("source", "LC_NUMERIC\ndecimal_point \"<U066B>\"\nthousands_sep \"\"\n"
                                 "grouping -1\nEND LC_NUMERIC\n");
    setenv("LOCPATH", ".", 1);
    if (system("localedef -c -f UTF-8 -i ./source ./pashto 2>log") == -1) skip();
    if (!setlocale(LC_NUMERIC, "pashto")) skip();
}

void assert_message_has(const char *words) {
    if (!strstr(wh_last_error(), words)) fail_msg("\"%s\" lacks \"%s\"", wh_last_error(), words);
}
