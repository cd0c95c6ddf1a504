/* Downloads a file into blobs/, under the lock that huggingface_hub takes too, and resumes when a
 * connection breaks. */
#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/sizes.h"
#include "hub/internal.h"

/* A download may take this many requests, and one more for each MiB that it has. */
enum { MAX_ATTEMPTS = 50 };
enum { LOCK_POLL_MICROSECONDS = 100000, SHA256_DIGITS = 64 };

typedef struct download {
    const wh_download_desc *desc;
    CURL *curl;
    const char *etag;
    char blob[PATH_MAX], incomplete[PATH_MAX];
    int descriptor;       /* of the incomplete file, for appending */
    int64_t bytes, total; /* total is -1 until it is known */
    bool reported;        /* some progress */

    /* Of the latest request. */
    bool has_body;
    wh_status status; /* of a failure on this side, which ends the attempts */
} download;

wh_status wh_open_in_cache(const char *path, int flags, int *descriptor) {
    WH_TRY(wh_path_make_parents(path));
    *descriptor = open(path, flags | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    return *descriptor >= 0 ? WH_OK : wh_path_fail("write", path);
}

/* -1 if there is no such file. */
static int64_t size_of(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

/* The call with done == total waits until the file is published. */
static void report_part(download *d, int64_t done) {
    const wh_download_desc *desc = d->desc;
    d->reported = true;
    if (desc->progress && (d->total < 0 ? done > 0 : done < d->total))
        desc->progress(desc->context, desc->address.file, done, wh_max(d->total, 0));
}

/* ---- Hashes ---- */

/* A large file's etag is its SHA-256, and a small one's is the SHA-1 of its Git object. This gives
 * the hash of the etag's kind. The file is streamed, so it never joins the resident set. */
static wh_status hash_file(const char *path, const char *etag, char digits[SHA256_DIGITS + 1]) {
    FILE *file = fopen(path, "re");
    if (!file) return wh_path_fail("open", path);
    bool git = strlen(etag) == WH_COMMIT_DIGITS;
    char block[1 << 16];
    int head = git ? snprintf(block, sizeof block, "blob %lld", (long long)size_of(path)) + 1 : 0;
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    bool good = hash && EVP_DigestInit_ex(hash, git ? EVP_sha1() : EVP_sha256(), NULL) &&
                EVP_DigestUpdate(hash, block, head);
    while (good && !feof(file))
        good = EVP_DigestUpdate(hash, block, fread(block, 1, sizeof block, file)) && !ferror(file);
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    good = good && EVP_DigestFinal_ex(hash, digest, &length);
    wh_status status = good ? WH_OK : wh_path_fail("hash", path);
    EVP_MD_CTX_free(hash);
    fclose(file);
    for (size_t i = 0; i < length; i++) snprintf(digits + 2 * i, 3, "%02x", digest[i]);
    return status;
}

/* Checks a SHA-256, if the etag is one. Wrong bytes are deleted, so as not to be resumed. */
static wh_status check_content(const download *d, const char *path) {
    if (!wh_is_hex(d->etag, SHA256_DIGITS)) return WH_OK;
    char digits[SHA256_DIGITS + 1] = "";
    WH_TRY(hash_file(path, d->etag, digits));
    if (strcmp(digits, d->etag) == 0) return WH_OK;
    unlink(path);
    return WH_FAIL(
        WH_CORRUPT,
        "%s of %s arrived damaged: its SHA-256 is %s, not %s; run again to fetch it afresh",
        d->desc->address.file, d->desc->address.repo, digits, d->etag);
}

/* For a body of unknown length that has ended. Chunks and HTTP/2 mark their end. Any other body
 * ends when the connection closes, as a cut one does, and only its hash can tell the two apart. */
static bool is_whole(const download *d) {
    long version = 0;
    curl_easy_getinfo(d->curl, CURLINFO_HTTP_VERSION, &version);
    if (version >= CURL_HTTP_VERSION_2 || wh_hub_header(d->curl, "Transfer-Encoding")[0])
        return true;
    if (!wh_is_hex(d->etag, WH_COMMIT_DIGITS) && !wh_is_hex(d->etag, SHA256_DIGITS)) return true;
    char digits[SHA256_DIGITS + 1] = "";
    return hash_file(d->incomplete, d->etag, digits) == WH_OK && strcmp(digits, d->etag) == 0;
}

/* ---- Requests ---- */

static wh_status restart(download *d) {
    if (ftruncate(d->descriptor, 0) != 0) return wh_path_fail("write", d->incomplete);
    d->bytes = 0;
    return WH_OK;
}

/* The whole file's length, which follows the slash in Content-Range; or else -1. */
static int64_t length_in_range(CURL *curl) {
    const char *slash = strchr(wh_hub_header(curl, "Content-Range"), '/');
    return slash ? wh_hub_read_count(slash + 1) : -1;
}

/* A server may ignore Range, and send the whole file. */
static wh_status start_body(download *d) {
    CURL *curl = d->curl;
    if (wh_hub_status(curl) == 200) {
        if (d->total < 0) d->total = wh_hub_read_count(wh_hub_header(curl, "Content-Length"));
        return restart(d);
    }
    char due[32];
    int length = snprintf(due, sizeof due, "bytes %lld-", (long long)d->bytes);
    if (strncmp(wh_hub_header(curl, "Content-Range"), due, length) != 0) {
        WH_TRY(restart(d));
        return WH_FAIL(WH_NETWORK, "the server sent another part than the one asked for");
    }
    if (d->total < 0) d->total = length_in_range(curl);
    return WH_OK;
}

static wh_status append(download *d, const char *data, int64_t bytes) {
    if (d->total >= 0 && bytes > d->total - d->bytes) {
        WH_TRY(restart(d));
        return WH_FAIL(WH_NETWORK, "the server sent more than the %lld bytes that it announced",
                       (long long)d->total);
    }
    for (int64_t done = 0, step; done < bytes; done += step) {
        step = write(d->descriptor, data + done, bytes - done);
        if (step < 0) return wh_path_fail("write", d->incomplete);
        d->bytes += step;
    }
    report_part(d, d->bytes);
    return WH_OK;
}

static size_t on_body(char *data, size_t size, size_t count, void *context) {
    download *d = context;
    long code = wh_hub_status(d->curl);
    if (code != 200 && code != 206) return 0;
    if (!d->has_body) d->status = start_body(d);
    d->has_body = true;
    if (d->status == WH_OK) d->status = append(d, data, (int64_t)(size * count));
    return d->status == WH_OK ? size * count : 0;
}

/* A refusal or a broken connection is no failure yet: it leaves the file short, with the cause in
 * the response's status or in *ended. */
static wh_status request_rest(download *d, CURLcode *ended) {
    wh_hub_address address = d->desc->address;
    CURL *curl = d->curl;
    d->has_body = false;
    char range[32];
    snprintf(range, sizeof range, "%lld-", (long long)d->bytes);
    WH_TRY(wh_hub_request_file(d->desc->client, address));
    curl_easy_setopt(curl, CURLOPT_RANGE, d->bytes > 0 ? range : NULL);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, d);
    *ended = curl_easy_perform(curl);
    long code = wh_hub_status(curl);
    if (*ended == CURLE_OK && d->total < 0 && (code == 200 || code == 206)) {
        if (!d->has_body) d->status = start_body(d); /* an empty body */
        if (d->total < 0 && is_whole(d)) d->total = d->bytes;
    }
    if (d->status != WH_OK)
        return WH_FAIL(d->status, "downloading %s of %s: %s", address.file, address.repo,
                       wh_last_error());
    if (*ended == CURLE_OK) *ended = CURLE_PARTIAL_FILE; /* if the file is short all the same */
    if (code != 416) return WH_OK;
    /* The range starts at or past the file's end. The length that comes with that tells which. */
    if (d->total < 0) d->total = length_in_range(curl);
    return d->bytes == d->total ? WH_OK : restart(d);
}

static wh_status give_up(const download *d, CURLcode ended) {
    const wh_hub_client *client = d->desc->client;
    wh_hub_address address = d->desc->address;
    long code = wh_hub_status(client->curl);
    if (wh_hub_is_temporary(code)) return wh_hub_explain_refusal(client, address);
    if (code >= 400)
        return WH_FAIL(WH_NETWORK, "the download of %s of %s was refused (HTTP %ld); %s",
                       address.file, address.repo, code,
                       client->token_refused ? "check that your token is valid"
                                             : "try again later");
    char total[32] = "";
    if (d->total >= 0) snprintf(total, sizeof total, " of %lld", (long long)d->total);
    return WH_FAIL(
        WH_NETWORK, "the download of %s of %s stopped at %lld%s bytes: %s; run again to resume it",
        address.file, address.repo, (long long)d->bytes, total, curl_easy_strerror(ended));
}

/* Appends the rest of the file. What arrived before a failure stays. */
static wh_status complete(download *d) {
    if (d->total >= 0 && d->bytes > d->total) WH_TRY(restart(d));
    wh_retries retries = {0};
    for (int attempt = 1; d->bytes != d->total; attempt++) {
        int64_t before = d->bytes;
        CURLcode ended;
        WH_TRY(request_rest(d, &ended));
        if (d->bytes == d->total) break;
        if (attempt >= MAX_ATTEMPTS + (d->bytes >> 20)) return give_up(d, ended);
        bool restarted = before > 0 && wh_hub_status(d->curl) == 416;
        if (d->bytes > before || restarted) retries = (wh_retries){0};
        else if (!wh_hub_should_retry(d->desc->client, &retries, ended)) return give_up(d, ended);
    }
    return WH_OK;
}

/* ---- The cache ---- */

/* While it waits, it reports the progress of the process that holds the lock. */
static wh_status lock_blob(download *d, int *lock) {
    char path[PATH_MAX];
    WH_TRY(wh_path_format(path, "%s/%s.lock", d->desc->locks, d->etag));
    for (;;) {
        WH_TRY(wh_open_in_cache(path, O_RDWR, lock));
        bool held = flock(*lock, LOCK_EX | LOCK_NB) == 0;
        wh_status status = held || errno == EWOULDBLOCK ? WH_OK : wh_path_fail("lock", path);
        /* Some releases of Python's filelock delete the file as they let go of it. */
        struct stat info;
        if (held && fstat(*lock, &info) == 0 && info.st_nlink > 0) return WH_OK;
        close(*lock);
        WH_TRY(status);
        report_part(d, wh_max(size_of(d->incomplete), 0));
        usleep(LOCK_POLL_MICROSECONDS);
    }
}

static wh_status fetch_blob(download *d) {
    WH_TRY(wh_open_in_cache(d->incomplete, O_WRONLY | O_APPEND, &d->descriptor));
    d->bytes = lseek(d->descriptor, 0, SEEK_END);
    report_part(d, d->bytes);
    wh_status status = complete(d);
    /* Without this, a power cut could leave the final name on bytes that were never stored. */
    if (status == WH_OK && fsync(d->descriptor) != 0) status = wh_path_fail("write", d->incomplete);
    close(d->descriptor);
    WH_TRY(status);
    WH_TRY(check_content(d, d->incomplete));
    return rename(d->incomplete, d->blob) == 0 ? WH_OK : wh_path_fail("write", d->blob);
}

static wh_status link_blob(const wh_download_desc *d) {
    char target[PATH_MAX];
    if (access(d->link, F_OK) == 0) return WH_OK;
    WH_TRY(wh_path_format(target, "%s../../blobs/%s", strchr(d->address.file, '/') ? "../" : "",
                          d->remote->etag));
    WH_TRY(wh_path_make_parents(d->link));
    unlink(d->link); /* one whose blob was deleted */
    return symlink(target, d->link) == 0 ? WH_OK
                                         : wh_path_fail("create the symbolic link", d->link);
}

wh_status wh_download(const wh_download_desc *desc) {
    download d = {desc, desc->client->curl, desc->remote->etag, .total = desc->remote->bytes};
    WH_TRY(wh_path_format(d.blob, "%s/blobs/%s", desc->folder, d.etag));
    WH_TRY(wh_path_format(d.incomplete, "%s.incomplete", d.blob));
    int lock;
    WH_TRY(lock_blob(&d, &lock));
    int64_t bytes = size_of(d.blob);
    bool whole =
        bytes >= 0 && (d.total < 0 || bytes == d.total) && check_content(&d, d.blob) == WH_OK;
    wh_status status = whole ? WH_OK : fetch_blob(&d);
    if (status == WH_OK) status = link_blob(desc);
    close(lock);
    bytes = size_of(d.blob);
    if (status == WH_OK && d.reported && desc->progress)
        desc->progress(desc->context, desc->address.file, bytes, bytes);
    return status;
}
