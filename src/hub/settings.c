/* Reads the hub's environment variables, with the precedence that huggingface_hub gives them. */
#include <errno.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "hub/internal.h"

enum { DEFAULT_TIMEOUT_SECONDS = 30, MAX_TIMEOUT_SECONDS = 86400 };

static const char *setting(const char *name) {
    const char *value = getenv(name);
    return value && value[0] ? value : NULL;
}

static const char *either_setting(const char *name, const char *older_name) {
    return setting(name) ? setting(name) : setting(older_name);
}

static bool is_true(const char *value) {
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0);
}

/* ---- Paths, which arrive unexpanded from .env files and service definitions ---- */

/* As Python's expanduser: replaces a leading ~ or ~user. An unknown user stays as written. */
static wh_status expand_home(char path[PATH_MAX], const char *text) {
    if (text[0] != '~') return wh_path_format(path, "%s", text);
    const char *rest = strchrnul(text, '/');
    char user[PATH_MAX], strings[4 * PATH_MAX];
    WH_TRY(wh_path_format(user, "%.*s", (int)(rest - text - 1), text + 1));
    const char *home = user[0] ? NULL : setting("HOME");
    struct passwd entry, *found = NULL;
    if (user[0]) getpwnam_r(user, &entry, strings, sizeof strings, &found);
    else if (!home) getpwuid_r(getuid(), &entry, strings, sizeof strings, &found);
    if (found) home = found->pw_dir;
    if (home) return wh_path_format(path, "%s%s", home, rest);
    if (user[0]) return wh_path_format(path, "%s", text);
    return WH_FAIL(WH_INVALID, "HOME is not set; set HF_HOME to a folder for models");
}

/* The value of the $NAME or ${NAME} that text starts with, and its length there; or else NULL. */
static const char *variable_at(const char *text, size_t *length) {
    if (text[0] != '$') return NULL;
    bool braced = text[1] == '{' && strchr(text, '}');
    const char *start = text + 1 + braced;
    size_t name_length = braced ? strcspn(start, "}") : strspn(start, WH_WORD_CHARACTERS);
    char name[PATH_MAX];
    snprintf(name, sizeof name, "%.*s", (int)name_length, start);
    *length = name_length + (braced ? 3 : 1);
    return getenv(name);
}

/* As Python's expanduser and then expandvars, with `end` after it. A variable that is not set stays
 * as written, and nothing is run. wordexp differs in both, and would split at spaces. */
static wh_status expand(char path[PATH_MAX], const char *text, const char *end) {
    char from[PATH_MAX], done[PATH_MAX] = "";
    WH_TRY(expand_home(from, text));
    for (const char *at = from; *at;) {
        size_t length = strcspn(at, "$"); /* of plain text, unless a variable comes first */
        const char *value = variable_at(at, &length);
        WH_TRY(wh_path_format(path, "%s%.*s", done, value ? PATH_MAX : (int)length,
                              value ? value : at));
        memcpy(done, path, strlen(path) + 1);
        at += length;
    }
    return wh_path_format(path, "%s%s", done, end);
}

/* huggingface_hub expands HF_HOME, and then again each path that it makes from it. */
static wh_status under_hf_home(char path[PATH_MAX], const char *end) {
    char home[PATH_MAX];
    const char *chosen = setting("HF_HOME"), *caches = setting("XDG_CACHE_HOME");
    WH_TRY(chosen ? expand(home, chosen, "")
                  : expand(home, caches ? caches : "~/.cache", "/huggingface"));
    return expand(path, home, end);
}

wh_status wh_hub_cache_folder(char folder[PATH_MAX]) {
    const char *chosen = either_setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    return chosen ? expand(folder, chosen, "") : under_hf_home(folder, "/hub");
}

/* ---- The rest ---- */

bool wh_hub_is_offline(void) {
    return is_true(either_setting("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
}

static wh_status read_timeout(long *seconds) {
    const char *text = setting("HF_HUB_DOWNLOAD_TIMEOUT");
    char *end = NULL;
    long value = text ? strtol(text, &end, 10) : 0;
    if (text && (*end || value < 0))
        return WH_FAIL(WH_INVALID, "HF_HUB_DOWNLOAD_TIMEOUT is %s; it must be whole seconds", text);
    if (value == 0) value = DEFAULT_TIMEOUT_SECONDS;
    *seconds = value < MAX_TIMEOUT_SECONDS ? value : MAX_TIMEOUT_SECONDS;
    return WH_OK;
}

/* The message names the source and never the text. */
static wh_status trim_token(const char *text, wh_hub_settings *s) {
    size_t length;
    const char *word = wh_text_only_word(text, &length);
    if (!word || length >= WH_TOKEN_BYTES)
        return WH_FAIL(WH_INVALID, "%s must hold just a token: one ASCII word of under %d bytes",
                       s->token_source, WH_TOKEN_BYTES);
    memcpy(s->token, word, length);
    s->token[length] = '\0';
    return WH_OK;
}

static wh_status read_token(wh_hub_settings *s) {
    if (is_true(setting("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return WH_OK;
    const char *given = either_setting("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (given) return trim_token(given, s);

    char *path = s->token_source;
    const char *chosen = setting("HF_TOKEN_PATH");
    if (chosen) WH_TRY(expand(path, chosen, ""));
    else if (under_hf_home(path, "/token") != WH_OK) return WH_OK; /* no home, so no token file */
    FILE *file = fopen(path, "re");
    if (!file) return errno == ENOENT ? WH_OK : wh_path_fail("read the token in", path);
    char text[2 * WH_TOKEN_BYTES];
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return trim_token(text, s);
}

wh_status wh_hub_read_settings(wh_hub_settings *s) {
    *s = (wh_hub_settings){.token_source = "HF_TOKEN",
                           .certificates = either_setting("SSL_CERT_FILE", "CURL_CA_BUNDLE")};
    const char *endpoint = setting("HF_ENDPOINT");
    WH_TRY(wh_path_format(s->endpoint, "%s", endpoint ? endpoint : "https://huggingface.co"));
    if (strncmp(s->endpoint, "https://", 8) != 0 && strncmp(s->endpoint, "http://", 7) != 0)
        return WH_FAIL(WH_INVALID, "HF_ENDPOINT must start with https:// or http://");
    for (char *last = strchr(s->endpoint, '\0') - 1; *last == '/'; last--) *last = '\0';
    WH_TRY(read_token(s));
    return read_timeout(&s->timeout);
}
