/* What the example under "CUDA" in docs/library.md takes as given. It is only compiled. */
void *stream = NULL;
wh_kv_shape shape = {0};
wh_cache *cache;
wh_tensor q = {0}, out = {0};
wh_kv kv = {0};
int keys = 0;
