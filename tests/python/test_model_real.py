"""Published checkpoints, against transformers. They are skipped if they cannot be fetched."""

import math
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from model_binding import our_logits
from tiny_models import load_reference, reference_logits
from transformers import AutoTokenizer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2"]
FILES = ["generation_config.json", "tokenizer.json", "model.safetensors", "config.json"]
F32 = ["--weights=f32", "--kv=f32"]
TEXT = (
    "A lighthouse keeper in 1887 had three jobs: trim the wick, wind the clockwork and write down "
    "the weather. Her log for that winter has 214 entries.\n\n"
    '"Fog again," says one; another, in a naïve hand, says only "ships: 0". The café on the quay '
    "still keeps a copy, and visitors who ask for it are told that"
)


def fetch(model):
    try:
        paths = [hf_hub_download(model, file) for file in FILES]
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"{model} cannot be fetched: {type(error).__name__}")
    return Path(paths[-1]).parent


@pytest.fixture(scope="module", params=MODELS)
def folder(request):
    return fetch(request.param)


@pytest.fixture(scope="module")
def reference(folder):
    return load_reference(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def test_logits_are_within_a_thousandth(engine, folder, reference, tokenizer):
    ids = tokenizer.encode(TEXT)
    ours = our_logits(engine, folder, ids, reference.config.vocab_size)
    assert (ours - reference_logits(reference, ids)).abs().max() < 1e-3


def test_greedy_ids_and_text_are_the_same(program, folder, reference, tokenizer):
    prompt = tokenizer(TEXT, return_tensors="pt")
    count = prompt.input_ids.shape[1]
    expected = reference.generate(**prompt, max_new_tokens=24, do_sample=False)[0].tolist()
    result = program.json("generate", folder, "--prompt", TEXT, "--max-tokens=24", *F32)
    assert (result["prompt_tokens"], result["tokens"]) == (expected[:count], expected[count:])
    assert result["text"] == tokenizer.decode(expected[count:], skip_special_tokens=True)


def test_perplexity_is_the_same(program, folder, reference, tokenizer):
    ids = torch.tensor([tokenizer.encode(TEXT)])
    with torch.no_grad():
        expected = math.exp(reference(ids, labels=ids).loss)
    for options, tolerance in [(F32, 1e-4), (["--weights=bf16", "--kv=bf16"], 0.03)]:
        result = program.json("perplexity", folder, "-", *options, stdin=TEXT.encode())
        assert result["perplexity"] == pytest.approx(expected, rel=tolerance)


def test_peak_memory_is_little_more_than_weights_and_cache(program, folder, reference):
    command = ["generate", folder, "--prompt", TEXT * 8, "--max-tokens=8", "--ignore-eos"]
    result = program.json(*command)
    element = 4 if result["weights"] == "f32" else 2
    weights = element * reference.num_parameters()
    assert result["weight_bytes"] == pytest.approx(weights, rel=0.01)
    assert program.peak_bytes(*command) < 1.15 * (weights + result["cache_bytes"]) + 100e6
