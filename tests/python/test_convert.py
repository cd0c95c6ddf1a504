"""writehead convert: the checkpoints that it writes and its report, judged by transformers."""

import json
import shutil

import pytest
import torch
from conversions import (
    IDS,
    convert,
    disguise_as_gpt2,
    divergence,
    expand_to_mha,
    logits_of,
    orthogonal,
    prose,
    read_tensors,
)
from model_binding import assert_close
from tiny_models import (
    edit_json,
    edit_tensors,
    load_reference,
    load_tokenizer,
    reference_logits,
    save_model,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

QUICK = "--tokens", "768", "--context", "128"


def assert_same_tensors(first, second):
    expected, actual = read_tensors(first), read_tensors(second)
    assert expected.keys() == actual.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mean_pooling_undoes_repeated_heads(program, tmp_path, dtype):
    original = save_model(tmp_path / "gqa", "qwen2", dtype)
    expand_to_mha(shutil.copytree(original, tmp_path / "mha"), disguised=False)
    convert(program, tmp_path / "mha", tmp_path / "out", 2, "--method", "mean", *QUICK)
    assert_same_tensors(original, tmp_path / "out")


def test_mean_pooling_averages_neighbours(program, saved_llama, tmp_path):
    convert(program, saved_llama, tmp_path / "out", 1, "--method", "mean", *QUICK)
    pooled = read_tensors(tmp_path / "out")
    for name, tensor in read_tensors(saved_llama).items():
        if "k_proj" in name or "v_proj" in name:
            tensor = tensor.unflatten(0, (2, -1)).mean(0)
        torch.testing.assert_close(pooled[name], tensor)


def pair_up_gains(tensors):
    """Only with equal gains in each rotary pair is turning one a symmetry of Qwen3."""
    for name, tensor in tensors.items():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor[len(tensor) // 2 :] = tensor[: len(tensor) // 2]
    return tensors


@pytest.mark.parametrize(
    ("family", "settings", "kv_heads"),
    [
        ("llama", {}, 2),
        ("llama", {"num_key_value_heads": 3, "attention_bias": True}, 3),
        ("llama", {"num_key_value_heads": 1}, 3),
        ("mistral", {}, 2),
        ("qwen2", {}, 2),
        ("qwen3", {}, 2),
    ],
)
def test_calibration_undoes_shuffled_and_rotated_heads(
    program, tmp_path, family, settings, kv_heads
):
    source = save_model(tmp_path / "source", family, **settings)
    edit_tensors(source, pair_up_gains)
    expected = logits_of(source)
    expand_to_mha(source, disguised=True)
    report = convert(program, source, tmp_path / "out", kv_heads, *QUICK)
    assert (logits_of(tmp_path / "out") - expected).abs().max() < 2e-4
    assert report["perplexity_after"] == pytest.approx(report["perplexity_before"], rel=1e-4)
    assert not report["needs_uptraining"] and not report["quantising_is_better"]


def test_calibration_undoes_repeated_heads_with_any_gains(program, tmp_path):
    source = save_model(tmp_path / "source", "qwen3")
    expected = logits_of(source)
    expand_to_mha(source, disguised=False)
    convert(program, source, tmp_path / "out", 2, *QUICK)
    assert (logits_of(tmp_path / "out") - expected).abs().max() < 2e-4


def test_rotary_pairs_that_barely_turn_stand_in_for_each_other(program, tmp_path):
    source = save_model(tmp_path / "source", rope_theta=1e16)
    expected = logits_of(source)
    expand_to_mha(source, disguised=True)
    slow = [4, 5, 6, 7, 12, 13, 14, 15]
    mixtures = torch.eye(16).repeat(6, 1, 1)
    mixtures[:, torch.tensor(slow)[:, None], slow] = orthogonal(6, len(slow))

    def mix(name, tensor):
        if "q_proj" not in name and "k_proj" not in name:
            return tensor
        return (mixtures @ tensor.unflatten(0, (6, 16))).flatten(0, 1)

    edit_tensors(source, lambda tensors: {name: mix(name, t) for name, t in tensors.items()})
    convert(program, source, tmp_path / "out", 2, *QUICK)
    assert (logits_of(tmp_path / "out") - expected).abs().max() < 1e-3


def test_calibration_undoes_rotated_heads_of_gpt2(program, tmp_path):
    source = save_model(tmp_path / "source", "gpt_bigcode")
    expected = logits_of(source)
    disguise_as_gpt2(source)
    convert(program, source, tmp_path / "out", 1, *QUICK)
    assert (logits_of(tmp_path / "out") - expected).abs().max() < 2e-4


@pytest.mark.parametrize(("family", "kv_heads"), [("llama", 2), ("gpt2", 3)])
def test_the_same_count_changes_nothing(program, tmp_path, family, kv_heads):
    source, out = save_model(tmp_path / "source", family, torch.float16), tmp_path / "out"
    report = convert(program, source, out, kv_heads, *QUICK)
    assert_same_tensors(source, out)
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
    assert report["perplexity_after"] == report["perplexity_before"] and report["kl"] == 0


@pytest.mark.parametrize(
    ("family", "settings", "kv_heads"),
    [
        ("llama", {"num_key_value_heads": 3, "tie_word_embeddings": True}, 2),
        ("mistral", {"num_key_value_heads": 6}, 3),
        ("qwen2", {"shard": "100KB"}, 1),
        ("qwen3", {}, 1),
        ("gemma", {"num_key_value_heads": 2}, 1),
        ("starcoder2", {}, 1),
        ("gpt2", {}, 1),
        ("gpt_bigcode", {"multi_query": False}, 1),
    ],
)
def test_transformers_loads_the_result_which_beats_mean_pooling(
    program, engine, tmp_path, family, settings, kv_heads
):
    source = save_model(tmp_path / "source", family, **settings)
    original, divergences = logits_of(source), {}
    for method in "mean", "calibrated":
        out = tmp_path / method
        convert(program, source, out, kv_heads, "--method", method, "--context", "128")
        model, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
        assert not any(info.values()) and model.config.num_key_value_heads == kv_heads
        logits = reference_logits(model.eval(), IDS)
        assert_close(engine, out, IDS, logits)
        divergences[method] = divergence(original, logits)
    assert divergences["calibrated"] < 0.9 * divergences["mean"]


def test_gpt2_as_it_was_published_becomes_gpt_bigcode(program, tmp_path):
    source = save_model(tmp_path / "source", "gpt2")
    convert(program, source, tmp_path / "expected", 1, "--method", "mean", *QUICK)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 8, 8), "h.1.attn.bias": torch.ones(8, 8).bool()}
    edit_tensors(source, lambda old: masks | {n.split(".", 1)[1]: t for n, t in old.items()})
    convert(program, source, tmp_path / "out", 1, "--method", "mean", *QUICK)
    assert_same_tensors(tmp_path / "expected", tmp_path / "out")


def test_gpt2s_tokenizer_keeps_its_special_tokens(program, tmp_path):
    source, out = save_model(tmp_path / "source", "gpt2"), tmp_path / "out"
    load_tokenizer(source).model.save(str(source))
    (source / "tokenizer_config.json").write_text('{"model_max_length": 77}')
    convert(program, source, out, 1, "--method", "mean", *QUICK)
    expected, actual = (AutoTokenizer.from_pretrained(folder) for folder in (source, out))
    assert actual.special_tokens_map == expected.special_tokens_map != {}
    assert actual.model_max_length == 77


def test_types_settings_and_other_files_are_kept(program, tmp_path):
    source, out = save_model(tmp_path / "source", dtype=torch.bfloat16), tmp_path / "out"
    edit_json(source / "config.json", note="größe", third=1 / 3, rms_norm_eps=1e-5)
    (source / "chat_template.jinja").write_bytes(b"{{ messages }}\r\n")
    (source / "merges.txt").write_bytes(b"")
    before = {path.name: path.read_bytes() for path in source.iterdir()}
    convert(program, source, out, 1, *QUICK)

    assert {path.name: path.read_bytes() for path in source.iterdir()} == before
    after = {path.name: path.read_bytes() for path in out.iterdir()}
    assert after.keys() == before.keys()
    assert {n for n in after if after[n] != before[n]} == {"config.json", "model.safetensors"}
    config = json.loads(before["config.json"]) | {"num_key_value_heads": 1}
    assert json.loads(after["config.json"]) == config
    assert {tensor.dtype for tensor in read_tensors(out).values()} == {torch.bfloat16}
    assert int.from_bytes(after["model.safetensors"][:8], "little") % 8 == 0


def test_the_result_does_not_depend_on_the_threads(program, tmp_path):
    source = save_model(tmp_path / "source", hidden_size=240, num_hidden_layers=1)
    for threads in "1", "3":
        convert(program, source, tmp_path / threads, 1, "--threads", threads, *QUICK)
    assert_same_tensors(tmp_path / "1", tmp_path / "3")


def test_dead_heads_are_converted(program, llama, tmp_path):
    def silence(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"].zero_()
        tensors["model.layers.0.self_attn.q_proj.weight"].zero_()
        tensors["model.layers.1.self_attn.k_proj.weight"][:16].zero_()
        return tensors

    edit_tensors(llama, silence)
    convert(program, llama, tmp_path / "out", 1, *QUICK)
    assert logits_of(tmp_path / "out").isfinite().all()


@pytest.mark.parametrize("size", [0, 1e-6])
def test_a_dead_key_does_not_become_the_shared_one(program, tmp_path, size):
    """Head 0 has no query, so its key changes no logit. Its value is the most central."""
    settings = {"num_key_value_heads": 6, "num_hidden_layers": 1}
    source, losses = save_model(tmp_path / "source", dtype=torch.float16, **settings), []
    for factor in 1, size:

        def edit(tensors, factor=factor):
            q, k, v = (tensors[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv")
            q[:16] = 0
            k[:16] *= factor
            if factor == 1:
                v[16:] = v[:16].repeat(5, 1) + 0.1 * v[16:]
            return tensors

        edit_tensors(source, edit)
        losses.append(convert(program, source, tmp_path / str(factor), 1, *QUICK)["kl"])
    assert losses[1] < 1.1 * losses[0]


# ---- The report ----


def test_the_report_agrees_with_transformers(program, saved_llama, tmp_path):
    text = prose(200, seed=1)
    (tmp_path / "text").write_text(text)
    out = tmp_path / "out"
    report = convert(program, saved_llama, out, 1, "--evaluation", tmp_path / "text")
    ids = load_tokenizer(out).encode(text).ids
    before, after = (reference_logits(load_reference(f), ids)[:-1] for f in (saved_llama, out))
    for key, logits in ("perplexity_before", before), ("perplexity_after", after):
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]))
        assert report[key] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert report["kl"] == pytest.approx(divergence(before, after), rel=1e-3)
    assert report["tokens"] == len(ids) - 1
    assert report["bytes_per_token_before"] == 2 * report["bytes_per_token_after"] == 512

    options = "--kv", "int4", "--baseline-kv", "f32"
    quantised = program.json("perplexity", saved_llama, tmp_path / "text", *options)
    assert report["original"]["int4"]["kl"] == pytest.approx(quantised["kl"])


def test_the_report_says_what_to_do(program, saved_llama, tmp_path):
    result = program.run("convert", saved_llama, tmp_path / "out", "--kv-heads", "1", *QUICK)
    report = result.stdout.decode()
    assert "Calibrated on 768 tokens sampled from the original" in report
    assert "Quantising is the better choice:\n  the original with --kv int8" in report
    assert "needs uptraining before use" in report


def test_the_reports_text_is_not_calibrated_on(program, saved_llama, tmp_path):
    reports = []
    for name, ending in ("first", "abc " * 100), ("second", "xyz " * 100):
        (tmp_path / "text").write_text("the same start " * 80 + ending)
        options = "--calibration", tmp_path / "text", "--tokens", "1500"
        reports.append(convert(program, saved_llama, tmp_path / name, 1, *options))
    assert_same_tensors(tmp_path / "first", tmp_path / "second")
    assert reports[0]["perplexity_before"] != reports[1]["perplexity_before"]
    assert reports[0]["calibration_file_tokens"] == 1200
    assert reports[0]["calibration_sampled_tokens"] == 512
