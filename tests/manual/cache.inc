/* What the examples under "Cache" in docs/library.md take as given. */
enum { count = 100 };
static int32_t ids[count];
static float rows[count * 3 * 64];
wh_tensor k[30], v[30];
for (int layer = 0; layer < 30; layer++) k[layer] = v[layer] = (wh_tensor){rows};

// Before wh_snapshot_save
const char *identity = "a model";
wh_prefix_find(cache, &prompt, &sequence);
