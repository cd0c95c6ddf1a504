"""Tokenizers in the style of Llama 2, Mistral and Gemma give what `tokenizers` gives."""

import io
import itertools
import random
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
from tiny_models import edit_json
from tokenizer_support import (
    PREPEND,
    UNDO_SPACES,
    Pair,
    Tokenizer,
    TokenizerError,
    added,
    byte_level,
    chain,
    decoding,
    metaspace,
    normalizing,
    replace,
    save,
    sentencepiece_style,
    split,
    strip,
    varied_texts,
)

SCHEMES = ["always", "first", "never"]
EXTRA = ["<s>", "</s>", " ", "▁", " the", "<0x41>", "<unk>"]
OLDER_METASPACE = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
CONVERTER = Path(__file__).resolve().parents[2] / "examples/convert_tokenizer.py"


@pytest.fixture
def make_pair(engine, tmp_path):
    def make(model=(), **parts):
        file = sentencepiece_style()
        return Pair(engine, save(tmp_path, file | parts | {"model": file["model"] | dict(model)}))

    return make


@pytest.mark.parametrize("normalized", [[], ["normalized"]], ids=["raw", "normalized"])
@pytest.mark.parametrize(
    "normalizer",
    [
        normalizing(PREPEND, replace(" ", "▁")),
        replace(" ", "▁"),
        normalizing(replace("aa", ""), {"type": "NFC"}, PREPEND, replace("é", "e ")),
    ],
    ids=["llama", "gemma", "mixed"],
)
def test_normalizers(make_pair, normalizer, normalized):
    tokens = [added(text, *normalized) for text in ["<s>", "</s>", "\n\n", "▁▁▁", "a b"]]
    pair = make_pair(normalizer=normalizer, added_tokens=tokens)
    pair.assert_same_ids(varied_texts(1000, seed=1, extra=EXTRA))
    pair.assert_same_text(sorted(pair.oracle.get_added_tokens_decoder()))


@pytest.mark.parametrize(
    "stage",
    [
        *itertools.starmap(metaspace, itertools.product(SCHEMES, [False, True])),
        OLDER_METASPACE,
        metaspace("always", True, "."),
        chain({"type": "Digits", "individual_digits": True}, metaspace("first")),
        chain(split("a", "Removed"), metaspace("first", True)),
        chain(byte_level(), metaspace("first")),
        chain(metaspace("always", True, "_"), metaspace("first")),
        split(" ", "MergedWithPrevious", kind="String"),
    ],
    ids=ascii,
)
def test_pre_tokenizers(make_pair, stage):
    tokens = [added("<s>", "special"), added("</s>", "normalized", "lstrip")]
    pair = make_pair(normalizer=None, pre_tokenizer=stage, added_tokens=tokens)
    pair.assert_same_ids(varied_texts(600, seed=2, extra=EXTRA))


@pytest.mark.parametrize(("unknown", "fuse"), [(None, False), ("<unk>", False), ("<unk>", True)])
@pytest.mark.parametrize("byte_fallback", [False, True])
def test_characters_that_the_bytes_cannot_spell(make_pair, byte_fallback, unknown, fuse):
    model = sentencepiece_style()["model"]
    vocab = {t: i for t, i in model["vocab"].items() if t not in ("<0xE2>", "<0x83>")}
    vocab |= {"<0xF0><0x9F>": 5000, "<unk>a": 5001, "a<0xC2>": 5002}
    merges = [["<0xF0>", "<0x9F>"], ["<unk>", "a"], ["a", "<0xC2>"], *model["merges"]]
    settings = {"byte_fallback": byte_fallback, "unk_token": unknown, "fuse_unk": fuse}
    pair = make_pair({"vocab": vocab, "merges": merges} | settings)
    pair.assert_same_ids(varied_texts(1000, seed=3, extra=["a"]))


def test_long_unsplit_texts(make_pair):
    runs = [unit * 30_001 for unit in ["a", " ", "😀", " the"]]
    make_pair().assert_same_ids(["".join(varied_texts(3000, seed=4)).replace("<", ""), *runs])


def test_normalizers_that_multiply_the_text_are_stopped(make_pair):
    pair = make_pair(normalizer=normalizing(*[replace("a", "a" * 15)] * 4))
    with pytest.raises(TokenizerError, match="over 16 times as long"):
        pair.ours.encode("a" * 1000)


@pytest.mark.parametrize(
    "decoder",
    [
        decoding(*UNDO_SPACES),
        decoding(*UNDO_SPACES, strip(1)),
        decoding(*UNDO_SPACES, strip(3)),
        *map(metaspace, SCHEMES),
        decoding(replace("a", "▁"), OLDER_METASPACE, {"type": "ByteFallback"}),
    ],
    ids=ascii,
)
def test_decoders(make_pair, decoder):
    pair = make_pair(decoder=decoder)
    rng = random.Random(5)
    whole = [*range(3 + 128), *range(3 + 256, pair.oracle.get_vocab_size())]
    spaces = [pair.oracle.token_to_id(token) for token in ["▁", "▁▁", "<0x20>"]]
    for text in varied_texts(300, seed=5, extra=EXTRA):
        start = [rng.choice(rng.choice([whole, spaces])) for _ in range(rng.randrange(4))]
        pair.assert_same_text(start + pair.oracle.encode(text).ids)


@pytest.mark.parametrize(
    "decoder", [decoding(*UNDO_SPACES, strip(1)), metaspace("always")], ids=ascii
)
def test_continuation_keeps_its_leading_space(make_pair, decoder):
    ours = make_pair(decoder=decoder).ours
    assert ours.decode(ours.encode("the")) == "the"
    assert ours.decode(ours.encode("the"), continuing=True) == " the"


def test_broken_bytes_spare_the_characters_beside_them(make_pair):
    data = "é".encode() + b"\xff" + "漢".encode() + b"\xf0\x9f"
    assert make_pair().ours.decode([3 + byte for byte in data]) == data.decode(errors="replace")


@pytest.mark.parametrize("model_type", ["llama", "chatglm"])
def test_sentencepiece_model_is_refused_until_it_is_converted(engine, program, llama, model_type):
    texts = varied_texts(500, seed=6, extra=[" the", "philosophy"])
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (llama / "tokenizer.json").unlink()
    (llama / "tokenizer.model").write_bytes(model.getvalue())
    assert f"examples/{CONVERTER.name}" in program.failure("generate", llama, "--prompt", "a")

    edit_json(llama / "config.json", model_type=model_type)
    subprocess.run([sys.executable, CONVERTER, llama], check=True)
    ours = Tokenizer(engine, llama / "tokenizer.json")
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    opening = [701, 703] if model_type == "chatglm" else [1]
    for text in texts:
        assert ours.encode(text) == opening + oracle.encode(text), ascii(text)
