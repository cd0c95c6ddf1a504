"""Running `writehead plan` on a config that a test makes up."""

import json

import pytest

# Llama 3 8B
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}

# Other families' keys, which transformers ignores in a Llama or a Mistral
STRAY_KEYS = [
    {"multi_query": True},
    {"multi_query_attention": False},
    {"multi_query_attention": True, "multi_query_group_num": 1},
    {"multi_query_group_num": 1},
    {"window_size": 4},
    {"n_inner": 2, "ffn_hidden_size": 2, "padded_vocab_size": 2},
    {"sliding_window_size": 4},
    {"attention_window_size": 4},
    {"num_local_experts": 8, "num_experts_per_tok": 2},
]


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


class Planner:
    def __init__(self, program, path):
        self.program, self.path = program, path

    def save(self, config):
        self.path.write_text(json.dumps(config, indent=2))
        return self.path

    def __call__(self, config, *options):
        return self.program.json("plan", self.save(config), *options)

    def text(self, config, *options):
        return self.program.run("plan", self.save(config), *options).stdout.decode()

    def failure(self, config, *options, code=1):
        return self.program.failure("plan", self.save(config), *options, code=code)


@pytest.fixture(name="plan")
def plan_fixture(program, tmp_path):
    return Planner(program, tmp_path / "config.json")


def cached_layers(result):
    """How many layers have each (kv_heads, head_dim, value_dim, window)."""
    counts = {}
    for group in result["layer_groups"]:
        if group["cache"] == "own":
            shape = (group["kv_heads"], group["head_dim"], group["value_dim"], group["window"])
            counts[shape] = counts.get(shape, 0) + group["layers"]
    return counts
