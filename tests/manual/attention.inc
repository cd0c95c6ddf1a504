/* What the examples under "Attention" in docs/library.md take as given. */
static uint16_t q_data[4 * 32 * 128], k_data[4096 * 8 * 128], v_data[4096 * 8 * 128];
static float out_data[4 * 32 * 128];

// Before wh_pages_write
int32_t page_ids[4096 / 16], positions[] = {4095};
for (int i = 0; i < 4096 / 16; i++) page_ids[i] = i;
wh_page_table tables[] = {{page_ids, 4096 / 16}};
wh_tensor new_k = kv.k, new_v = kv.v;

// Before wh_row_pages
void *pool = calloc(1000 * 2 * 8 * 16 * 128, sizeof(uint16_t));

// Before wh_plan_create
int layers = 2;
wh_cache *cache;
wh_sequence *sequences[1];
wh_new_tokens earlier = {.tokens = 4095, .k = kv.k, .v = kv.v}, new_tokens[2];
wh_cache_create(&(wh_cache_desc){.layers = 2, .shape = pages.shape, .max_tokens = 4096}, &cache);
wh_sequence_create(cache, sequences);
for (int layer = 0; layer < layers; layer++) {
    wh_cache_append(sequences, layer, &earlier);
    new_tokens[layer] = (wh_new_tokens){.tokens = 1, .k = kv.k, .v = kv.v};
}

// Before wh_merge
enum { queries = 4, heads = 32, value_dim = 128 };
static float a[queries * heads * value_dim], a_lse[queries * heads];
static float b[queries * heads * value_dim], b_lse[queries * heads];
wh_attention_desc first_desc = desc, second_desc = desc;
wh_kv first_kv = kv, second_kv = kv;

// Before wh_attention_backward
desc.keys = 64;
float lse[queries * heads];
wh_tensor d_out = {a}, d_q = {b};
wh_tensor d_k = {calloc(64 * 8 * 128, sizeof(float))}, d_v = {calloc(64 * 8 * 128, sizeof(float))};
