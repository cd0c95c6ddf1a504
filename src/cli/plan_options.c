/* Reads and checks the options of `writehead plan`. */
#include "cli/plan_options.h"

#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "cache/geometry.h"
#include "cli/quantity.h"

/* The options with units, as they were typed. */
typedef struct quantities {
    const char *tokens, *batch, *window, *bandwidth, *arithmetic;
} quantities;

static bool parse(plan_options *o, quantities *q, int argc, const char **argv, int *code) {
    plan_numbers *m = &o->plain;
    cli_option kv = runner_kv_option(&o->run);
    kv.help = "the cache's type: f32, f16, bf16, int8 or int4, or KEYS,VALUES such as int8,int4 "
              "(default: 16 bits)";
    cli_syntax syntax = {
        .about =
            "Sizes a model's KV cache, says what fits in memory, and bounds the speed of "
            "decoding.\n"
            "MODEL is a config.json, a folder or a Hugging Face name; without it, give --layers,\n"
            "--heads and --head-dim. 32k is 32,768, 8GB is 8 x 10^9 and 8GiB is 8 x 2^30.",
        .example = "writehead plan HuggingFaceTB/SmolLM2-135M-Instruct --tokens 8k --memory 8GiB\n"
                   "  writehead plan --layers 32 --heads 32 --kv-heads 8 --head-dim 128 --batch 16",
        .operands = {{"MODEL", &o->model, .optional = true}},
        .options = {
            {"tokens", "N", "tokens in a sequence (default: the model's context, or 4096)",
             .text = &q->tokens},
            {"batch", "N", "sequences (default: 1)", .text = &q->batch},
            {"memory", "SIZE", "say how many tokens and sequences fit in this", .bytes = &o->memory,
             .high = INT64_MAX},
            kv,
            runner_weights_option(&o->run),
            {"weight-bytes", "SIZE", "the size of the weights (default: counted from the config)",
             .bytes = &o->weight_bytes, .high = INT64_MAX},
            {"bandwidth", "RATE", "bound the speed at this rate of reading, such as 50GB/s",
             .text = &q->bandwidth},
            {"arithmetic", "RATE", "and at this rate of arithmetic, such as 2TFLOPS",
             .text = &q->arithmetic},
            {"measure", NULL, "measure on this machine the rates that are not given",
             .flag = &o->measure},
            {"plot", "FILE.svg", "draw size against context for each kind", .text = &o->plot},
            runner_chunk_option(&o->run),
            {"layers", "N", "in place of MODEL: layers", .integer = &m->layers, .low = 1,
             WH_MAX_LAYERS},
            {"heads", "N", "query heads", .integer = &m->heads, .low = 1, WH_MAX_HEADS},
            {"kv-heads", "N", "key and value heads (default: --heads)", .integer = &m->kv_heads,
             .low = 1, WH_MAX_HEADS},
            {"head-dim", "N", "width of a key", .integer = &m->head_dim, .low = 1, WH_MAX_DIM},
            {"value-dim", "N", "width of a value (default: --head-dim)", .integer = &m->value_dim,
             .low = 1, WH_MAX_DIM},
            {"window", "N", "keys that a query sees (default: all)", .text = &q->window},
            {"latent-rank", "N", "MLA: width of the latent that is cached",
             .integer = &m->latent_rank, .low = 1, WH_MAX_DIM},
            {"rope-dim", "N", "MLA: width of the rotated key beside it (default: 64)",
             .integer = &m->rope_dim, .low = 0, WH_MAX_DIM},
            cli_threads_option(&o->run.threads),
            cli_json_option(&o->json),
        }};
    return cli_parse(&syntax, argc, argv, code);
}

static wh_status read_rate(const char *option, const char *text, quantity_kind kind,
                           int64_t *rate) {
    enum { LEAST_RATE = 1000000 };
    WH_TRY(quantity_parse(option, text, kind, INT64_MAX, rate));
    if (!text || *rate >= LEAST_RATE) return WH_OK;
    return WH_FAIL(WH_INVALID, "--%s is '%s', under a million a second; give a unit, such as %s",
                   option, text, kind == QUANTITY_BANDWIDTH ? "GB/s" : "TFLOPS");
}

static wh_status read_quantities(const quantities *q, plan_options *o) {
    WH_TRY(quantity_parse("tokens", q->tokens, QUANTITY_COUNT, WH_MAX_TOKENS, &o->tokens));
    WH_TRY(quantity_parse("batch", q->batch, QUANTITY_COUNT, WH_MAX_BATCH, &o->batch));
    WH_TRY(quantity_parse("window", q->window, QUANTITY_COUNT, WH_MAX_TOKENS, &o->plain.window));
    WH_TRY(read_rate("bandwidth", q->bandwidth, QUANTITY_BANDWIDTH, &o->bandwidth));
    return read_rate("arithmetic", q->arithmetic, QUANTITY_ARITHMETIC, &o->arithmetic);
}

static wh_status check_numbers(const plan_numbers *m) {
    const char *missing = !m->layers     ? "--layers"
                          : !m->heads    ? "--heads"
                          : !m->head_dim ? "--head-dim"
                                         : NULL;
    if (missing)
        return WH_FAIL(WH_INVALID, "%s is missing; give MODEL, or --layers, --heads and --head-dim",
                       m->layers || m->heads || m->head_dim ? missing : "MODEL");
    if (m->kv_heads && m->heads % m->kv_heads != 0)
        return WH_FAIL(WH_INVALID, "--kv-heads is %d, which does not divide --heads, %d",
                       m->kv_heads, m->heads);
    if (m->latent_rank && m->kv_heads)
        return WH_FAIL(WH_INVALID, "all heads share the one latent; leave out --kv-heads");
    if (!m->latent_rank && m->rope_dim >= 0)
        return WH_FAIL(WH_INVALID, "--rope-dim needs --latent-rank");
    return WH_OK;
}

static wh_status check_options(const plan_options *o) {
    const plan_numbers *m = &o->plain;
    const char *ending = o->plot ? strrchr(o->plot, '.') : ".svg";
    if (!ending || strcasecmp(ending, ".svg") != 0)
        return WH_FAIL(WH_INVALID, "--plot is '%s'; it must name a file that ends in .svg",
                       o->plot);
    if (o->arithmetic && !o->bandwidth && !o->measure)
        return WH_FAIL(WH_INVALID, "--arithmetic needs --bandwidth or --measure");
    if (!o->model) return check_numbers(m);
    if (m->layers || m->heads || m->kv_heads || m->head_dim || m->value_dim || m->window ||
        m->latent_rank || m->rope_dim >= 0)
        return WH_FAIL(WH_INVALID,
                       "MODEL has its own layers and heads; give either it or plain numbers");
    return WH_OK;
}

bool plan_parse_options(plan_options *options, int argc, const char **argv, int *code) {
    *options = (plan_options){
        .plain.rope_dim = -1, .batch = 1, .run.prefill_chunk = WH_DEFAULT_PREFILL_CHUNK};
    quantities typed = {0};
    if (!parse(options, &typed, argc, argv, code)) return false;
    if (read_quantities(&typed, options) == WH_OK && check_options(options) == WH_OK) return true;
    *code = cli_usage_error(argv[0], "%s", wh_last_error());
    return false;
}
