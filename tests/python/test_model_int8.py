"""Whole models with int8 weights."""

import pytest
import torch
from model_binding import F32, INT8, Model, our_logits, random_ids
from test_model_real import MODELS, fetch
from test_quantized_real import LICENCE
from tiny_models import VOCABULARY, edit_tensors, load_reference, reference_logits, save_model


def row_errors(engine, folder):
    ids = random_ids(70)
    expected = reference_logits(load_reference(folder), ids)
    logits = our_logits(engine, folder, ids, VOCABULARY, INT8, kv=F32)
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("family", ["gpt2", "falcon", "gemma3_text", "deepseek_v3"])
def test_logits_are_close_to_those_of_transformers(engine, tmp_path, family):
    """The median, since a row may choose another expert."""
    assert 1e-3 < row_errors(engine, save_model(tmp_path, family)).median() < 0.08


def test_outlier_channels_cost_little_more(engine, llama):
    def plant(tensors):
        """Two channels of every norm's output grow 500 times, and the model's function stays."""
        for name, tensor in tensors.items():
            if "norm" in name:
                tensor[[3, 70]] *= 500
            elif name.split(".")[-2] in {
                "q_proj",
                "k_proj",
                "v_proj",
                "gate_proj",
                "up_proj",
                "lm_head",
            }:
                tensor[:, [3, 70]] /= 500
        return tensors

    plain = row_errors(engine, llama).median()
    edit_tensors(llama, plant)
    assert row_errors(engine, llama).median() < 1.6 * plain


def test_the_batch_the_chunks_and_the_threads_change_no_bit(engine, saved_llama):
    ids, other = random_ids(50), random_ids(31)
    with Model(engine, saved_llama, 256, INT8) as model:
        whole = model.forward([model.sequence()], [ids], threads=1)
        mine = model.sequence()
        first = model.forward([model.sequence(), mine], [other, ids[:49]], threads=3)
        last = model.forward([mine], [ids[49:]], threads=2)
    assert torch.equal(whole, torch.cat([first[len(other) :], last]))


@pytest.mark.parametrize("model", MODELS[:2])
def test_a_published_model_loses_under_one_percent_of_perplexity(program, model):
    if not LICENCE.exists():
        pytest.skip(f"{LICENCE} is missing")
    command, text = ("perplexity", fetch(model), "-"), LICENCE.read_bytes()[:4000]
    exact = program.json(*command, stdin=text)["perplexity"]
    rounded = program.json(*command, "--weights=int8", stdin=text)["perplexity"]
    assert 0 < abs(rounded / exact - 1) < 0.01
