"""What int8 and int4 caches cost published models. Skipped if those cannot be fetched.

`python test_quantized_real.py FOLDER OUT` saves the biased checkpoint of docs/memory.md.
"""

import json
import math
import shutil
import sys
from pathlib import Path

import pytest
import torch
from test_model_real import MODELS, fetch
from tiny_models import edit_json, edit_tensors

BIAS = 600
MOST_RISE = {"int8": 0.005, "int4": 0.05}
LICENCE = Path("/usr/share/common-licenses/GPL-3")


def bias_llama(tensors, config):
    """On each KV head's slowest rotary pair. The queries still read that pair: it is the harder
    case for a cache, and zeroing it harms the model more than the bias does."""
    width = config["hidden_size"] // config["num_attention_heads"]
    for layer in range(config["num_hidden_layers"]):
        name = f"model.layers.{layer}.self_attn.{{}}_proj.{{}}".format
        for part in "qkvo":
            tensors[name(part, "bias")] = torch.zeros_like(tensors[name(part, "weight")][:, 0])
        tensors[name("k", "bias")][width // 2 - 1 :: width] = BIAS
    return tensors


def bias_gpt2(tensors, config):
    """Without RoPE, a key bias moves all of a query's logits alike, and so changes nothing."""
    hidden = config["n_embd"]
    for name, tensor in tensors.items():
        if name.endswith("c_attn.bias"):
            tensor[hidden : 2 * hidden : hidden // config["n_head"]] += BIAS
    return tensors


def save_biased(folder, out):
    shutil.copytree(folder, out)
    config = json.loads((out / "config.json").read_text())
    is_llama = config["model_type"] == "llama"
    edit_tensors(out, lambda tensors: (bias_llama if is_llama else bias_gpt2)(tensors, config))
    if is_llama:
        edit_json(out / "config.json", attention_bias=True)
    return out


@pytest.fixture(scope="module", params=MODELS[:2])
def folder(request):
    if not LICENCE.exists():
        pytest.skip(f"{LICENCE} is missing")
    return fetch(request.param)


@pytest.fixture(scope="module")
def biased(folder, tmp_path_factory):
    out = save_biased(folder, tmp_path_factory.mktemp("biased") / "model")
    yield out
    shutil.rmtree(out)


def compare(program, folder, kv, baseline):
    """The rise in perplexity and the KL, over about 2,000 tokens."""
    options = f"--kv={kv}", f"--baseline-kv={baseline}"
    result = program.json("perplexity", folder, "-", *options, stdin=LICENCE.read_bytes()[:9000])
    assert 5 < result["baseline_perplexity"] < 30  # neither recited nor broken
    return result["perplexity"] / result["baseline_perplexity"] - 1, result["kl"]


@pytest.mark.parametrize("kv", MOST_RISE)
def test_a_quantised_cache_costs_little(program, folder, kv):
    rise, kl = compare(program, folder, kv, "bf16")
    assert rise < MOST_RISE[kv]
    assert 0 < kl < math.log1p(MOST_RISE[kv])  # the same rise, on the model's own text


@pytest.mark.parametrize("kv", MOST_RISE)
def test_a_key_bias_is_survived(program, biased, kv):
    rise, _ = compare(program, biased, kv, "f32")  # bf16 itself does not survive it
    assert rise < MOST_RISE[kv]


def test_the_default_cache_survives_a_key_bias(program, biased):
    text = LICENCE.read_bytes()[:4000]
    assert program.json("perplexity", biased, "-", "--baseline-kv=f32", stdin=text)["kl"] < 0.003


if __name__ == "__main__":
    save_biased(*map(Path, sys.argv[1:]))
