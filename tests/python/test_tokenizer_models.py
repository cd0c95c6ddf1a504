"""Published tokenizers give the ids and the text that `tokenizers` gives."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizer_support import Pair, TokenizerError, varied_texts

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "distilbert/distilgpt2"]


@pytest.fixture(scope="module", params=MODELS)
def pair(engine, request):
    try:
        path = hf_hub_download(request.param, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"cannot download the tokenizer of {request.param}: {error}")
    return Pair(engine, Path(path))


def test_varied_texts_get_the_same_ids(pair):
    pair.assert_same_ids(varied_texts(5000, seed=1))


def test_prose_and_code_get_the_same_ids(pair):
    root = Path(__file__).resolve().parents[2]
    files = [root / "LICENSE", *sorted(root.glob("include/writehead/*.h"))]
    pair.assert_same_ids([file.read_text(encoding="utf-8") for file in files])


def test_long_runs_get_the_same_ids(pair):
    word = "".join(random.Random(2).choices("etaoinshr", k=50_000))
    pair.assert_same_ids(
        [word, *(unit * 20_001 + "x" for unit in ["a", " ", "\n", "=", "7", "漢"])]
    )


def test_every_token_decodes_to_the_same_text(pair):
    pair.assert_same_text(list(range(pair.oracle.get_vocab_size())))


def test_broken_characters_decode_to_the_same_replacements(pair):
    rng = random.Random(3)
    tokens = range(pair.oracle.get_vocab_size())
    partial = [token for token in tokens if "\ufffd" in pair.oracle.decode([token])]
    for _ in range(3000):
        pools = rng.choices([partial, tokens], weights=[6, 1], k=rng.randint(1, 8))
        pair.assert_same_text([rng.choice(pool) for pool in pools])


def test_threads_share_a_tokenizer(pair):
    texts = ["".join(varied_texts(200, seed)) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(pair.ours.encode, texts)) == [pair.oracle.encode(t).ids for t in texts]


def test_text_in_another_encoding_is_refused_with_its_offset(pair):
    with pytest.raises(TokenizerError, match="0xE9 at byte offset 3"):
        pair.ours.encode("café au lait".encode("latin-1"))
