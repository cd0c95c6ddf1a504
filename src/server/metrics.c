/* Counters and histograms behind one lock, which is never held for long. */
#include "server/metrics.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/sizes.h"

static const double bucket_seconds[] = {0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1,
                                        2.5,  5,     10,   25,  60,   120, 300};

enum { BUCKETS = WH_COUNT(bucket_seconds), RATE_SECONDS = 10 };

typedef struct histogram {
    int64_t at_most[BUCKETS], count;
    double sum;
} histogram;

typedef struct tally {
    wh_engine_stats engine;
    int connections, requests;
    size_t memory_used, memory_limit;
    int64_t replies[PROBLEM_COUNT], departures;
    histogram times[METRICS_TIMES];
    struct {
        int64_t second, tokens;
    } recent[RATE_SECONDS]; /* a ring: what was generated in each of the clock's latest seconds */
} tally;

struct metrics {
    pthread_mutex_t lock;
    tally tally;
};

wh_status metrics_create(metrics **m) {
    *m = wh_calloc(1, sizeof **m, "the metrics");
    if (!*m) return WH_NO_MEMORY;
    pthread_mutex_init(&(*m)->lock, NULL);
    return WH_OK;
}

void metrics_destroy(metrics *m) {
    if (m) pthread_mutex_destroy(&m->lock);
    free(m);
}

/* ---- Recording ---- */

static tally *lock(metrics *m) {
    pthread_mutex_lock(&m->lock);
    return &m->tally;
}

static void unlock(metrics *m) { pthread_mutex_unlock(&m->lock); }

void metrics_set_engine(metrics *m, const wh_engine_stats *stats) {
    int64_t second = (int64_t)wh_seconds(), slot = second % RATE_SECONDS;
    tally *t = lock(m);
    if (t->recent[slot].second != second) t->recent[slot].tokens = 0;
    t->recent[slot].second = second;
    t->recent[slot].tokens += stats->generated_tokens - t->engine.generated_tokens;
    t->engine = *stats;
    unlock(m);
}

void metrics_set_connections(metrics *m, int connections) {
    lock(m)->connections = connections;
    unlock(m);
}

void metrics_set_requests(metrics *m, int requests) {
    lock(m)->requests = requests;
    unlock(m);
}

void metrics_set_memory(metrics *m, size_t used, size_t limit) {
    tally *t = lock(m);
    t->memory_used = used;
    t->memory_limit = limit;
    unlock(m);
}

void metrics_count_reply(metrics *m, problem kind) {
    lock(m)->replies[kind]++;
    unlock(m);
}

void metrics_count_departure(metrics *m) {
    lock(m)->departures++;
    unlock(m);
}

void metrics_time_since(metrics *m, metrics_time which, double start) {
    double seconds = wh_seconds() - start;
    histogram *h = &lock(m)->times[which];
    for (int i = 0; i < BUCKETS; i++) h->at_most[i] += seconds <= bucket_seconds[i];
    h->count++;
    h->sum += seconds;
    unlock(m);
}

/* ---- Writing ---- */

static void describe(struct evbuffer *text, const char *name, const char *type, const char *help) {
    evbuffer_add_printf(text, "# HELP writehead_%s %s.\n# TYPE writehead_%s %s\n", name, help, name,
                        type);
}

static double tokens_per_second(const tally *t) {
    double now = wh_seconds();
    int64_t first = (int64_t)now - (RATE_SECONDS - 1), tokens = 0;
    for (int i = 0; i < RATE_SECONDS; i++)
        if (t->recent[i].second >= first) tokens += t->recent[i].tokens;
    return (double)tokens / (now - (double)first);
}

static void write_numbers(struct evbuffer *text, const tally *t) {
    const wh_engine_stats *e = &t->engine;
    const struct {
        const char *name, *type, *help;
        double value;
    } numbers[] = {
        {"connections", "gauge", "Open connections", t->connections},
        {"requests_held", "gauge", "Requests accepted and not yet answered", t->requests},
        {"requests_running", "gauge", "Prompts that are being answered", e->running_requests},
        {"requests_waiting", "gauge", "Prompts in the queue, new or preempted",
         e->waiting_requests},
        {"requests_paused", "gauge", "Prompts whose clients are not reading", e->paused_requests},
        {"request_memory_bytes", "gauge", "Held by requests and their replies", t->memory_used},
        {"request_memory_limit_bytes", "gauge", "The most that they may hold", t->memory_limit},
        {"pages_live", "gauge", "Pages that requests hold", e->cache.live_pages},
        {"pages_cached", "gauge", "Pages kept only for prefix hits", e->cache.cached_pages},
        {"pages_free", "gauge", "Empty pages", e->cache.free_pages},
        {"pages", "gauge", "Pages in the pool", e->cache.total_pages},
        {"pool_bytes", "gauge", "The size of the pool", e->cache.total_bytes},
        {"tokens_per_second", "gauge", "Generated over the last 10 seconds", tokens_per_second(t)},
        {"prompt_tokens_total", "counter", "Tokens in prompts", e->prompt_tokens},
        {"prefix_hit_tokens_total", "counter", "Prompt tokens found cached", e->cached_tokens},
        {"generated_tokens_total", "counter", "Tokens in answers", e->generated_tokens},
        {"computed_tokens_total", "counter", "Tokens run through the model", e->computed_tokens},
        {"steps_total", "counter", "Forward passes", e->steps},
        {"preemptions_total", "counter", "Choices that gave up their pages", e->preemptions},
        {"disconnects_total", "counter", "Clients gone before their reply's end", t->departures},
    };
    for (size_t i = 0; i < WH_COUNT(numbers); i++) {
        describe(text, numbers[i].name, numbers[i].type, numbers[i].help);
        evbuffer_add_printf(text, "writehead_%s %.15g\n", numbers[i].name, numbers[i].value);
    }
}

static void write_replies(struct evbuffer *text, const tally *t) {
    describe(text, "replies_total", "counter", "Replies by HTTP status and error code");
    for (problem kind = 0; kind < PROBLEM_COUNT; kind++) {
        const problem_info *info = problem_get_info(kind);
        evbuffer_add_printf(text,
                            "writehead_replies_total{status=\"%d\",code=\"%s\"} %" PRId64 "\n",
                            info->status, info->code, t->replies[kind]);
    }
}

static void write_histogram(struct evbuffer *text, const char *name, const char *help,
                            const histogram *h) {
    describe(text, name, "histogram", help);
    for (int i = 0; i < BUCKETS; i++)
        evbuffer_add_printf(text, "writehead_%s_bucket{le=\"%g\"} %" PRId64 "\n", name,
                            bucket_seconds[i], h->at_most[i]);
    evbuffer_add_printf(text, "writehead_%s_bucket{le=\"+Inf\"} %" PRId64 "\n", name, h->count);
    evbuffer_add_printf(text, "writehead_%s_sum %.15g\n", name, h->sum);
    evbuffer_add_printf(text, "writehead_%s_count %" PRId64 "\n", name, h->count);
}

void metrics_write(metrics *m, struct evbuffer *text) {
    tally t = *lock(m);
    unlock(m);
    write_numbers(text, &t);
    write_replies(text, &t);
    write_histogram(text, "time_to_first_token_seconds", "From a request to its first token",
                    &t.times[METRICS_FIRST_TOKEN]);
    write_histogram(text, "request_seconds", "From a request to its last token",
                    &t.times[METRICS_REQUEST]);
}
