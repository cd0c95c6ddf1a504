"""What the program says about configs and weights that it cannot run, and the types it picks."""

import json

import pytest
import torch
from tiny_models import edit_json, edit_tensors, save_model


def refusal(program, folder):
    return program.failure("generate", folder, "--prompt", "hello")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, ["model_type", "mamba", "gpt2, ", "llama, "]),
        ({"model_type": None}, ["model_type is missing"]),
        ({"hidden_act": "relu"}, ["hidden_act", '"relu"']),
        ({"quantization_config": {"quant_method": "awq"}}, ["quantization_config", "awq"]),
        ({"sliding_window": 16}, ["sliding_window is 16"]),
        ({"is_causal": False}, ["is_causal is false"]),
        ({"rope_interleaved": True}, ["rope_interleaved"]),
        ({"add_cross_attention": True}, ["add_cross_attention"]),
        ({"scale_attn_weights": False}, ["scale_attn_weights"]),
        ({"scale_attn_by_inverse_layer_idx": True}, ["scale_attn_by_inverse_layer_idx"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["type", "dynamic"]),
        ({"rope_parameters": {"rope_type": "longrope"}}, ["rope_type", "longrope"]),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, ["rope_type is missing"]),
        ({"rope_scaling": {"type": "linear"}}, ["factor is missing"]),
        ({"rope_scaling": "linear"}, ["rope_scaling", "object"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads is 4", "num_attention_heads, 6"]),
        ({"num_key_value_heads": 0}, ["num_key_value_heads is 0"]),
        ({"num_attention_heads": None}, ["num_attention_heads is missing"]),
        ({"num_attention_heads": 10, "head_dim": None}, ["heads is 10", "hidden_size, 96"]),
        ({"head_dim": 15}, ["15", "even"]),
        ({"hidden_size": "96"}, ['hidden_size is "96"']),
        ({"hidden_size": 96.5}, ["hidden_size is 96.5"]),
        ({"num_hidden_layers": 2**40}, ["num_hidden_layers", "4096"]),
        ({"rms_norm_eps": -1e-5}, ["rms_norm_eps is -1e-5"]),
        ({"mlp_bias": "no"}, ["mlp_bias", "true or false"]),
    ],
    ids=str,
)
def test_a_bad_setting_is_named_before_the_weights_are_needed(program, llama, changes, words):
    edit_json(llama / "config.json", **changes)
    (llama / "model.safetensors").unlink()
    message = refusal(program, llama)
    assert all(word in message for word in ["config.json", *words]), message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_key_value_heads": 3}, ["k_proj.weight", "[32, 96]", "[48, 96]"]),
        ({"hidden_size": 6 << 21}, ["lm_head.weight", "[300, 12582912]"]),
        ({"intermediate_size": 1 << 23}, ["gate_proj.weight", "[8388608, 96]"]),
        ({"num_hidden_layers": 3}, ["model.layers.2."]),
        ({"num_hidden_layers": 1}, ["model.layers.1.", "implies none"]),
        ({"attention_bias": True}, ["q_proj.bias"]),
    ],
    ids=str,
)
def test_weights_that_contradict_the_config_are_named(program, llama, changes, words):
    edit_json(llama / "config.json", **changes)
    message = refusal(program, llama)
    assert all(word in message for word in words), message


def test_a_bias_that_the_config_denies_is_not_dropped(program, llama):
    name = "model.layers.1.self_attn.k_proj.bias"
    edit_tensors(llama, lambda tensors: tensors | {name: torch.ones(32)})
    assert name in refusal(program, llama)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_an_untied_model_needs_both_tables(program, llama, name):
    edit_tensors(llama, lambda tensors: {k: v for k, v in tensors.items() if k != name})
    assert name in refusal(program, llama)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(program, llama, file):
    (llama / file).unlink()
    assert file in refusal(program, llama)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_broken_json_gets_its_file_and_line(program, llama, file):
    (llama / file).write_text('{\n"a": 1,\n}')
    message = refusal(program, llama)
    assert file in message and "line 3" in message


def test_a_config_saved_on_windows_gives_the_same_tokens(program, llama):
    command = ["generate", llama, "--prompt=hello", "--max-tokens=4"]
    expected = program.json(*command)["logprobs"]
    for path in llama.glob("*config.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert program.json(*command)["logprobs"] == expected


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.0.self_attn.k_proj.weight"])
def test_weights_that_hold_nan_are_an_error_and_not_a_result(program, llama, name):
    def poison(tensors):
        tensors[name][7, 0] = torch.nan
        return tensors

    edit_tensors(llama, poison)
    assert "not a finite number" in refusal(program, llama)
    assert "not a finite number" in program.failure("perplexity", llama, "-", stdin=b"hello")


@pytest.mark.parametrize(
    ("stored", "declared", "options", "weights", "kv"),
    [
        (torch.float32, {"dtype": "bfloat16"}, [], "f32", "f32"),
        (torch.float16, {}, [], "f16", "f16"),
        (torch.bfloat16, {"dtype": "bfloat16"}, [], "bf16", "bf16"),
        (torch.bfloat16, {"dtype": "float32"}, [], "f32", "f32"),
        (torch.bfloat16, {"torch_dtype": "float32"}, [], "f32", "f32"),
        (torch.float32, {}, ["--weights=bf16"], "bf16", "f32"),
        (torch.float32, {}, ["--kv=f16"], "f32", "f16"),
    ],
    ids=str,
)
def test_precision_is_only_lowered_when_asked(
    program, tmp_path, stored, declared, options, weights, kv
):
    save_model(tmp_path, dtype=stored)
    edit_json(tmp_path / "config.json", remove=["dtype"], **declared)
    result = program.json("generate", tmp_path, "--prompt=a", "--max-tokens=1", *options)
    assert (result["weights"], result["kv"]) == (weights, kv)
