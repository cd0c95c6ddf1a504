/* Requests ENDPOINT/REPO/resolve/REVISION/FILE through libcurl.
 *
 * No text from a server is put in a message, since it could repeat the token. */
#include "checkpoint/hub_client.h"

#include <curl/curl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/sizes.h"
#include "checkpoint/hub_settings.h"

/* Since 7.83, libcurl keeps credentials from a redirect to another host, port or scheme. */
#if !CURL_AT_LEAST_VERSION(7, 85, 0)
#error "libcurl 7.85 or later is needed"
#endif

enum { CONNECT_SECONDS = 10, MAX_REDIRECTS = 10, MAX_ATTEMPTS = 50 };

struct wh_hub_client {
    CURL *curl;
    char endpoint[PATH_MAX]; /* without a closing slash */
    const char *host;        /* the endpoint for messages: its end, after any password */
    char token[WH_TOKEN_BYTES];
    long timeout;
};

bool wh_is_hex(const char *text, size_t digits) {
    return strspn(text, "0123456789abcdef") == digits && !text[digits];
}

static wh_status configure(wh_hub_client *client) {
    char *endpoint = client->endpoint;
    WH_TRY(wh_path_format(endpoint, "%s", wh_hub_endpoint()));
    if (strncmp(endpoint, "https://", 8) != 0 && strncmp(endpoint, "http://", 7) != 0)
        return WH_FAIL(WH_INVALID, "HF_ENDPOINT must start with https:// or http://");
    for (char *last = strchr(endpoint, '\0') - 1; *last == '/'; last--) *last = '\0';
    const char *at = strrchr(endpoint, '@');
    client->host = at ? at + 1 : endpoint;
    WH_TRY(wh_hub_token(client->token));
    WH_TRY(wh_hub_timeout(&client->timeout));
    client->curl = curl_easy_init();
    return client->curl ? WH_OK : WH_FAIL(WH_NO_MEMORY, "libcurl could not start");
}

wh_status wh_hub_client_create(wh_hub_client **client) {
    wh_hub_client *created = wh_calloc(1, sizeof *created, "a hub client");
    if (!created) return WH_NO_MEMORY;
    wh_status status = configure(created);
    if (status == WH_OK) *client = created;
    else wh_hub_client_destroy(created);
    return status;
}

void wh_hub_client_destroy(wh_hub_client *client) {
    if (!client) return;
    curl_easy_cleanup(client->curl);
    free(client);
}

/* Clears the last request's options, but keeps its connection. */
static wh_status start_request(wh_hub_client *client, wh_hub_address address) {
    CURL *curl = client->curl;
    char url[PATH_MAX];
    char *revision = curl_easy_escape(curl, address.revision, 0);
    char *file = curl_easy_escape(curl, address.file, 0);
    bool fits = revision && file &&
                wh_path_format(url, "%s/%s/resolve/%s/%s", client->endpoint, address.repo, revision,
                               file) == WH_OK;
    curl_free(revision);
    curl_free(file);
    if (!fits) return WH_FAIL(WH_INVALID, "the URL of %s is too long", address.file);

    curl_easy_reset(curl);
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "writehead");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR,
                     strncmp(url, "https", 5) == 0 ? "https" : "http,https");
    curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)wh_min(CONNECT_SECONDS, client->timeout));
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, client->timeout);
    if (wh_hub_certificates()) curl_easy_setopt(curl, CURLOPT_CAINFO, wh_hub_certificates());
    if (client->token[0]) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, client->token);
    }
    return WH_OK;
}

/* A header of the latest response, or "". Valid until the next call. */
static const char *header(CURL *curl, const char *name) {
    struct curl_header *found;
    return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value
                                                                                  : "";
}

static long response_code(CURL *curl) {
    long code = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

static bool error_code_is(CURL *curl, const char *code) {
    return strcmp(header(curl, "X-Error-Code"), code) == 0;
}

/* The hub answers 401 for a model that does not exist, so as not to reveal private ones. */
static wh_status explain_refusal(const wh_hub_client *client, wh_hub_address address,
                                 wh_absence *absence) {
    CURL *curl = client->curl;
    const char *host = client->host, *repo = address.repo;
    const char *remedy = client->token[0] ? "check that your token is valid and may read it"
                                          : "set HF_TOKEN to a token that may read it";
    long code = response_code(curl);
    if (error_code_is(curl, "GatedRepo"))
        return WH_FAIL(WH_INVALID, "%s is gated: accept its terms at %s/%s, and %s", repo, host,
                       repo, remedy);
    if (error_code_is(curl, "RevisionNotFound"))
        return WH_FAIL(WH_NOT_FOUND, "%s has no revision %s", repo, address.revision);
    if (code == 401 || code == 403 || error_code_is(curl, "RepoNotFound"))
        return WH_FAIL(WH_NOT_FOUND,
                       "%s is neither a folder nor a model that %s serves (HTTP %ld); check the "
                       "name or, if it is private, %s",
                       repo, host, code, remedy);
    if (code != 404)
        return WH_FAIL(WH_NETWORK, "%s answered HTTP %ld for %s of %s; try again later", host, code,
                       address.file, repo);
    *absence = error_code_is(curl, "EntryNotFound") ? WH_ABSENCE_STATED : WH_ABSENCE_UNEXPLAINED;
    return WH_FAIL(WH_NOT_FOUND, "%s has no %s of %s (HTTP 404)", host, address.file, repo);
}

/* The hub redirects a large file to a CDN, and describes it in that redirect's X-Linked headers.
 * The CDN's own ETag is another hash. */
typedef struct description {
    CURL *curl;
    wh_remote_file *remote;
    bool has_linked_etag, complete;
} description;

/* Leaves etag empty unless the header, less its quotes and weak mark, is safe as a file name. */
static void read_etag(const char *text, char etag[WH_MAX_ETAG + 1]) {
    if (strncmp(text, "W/", 2) == 0) text += 2;
    if (text[0] == '"') text++;
    size_t length = strspn(text, WH_WORD_CHARACTERS "-");
    bool safe = length <= WH_MAX_ETAG && (!text[length] || strcmp(text + length, "\"") == 0);
    snprintf(etag, WH_MAX_ETAG + 1, "%.*s", safe ? (int)length : 0, text);
}

/* -1 unless text is a size. */
static int64_t read_size(const char *text) {
    size_t digits = strspn(text, "0123456789");
    return digits > 0 && digits <= 18 && !text[digits] ? strtoll(text, NULL, 10) : -1;
}

static size_t on_header_line(char *line, size_t size, size_t count, void *context) {
    description *seen = context;
    if (line[0] != '\r' && line[0] != '\n') return size * count;
    CURL *curl = seen->curl;
    wh_remote_file *remote = seen->remote;
    const char *commit = header(curl, "X-Repo-Commit");
    if (wh_is_commit(commit)) memcpy(remote->commit, commit, sizeof remote->commit);
    long code = response_code(curl);
    if (code >= 400) return size * count;
    if (header(curl, "X-Linked-Etag")[0]) {
        seen->has_linked_etag = true;
        read_etag(header(curl, "X-Linked-Etag"), remote->etag);
        remote->bytes = read_size(header(curl, "X-Linked-Size"));
    }
    if (code == 200 && !seen->has_linked_etag) read_etag(header(curl, "ETag"), remote->etag);
    if (code == 200 && remote->bytes < 0) remote->bytes = read_size(header(curl, "Content-Length"));
    seen->complete = remote->bytes >= 0;
    return seen->complete && code != 200 ? 0 : size * count; /* 0 stops short of the CDN */
}

wh_status wh_hub_client_describe(wh_hub_client *client, wh_hub_address address,
                                 wh_remote_file *remote) {
    *remote = (wh_remote_file){.bytes = -1};
    description seen = {.curl = client->curl, .remote = remote};
    WH_TRY(start_request(client, address));
    curl_easy_setopt(client->curl, CURLOPT_NOBODY, 1L);
    curl_easy_setopt(client->curl, CURLOPT_HEADERFUNCTION, on_header_line);
    curl_easy_setopt(client->curl, CURLOPT_HEADERDATA, &seen);
    CURLcode result = curl_easy_perform(client->curl);
    if (result != CURLE_OK && !seen.complete)
        return WH_FAIL(WH_NETWORK, "cannot reach %s for %s of %s: %s; check the network",
                       client->host, address.file, address.repo, curl_easy_strerror(result));
    if (response_code(client->curl) >= 400)
        return explain_refusal(client, address, &remote->absence);
    const char *lacking = !remote->commit[0]  ? "X-Repo-Commit"
                          : !remote->etag[0]  ? "ETag"
                          : remote->bytes < 0 ? "Content-Length"
                                              : NULL;
    if (!lacking) return WH_OK;
    return WH_FAIL(WH_NETWORK, "%s gave no valid %s for %s of %s; check HF_ENDPOINT and any proxy",
                   client->host, lacking, address.file, address.repo);
}

typedef struct transfer {
    CURL *curl;
    wh_partial_file *partial;
    bool started;
    wh_status status; /* of a failure on this side, which ends the attempts */
} transfer;

static wh_status restart(wh_partial_file *partial) {
    if (ftruncate(partial->descriptor, 0) != 0) return wh_path_fail("write", partial->path);
    partial->bytes = 0;
    return WH_OK;
}

/* A server may ignore Range, and send the whole file. */
static wh_status start_body(CURL *curl, wh_partial_file *partial) {
    if (response_code(curl) == 200) return restart(partial);
    char due[32];
    int length = snprintf(due, sizeof due, "bytes %lld-", (long long)partial->bytes);
    if (strncmp(header(curl, "Content-Range"), due, length) == 0) return WH_OK;
    WH_TRY(restart(partial));
    return WH_FAIL(WH_NETWORK, "the server sent another part than the one asked for");
}

static wh_status append(wh_partial_file *partial, const char *data, int64_t bytes) {
    if (bytes > partial->total - partial->bytes) {
        WH_TRY(restart(partial));
        return WH_FAIL(WH_NETWORK, "the server sent more than the %lld bytes that it announced",
                       (long long)partial->total);
    }
    for (int64_t done = 0, step; done < bytes; done += step) {
        step = write(partial->descriptor, data + done, bytes - done);
        if (step < 0) return wh_path_fail("write", partial->path);
        partial->bytes += step;
    }
    partial->grew(partial->context, partial->bytes);
    return WH_OK;
}

static size_t on_body(char *data, size_t size, size_t count, void *context) {
    transfer *current = context;
    long code = response_code(current->curl);
    if (code != 200 && code != 206) return 0;
    if (!current->started) current->status = start_body(current->curl, current->partial);
    current->started = true;
    if (current->status == WH_OK)
        current->status = append(current->partial, data, (int64_t)(size * count));
    return current->status == WH_OK ? size * count : 0;
}

/* A connection that breaks is no failure yet: it leaves the file short, and its cause in *ended. */
static wh_status request_rest(wh_hub_client *client, wh_hub_address address,
                              wh_partial_file *partial, CURLcode *ended) {
    transfer current = {.curl = client->curl, .partial = partial};
    char range[32];
    snprintf(range, sizeof range, "%lld-", (long long)partial->bytes);
    WH_TRY(start_request(client, address));
    curl_easy_setopt(client->curl, CURLOPT_RANGE, partial->bytes > 0 ? range : NULL);
    curl_easy_setopt(client->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(client->curl, CURLOPT_WRITEDATA, &current);
    *ended = curl_easy_perform(client->curl);
    if (current.status != WH_OK)
        return WH_FAIL(current.status, "downloading %s of %s: %s", address.file, address.repo,
                       wh_last_error());
    long code = response_code(client->curl);
    if (code == 416 && partial->bytes > 0) return restart(partial);
    if (code < 400) return WH_OK;
    return WH_FAIL(WH_NETWORK, "the download of %s of %s was refused (HTTP %ld); try again later",
                   address.file, address.repo, code);
}

wh_status wh_hub_client_complete(wh_hub_client *client, wh_hub_address address,
                                 wh_partial_file *partial) {
    if (partial->bytes > partial->total) WH_TRY(restart(partial));
    CURLcode ended = CURLE_OK;
    int64_t before = -1;
    for (int attempt = 0; partial->bytes < partial->total; attempt++) {
        if (partial->bytes == before || attempt == MAX_ATTEMPTS)
            return WH_FAIL(WH_NETWORK,
                           "the download of %s of %s stopped at %lld of %lld bytes: %s; run again "
                           "to resume it",
                           address.file, address.repo, (long long)partial->bytes,
                           (long long)partial->total,
                           curl_easy_strerror(ended == CURLE_OK ? CURLE_PARTIAL_FILE : ended));
        before = partial->bytes;
        WH_TRY(request_rest(client, address, partial, &ended));
    }
    return WH_OK;
}
