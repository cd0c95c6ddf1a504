/* Reads the hub's environment variables, with the precedence that huggingface_hub gives them. */
#include "checkpoint/hub_settings.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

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

/* Joins the parts. A leading ~ arrives unexpanded from .env files and service definitions. */
static wh_status expand(char path[PATH_MAX], const char *start, const char *middle,
                        const char *end) {
    if (start[0] != '~' || (start[1] && start[1] != '/'))
        return wh_path_format(path, "%s%s%s", start, middle, end);
    const char *home = setting("HOME");
    if (!home) return WH_FAIL(WH_INVALID, "HOME is not set; set HF_HOME to a folder for models");
    return wh_path_format(path, "%s%s%s%s", home, start + 1, middle, end);
}

static wh_status under_hf_home(char path[PATH_MAX], const char *end) {
    const char *home = setting("HF_HOME"), *caches = setting("XDG_CACHE_HOME");
    if (home) return expand(path, home, "", end);
    return expand(path, caches ? caches : "~/.cache", "/huggingface", end);
}

wh_status wh_hub_cache_folder(char folder[PATH_MAX]) {
    const char *chosen = either_setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    return chosen ? expand(folder, chosen, "", "") : under_hf_home(folder, "/hub");
}

bool wh_hub_is_offline(void) {
    return is_true(either_setting("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
}

const char *wh_hub_endpoint(void) {
    const char *endpoint = setting("HF_ENDPOINT");
    return endpoint ? endpoint : "https://huggingface.co";
}

const char *wh_hub_certificates(void) { return either_setting("SSL_CERT_FILE", "CURL_CA_BUNDLE"); }

wh_status wh_hub_timeout(long *seconds) {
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
static wh_status trim_token(const char *text, const char *source, char token[WH_TOKEN_BYTES]) {
    size_t length;
    const char *word = wh_text_only_word(text, &length);
    if (!word || length >= WH_TOKEN_BYTES)
        return WH_FAIL(WH_INVALID, "%s must hold just a token: one ASCII word of under %d bytes",
                       source, WH_TOKEN_BYTES);
    memcpy(token, word, length);
    token[length] = '\0';
    return WH_OK;
}

wh_status wh_hub_token(char token[WH_TOKEN_BYTES]) {
    token[0] = '\0';
    if (is_true(setting("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return WH_OK;
    const char *given = either_setting("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    if (given) return trim_token(given, "HF_TOKEN", token);

    char path[PATH_MAX];
    const char *chosen = setting("HF_TOKEN_PATH");
    if (chosen) WH_TRY(expand(path, chosen, "", ""));
    else if (under_hf_home(path, "/token") != WH_OK) return WH_OK; /* no home, so no token file */
    FILE *file = fopen(path, "re");
    if (!file) return errno == ENOENT ? WH_OK : wh_path_fail("read the token in", path);
    char text[2 * WH_TOKEN_BYTES];
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return trim_token(text, path, token);
}
