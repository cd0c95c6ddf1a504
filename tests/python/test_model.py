"""Logits of small random checkpoints, against transformers."""

import pytest
import torch
from model_binding import DEFAULT, assert_matches, our_logits, random_ids
from tiny_models import (
    SIZES,
    VOCABULARY,
    edit_json,
    edit_tensors,
    load_reference,
    misalign,
    reference_logits,
    save_model,
)

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"num_key_value_heads": 2},
        {"num_key_value_heads": 1},
        {"num_key_value_heads": 6},
        {"tie_word_embeddings": True},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"head_dim": 40},
        {"rms_norm_eps": 0.01},
        {"hidden_act": "gelu_pytorch_tanh"},
        {"num_hidden_layers": 1},
        {"shard": "100KB"},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16},
        {"family": "gpt2"},
        {"family": "gpt2", "tie_word_embeddings": False},
        {"family": "gpt2", "n_inner": 50, "layer_norm_epsilon": 0.01},
        {"family": "gpt2", "activation_function": "gelu_fast", "reorder_and_upcast_attn": True},
        {"family": "gpt2", "dtype": torch.bfloat16, "shard": "100KB"},
    ],
    ids=str,
)
def test_logits_match_through_prefill_and_decode(engine, tmp_path, settings):
    assert_matches(engine, save_model(tmp_path, **settings))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, torch.bfloat16) for family in SIZES),
        *((f, torch.float16) for f in ("llama", "gpt2", "falcon")),
    ],
    ids=str,
)
def test_16_bit_error_is_no_more_than_that_of_transformers(engine, tmp_path, family, dtype):
    folder, ids = save_model(tmp_path, family, dtype), random_ids(130)
    exact = reference_logits(load_reference(folder), ids)
    theirs = reference_logits(load_reference(folder, dtype), ids)
    ours = our_logits(engine, folder, ids, VOCABULARY, DEFAULT)
    assert 1e-5 * exact.norm() < (ours - exact).norm() <= (theirs - exact).norm()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unaligned_tensors_give_the_same_logits(engine, tmp_path, family, dtype):
    reference = load_reference(save_model(tmp_path / "aligned", family, dtype))
    folder = save_model(tmp_path / "odd", family, dtype)
    misalign(folder / "model.safetensors")
    assert_matches(engine, folder, reference=reference)


@pytest.mark.parametrize(
    ("rope", "tokens"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}, 600),
        ({"rope_theta": 500000, "rope_scaling": None}, 600),
        ({}, 600),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, 600),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.5}, "rope_theta": 1e6}, 600),
        ({"rope_scaling": LLAMA3, "rope_theta": 500000.0}, 8300),
        ({"rope_parameters": LLAMA3 | {"rope_theta": 500000.0}}, 600),
        ({"rope_scaling": LLAMA3, "original_max_position_embeddings": 256}, 600),
    ],
    ids=str,
)
def test_rope_settings_in_every_spelling_hold_at_long_positions(engine, tmp_path, rope, tokens):
    folder = save_model(tmp_path, num_attention_heads=2, max_position_embeddings=16384)
    edit_json(folder / "config.json", remove=["rope_parameters"], **rope)
    assert_matches(engine, folder, tokens)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", ["num_key_value_heads", "head_dim", "max_position_embeddings", "hidden_act"]),
        ("llama", ["rms_norm_eps", "attention_bias", "mlp_bias", "tie_word_embeddings", "dtype"]),
        ("gpt2", ["n_inner", "activation_function", "layer_norm_epsilon", "tie_word_embeddings"]),
    ],
)
def test_absent_settings_get_the_defaults_of_transformers(engine, tmp_path, family, keys):
    settings = {"num_key_value_heads": 6} if family == "llama" else {}
    folder = save_model(tmp_path, family, **settings)
    edit_json(folder / "config.json", remove=keys)
    assert_matches(engine, folder)


def test_a_disabled_window_is_not_applied(engine, tmp_path):
    reference = load_reference(save_model(tmp_path))
    edit_json(tmp_path / "config.json", sliding_window=4, use_sliding_window=False)
    assert_matches(engine, tmp_path, reference=reference)


@pytest.mark.parametrize(("family", "prefix"), [("gpt2", "transformer."), ("llama", "model.")])
def test_tensor_names_may_lack_the_prefix(engine, tmp_path, family, prefix):
    folder = save_model(tmp_path, family, tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: {k.removeprefix(prefix): v for k, v in tensors.items()})
    assert_matches(engine, folder)


@pytest.mark.parametrize("stored", ["head alone", "equal copies", "different tables"])
def test_a_tied_checkpoint_may_hold_either_table_or_both(engine, program, tmp_path, stored):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if stored == "head alone":
            del tensors["model.embed_tokens.weight"]
        if stored == "different tables":
            tensors["lm_head.weight"][-1] += 1
        return tensors

    def weight_bytes():
        return program.json("generate", tmp_path, "--prompt=a", "--max-tokens=1")["weight_bytes"]

    save_model(tmp_path, tie_word_embeddings=True)
    one_table = weight_bytes()
    edit_tensors(tmp_path, add_head)
    assert_matches(engine, tmp_path)
    assert (weight_bytes() > one_table) == (stored == "different tables")
