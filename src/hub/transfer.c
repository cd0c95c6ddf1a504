/* Downloads the rest of a file, and resumes when a connection breaks. */
#include <openssl/evp.h>
#include <stdio.h>
#include <unistd.h>

#include "hub/internal.h"

/* A download may take this many requests, and one more for each MiB that it has. */
enum { MAX_ATTEMPTS = 50 };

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

/* The whole file's length, which follows the slash in Content-Range; or else -1. */
static int64_t length_in_range(CURL *curl) {
    const char *slash = strchr(wh_hub_header(curl, "Content-Range"), '/');
    return slash ? wh_hub_read_count(slash + 1) : -1;
}

/* A server may ignore Range, and send the whole file. */
static wh_status start_body(CURL *curl, wh_partial_file *partial) {
    if (wh_hub_status(curl) == 200) {
        if (partial->total < 0)
            partial->total = wh_hub_read_count(wh_hub_header(curl, "Content-Length"));
        return restart(partial);
    }
    char due[32];
    int length = snprintf(due, sizeof due, "bytes %lld-", (long long)partial->bytes);
    if (strncmp(wh_hub_header(curl, "Content-Range"), due, length) != 0) {
        WH_TRY(restart(partial));
        return WH_FAIL(WH_NETWORK, "the server sent another part than the one asked for");
    }
    if (partial->total < 0) partial->total = length_in_range(curl);
    return WH_OK;
}

static wh_status append(wh_partial_file *partial, const char *data, int64_t bytes) {
    if (partial->total >= 0 && bytes > partial->total - partial->bytes) {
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
    long code = wh_hub_status(current->curl);
    if (code != 200 && code != 206) return 0;
    if (!current->started) current->status = start_body(current->curl, current->partial);
    current->started = true;
    if (current->status == WH_OK)
        current->status = append(current->partial, data, (int64_t)(size * count));
    return current->status == WH_OK ? size * count : 0;
}

/* A small file's etag is the SHA-1 of its Git object. */
static bool has_git_hash(const wh_partial_file *partial) {
    wh_mapped_file file = {0};
    if (partial->bytes > 0 && wh_file_map(partial->path, &file) != WH_OK) return false;
    char head[32], digits[WH_COMMIT_DIGITS + 1] = "";
    unsigned char digest[WH_COMMIT_DIGITS / 2];
    int length = snprintf(head, sizeof head, "blob %zu", file.bytes);
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool good = hash && EVP_DigestInit_ex(hash, EVP_sha1(), NULL) &&
                EVP_DigestUpdate(hash, head, length + 1) &&
                EVP_DigestUpdate(hash, file.data, file.bytes) &&
                EVP_DigestFinal_ex(hash, digest, NULL);
    EVP_MD_CTX_free(hash);
    wh_file_unmap(&file);
    for (size_t i = 0; good && i < sizeof digest; i++)
        snprintf(digits + 2 * i, 3, "%02x", digest[i]);
    return strcmp(digits, partial->etag) == 0;
}

/* For a body of unknown length that has ended. Chunks and HTTP/2 mark their end. Any other body
 * ends when the connection closes, as a cut one does, and only its hash can tell the two apart. */
static bool is_whole(CURL *curl, const wh_partial_file *partial) {
    long version = 0;
    curl_easy_getinfo(curl, CURLINFO_HTTP_VERSION, &version);
    if (version >= CURL_HTTP_VERSION_2 || wh_hub_header(curl, "Transfer-Encoding")[0]) return true;
    if (wh_is_hex(partial->etag, WH_COMMIT_DIGITS)) return has_git_hash(partial);
    char digits[WH_SHA256_DIGITS + 1];
    return !wh_is_hex(partial->etag, WH_SHA256_DIGITS) ||
           (wh_file_sha256(partial->path, digits) == WH_OK && strcmp(digits, partial->etag) == 0);
}

/* A refusal or a broken connection is no failure yet: it leaves the file short, with the cause in
 * the response's status or in *ended. */
static wh_status request_rest(wh_hub_client *client, wh_hub_address address,
                              wh_partial_file *partial, CURLcode *ended) {
    CURL *curl = client->curl;
    transfer current = {.curl = curl, .partial = partial};
    char range[32];
    snprintf(range, sizeof range, "%lld-", (long long)partial->bytes);
    WH_TRY(wh_hub_request_file(client, address));
    curl_easy_setopt(curl, CURLOPT_RANGE, partial->bytes > 0 ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &current);
    *ended = curl_easy_perform(curl);
    long code = wh_hub_status(curl);
    if (*ended == CURLE_OK && partial->total < 0 && (code == 200 || code == 206)) {
        if (!current.started) current.status = start_body(curl, partial); /* an empty body */
        if (partial->total < 0 && is_whole(curl, partial)) partial->total = partial->bytes;
    }
    if (current.status != WH_OK)
        return WH_FAIL(current.status, "downloading %s of %s: %s", address.file, address.repo,
                       wh_last_error());
    if (*ended == CURLE_OK) *ended = CURLE_PARTIAL_FILE; /* if the file is short all the same */
    if (code != 416) return WH_OK;
    /* The range starts at or past the file's end. The length that comes with that tells which. */
    if (partial->total < 0) partial->total = length_in_range(curl);
    return partial->bytes == partial->total ? WH_OK : restart(partial);
}

static wh_status give_up(const wh_hub_client *client, wh_hub_address address,
                         const wh_partial_file *partial, CURLcode ended) {
    long code = wh_hub_status(client->curl);
    if (wh_hub_is_temporary(code)) return wh_hub_explain_refusal(client, address);
    if (code >= 400)
        return WH_FAIL(WH_NETWORK, "the download of %s of %s was refused (HTTP %ld); %s",
                       address.file, address.repo, code,
                       client->token_refused ? "check that your token is valid"
                                             : "try again later");
    char total[32] = "";
    if (partial->total >= 0) snprintf(total, sizeof total, " of %lld", (long long)partial->total);
    return WH_FAIL(
        WH_NETWORK, "the download of %s of %s stopped at %lld%s bytes: %s; run again to resume it",
        address.file, address.repo, (long long)partial->bytes, total, curl_easy_strerror(ended));
}

wh_status wh_hub_client_complete(wh_hub_client *client, wh_hub_address address,
                                 wh_partial_file *partial) {
    if (partial->total >= 0 && partial->bytes > partial->total) WH_TRY(restart(partial));
    wh_retries retries = {0};
    for (int attempt = 1; partial->bytes != partial->total; attempt++) {
        int64_t before = partial->bytes;
        CURLcode ended;
        WH_TRY(request_rest(client, address, partial, &ended));
        if (partial->bytes == partial->total) break;
        if (attempt >= MAX_ATTEMPTS + (partial->bytes >> 20))
            return give_up(client, address, partial, ended);
        bool restarted = before > 0 && wh_hub_status(client->curl) == 416;
        if (partial->bytes > before || restarted) retries = (wh_retries){0};
        else if (!wh_hub_should_retry(client, &retries, ended))
            return give_up(client, address, partial, ended);
    }
    return WH_OK;
}
