"""The default cache of a model whose keys have a large bias, as Qwen2's have."""

import pytest
import torch
from mock_hub import REPO
from model_binding import DEFAULT, F32, our_logits, random_ids
from tiny_models import VOCABULARY, edit_json, edit_tensors, save_model

TEXT = "Keys and values, shared by every head. " * 5
K = "model.layers.1.self_attn.k_proj.bias"
LAST = slice(-1, None)


def save_biased(folder, size, family="qwen2", name=K, where=LAST, dtype=torch.bfloat16, **settings):
    def add_bias(tensors):
        tensors[name][where] = size
        return tensors

    edit_tensors(save_model(folder, family, dtype, **settings), add_bias)
    return folder


def generate(program, folder, *options):
    return program.json("generate", folder, "--prompt", TEXT, "--max-tokens=3", *options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("bias", [30, 60, 250, 500, -600, 4000, 60_000])
def test_the_default_stays_near_f32(program, tmp_path, bias, dtype):
    """In every layer, on the channel that RoPE turns fastest: the hardest case."""

    def add_bias(tensors):
        for layer in 0, 1:
            tensors[f"model.layers.{layer}.self_attn.k_proj.bias"][0] = bias
        return tensors

    edit_tensors(save_model(tmp_path, "qwen2", dtype), add_bias)
    options = "-", "--weights=f32", "--baseline-kv=f32"
    result = program.json("perplexity", tmp_path, *options, stdin=TEXT.encode())
    assert result["kl"] < 0.003
    assert (result["kl"] == 0) == (bias == 60_000)


def test_the_c_interface_has_the_same_default(engine, tmp_path):
    folder, ids = save_biased(tmp_path, 600), random_ids(100)
    ours, exact = (
        our_logits(engine, folder, ids, VOCABULARY, DEFAULT, kv=kv) for kv in (DEFAULT, F32)
    )
    divergence = (exact.softmax(-1) * (exact.log_softmax(-1) - ours.log_softmax(-1))).sum(-1)
    assert divergence.mean() < 0.003


GPT2 = {"family": "gpt2", "name": "transformer.h.0.attn.c_attn.bias"}  # 72 each of q, k and v
FALCON = {  # for each of two KV heads: three queries, a key and a value of 16
    "family": "falcon",
    "name": "transformer.h.1.self_attention.query_key_value.bias",
    "new_decoder_architecture": True,
    "num_kv_heads": 2,
    "bias": True,
}
MLA = {"family": "deepseek_v3", "name": K.replace("k_proj", "kv_a_proj_with_mqa")}


@pytest.mark.parametrize(
    ("size", "settings", "kv"),
    [
        (30, {}, "bf16"),
        (30, {"where": slice(16)}, "f32,bf16"),
        (100_000, {}, "f32"),
        (200, {"dtype": torch.float16}, "f16"),
        (3000, {"dtype": torch.float16}, "f32,f16"),
        (600, {"dtype": torch.float32}, "f32"),
        (600, {"name": K.replace("k_", "v_")}, "bf16"),
        (600, GPT2 | {"where": 71}, "bf16"),
        (600, GPT2 | {"where": 143}, "f32,bf16"),
        (600, FALCON | {"where": 80 + 47}, "bf16"),
        (600, FALCON | {"where": 80 + 48}, "f32,bf16"),
        (600, MLA | {"attention_bias": True}, "f32"),
    ],
    ids=str,
)
def test_only_a_large_bias_of_the_keys_widens_them(program, tmp_path, size, settings, kv):
    assert generate(program, save_biased(tmp_path, size, **settings))["kv"] == kv
    if settings.get("dtype") != torch.float32:  # which is planned in 16 bits
        assert program.json("plan", tmp_path)["kv"] == kv


def test_plan_downloads_no_weights_to_find_the_bias(program, hub, tmp_path):
    hub.publish(save_biased(tmp_path / "model", 600))
    before = program.json("plan", REPO)
    assert before["kv"] == "bf16" and "f32 keys" in before["notes"][0]
    assert [r.path.split("/")[-1] for r in hub.downloads()] == ["config.json"]
    generate(program, REPO)
    assert program.json("plan", REPO)["kv"] == "f32,bf16"


def test_plan_warns_only_once_of_an_f32_cache(program, hub, tmp_path):
    edit_json(save_biased(tmp_path / "model", 600) / "config.json", remove=["dtype"])
    hub.publish(tmp_path / "model")
    assert len(program.json("plan", REPO)["notes"]) == 1


def test_a_snapshot_with_16_bit_keys_is_still_used(program, tmp_path):
    folder, snapshot = save_biased(tmp_path / "model", 600), f"--snapshot={tmp_path / 'prompt.kv'}"
    first = generate(program, folder, snapshot, "--kv=bf16")
    second = generate(program, folder, snapshot)
    assert (second["kv"], second["logprobs"]) == ("bf16", first["logprobs"])
    assert second["reused_tokens"] == len(TEXT) - 1
    assert b"delete the snapshot" in program.run("generate", folder, "--prompt=K", snapshot).stderr


def test_an_engine_with_the_default_cache_renews_such_a_snapshot(program, tmp_path):
    folder, snapshot = save_biased(tmp_path / "model", 600), f"--snapshot={tmp_path / 'prompt.kv'}"
    generate(program, folder, snapshot, "--kv=bf16")
    other = save_biased(tmp_path / "other", 700)
    assert "another model" in program.failure("generate", other, "--prompt=K", snapshot)
    assert generate(program, folder, snapshot, "--kv=f32,bf16")["reused_tokens"] == 0
    again = generate(program, folder, snapshot)
    assert (again["kv"], again["reused_tokens"]) == ("f32,bf16", len(TEXT) - 1)
