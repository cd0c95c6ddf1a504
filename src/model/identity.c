/* Hashes a model's content. Names and dates would change with a copy, and may not with an edit. */
#include "model/identity.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/memory.h"
#include "base/parallel.h"
#include "base/sizes.h"

enum { BLOCK_BYTES = 4 << 20 };

wh_status wh_hash_config(const wh_config *config, uint64_t *hash) {
    char *text = json_dumps(config->object, JSON_COMPACT | JSON_SORT_KEYS);
    if (!text) return WH_FAIL(WH_NO_MEMORY, "out of memory for a copy of %s", config->path);
    *hash = wh_hash(text, strlen(text), 0);
    free(text);
    return WH_OK;
}

typedef struct hashing {
    const wh_mapped_file *file;
    uint64_t *hashes; /* [blocks] */
} hashing;

static void hash_block(void *context, int64_t block, int worker) {
    (void)worker;
    const hashing *h = context;
    const char *data = h->file->data + block * BLOCK_BYTES;
    size_t bytes = wh_min(BLOCK_BYTES, (int64_t)h->file->bytes - block * BLOCK_BYTES);
    h->hashes[block] = wh_hash(data, bytes, 0);
    wh_safetensors_evict(data, bytes);
}

wh_status wh_hash_weights(const wh_safetensors *store, int threads, uint64_t *hash) {
    *hash = 0;
    const wh_mapped_file *file;
    for (int shard = 0; (file = wh_safetensors_file(store, shard)); shard++) {
        int64_t blocks = wh_ceil_div((int64_t)file->bytes, BLOCK_BYTES);
        hashing h = {file, wh_calloc(blocks, sizeof *h.hashes, "the weights' hashes")};
        if (!h.hashes) return WH_NO_MEMORY;
        wh_parallel_for(threads, blocks, hash_block, &h);
        *hash = wh_hash(h.hashes, blocks * sizeof *h.hashes, *hash);
        free(h.hashes);
    }
    return WH_OK;
}
