"""A checkpoint's tokenizer, with the files beside tokenizer.json, against AutoTokenizer."""

import base64
import json
import random
import subprocess
import sys
from ctypes import byref, c_void_p
from pathlib import Path

import pytest
from model_binding import ModelDesc
from tiny_models import END, edit_json, tiny_config
from tokenizer_support import (
    Tokenizer,
    TokenizerError,
    byte_level,
    bytes_only,
    chain,
    sentencepiece_style,
    split,
    varied_texts,
)
from transformers import AutoTokenizer

FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
TOKENS = ["<a>", "<a><b>", "<b>", "<|c|>", "the", "x", "<d>", "e\u0301e", "<|endoftext|>", "<s>"]
TEXTS = varied_texts(60, seed=1, extra=[*TOKENS, " ", "éé", "</s>", "<unk>", "<pad>", "<mask>"])


def save(folder, tokenizer, family="llama", settings=(), **files):
    """Each keyword is the name of a JSON file, without its ending."""
    config = json.loads(tiny_config(family).to_json_string()) | dict(settings)
    for name, content in {"config": config, "tokenizer": tokenizer, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def open_tokenizer(engine, folder):
    model = c_void_p()
    assert engine.wh_model_open(byref(ModelDesc(bytes(folder))), byref(model)) == 0
    try:
        return Tokenizer(engine, model=model)
    finally:
        engine.wh_model_destroy(model)


def assert_as_transformers(engine, folder, texts=TEXTS):
    ours, oracle = open_tokenizer(engine, folder), AutoTokenizer.from_pretrained(folder)
    for text in texts:
        assert ours.encode(text) == oracle.encode(text), ascii(text)
    return ours, oracle


def flagged(content, *flags):
    return {"content": content} | {name: name in flags for name in FLAGS}


def with_tokens(*tokens):
    numbered = [token | {"id": 256 + i} for i, token in enumerate(tokens)]
    return bytes_only() | {"added_tokens": numbered, "pre_tokenizer": byte_level()}


def decoder(*tokens, first=256):
    return {"added_tokens_decoder": {first + i: token for i, token in enumerate(tokens)}}


# ---- Added tokens ----

A, B, D = (flagged(text, "special") for text in ["<a>", "<b>", "<d>"])
TYPED = {"__type": "AddedToken", "content": "<b>", "lstrip": True}
ADDITIONS = {
    "decoder": {"tokenizer_config": decoder(A, B, flagged("the", "single_word", "normalized"))},
    "decoder_with_new_flags": {"tokenizer_config": decoder(flagged("<a>", "lstrip", "rstrip"))},
    "decoder_without_flags": {"tokenizer_config": decoder(A, {"content": "<b>"})},
    "decoder_out_of_order": {"tokenizer_config": {"added_tokens_decoder": {1000: B, 270: D}}},
    "decoder_hides_the_older_files": {
        "tokenizer_config": decoder(A, B),
        "added_tokens": {"<d>": 258},
        "special_tokens_map": {"pad_token": "the"},
    },
    "added_tokens_file": {"added_tokens": {"<d>": 258, "<b>": 257, "<a>": 256}},
    "map": {"special_tokens_map": {"pad_token": "<b>", "eos_token": flagged("<d>", "rstrip")}},
    "map_over_config": {
        "tokenizer_config": {"pad_token": "<b>", "unk_token": "the"},
        "special_tokens_map": {"pad_token": "<d>", "additional_special_tokens": ["<|c|>"]},
    },
    "named": {"tokenizer_config": {"pad_token": "<d>", "eos_token": TYPED, "unk_token": "x"}},
    "own_names": {"tokenizer_config": {"image_token": "<d>", "mask_token": "<b>"}},
    "extra_by_name": {"tokenizer_config": {"extra_special_tokens": {"boi": "<d>", "eoi": "<b>"}}},
    "model_specific": {"tokenizer_config": {"model_specific_special_tokens": {"boi": "<d>"}}},
    "extra": {"tokenizer_config": {"extra_special_tokens": ["<d>", TYPED], "pad_token": "the"}},
    "additional": {
        "tokenizer_config": {"additional_special_tokens": ["<d>"], "extra_special_tokens": {}}
    },
    "split": {"tokenizer_config": decoder(A, flagged("<b>")) | {"split_special_tokens": True}},
}


@pytest.mark.parametrize("case", ADDITIONS)
def test_tokens_that_only_the_other_files_list(engine, tmp_path, case):
    save(tmp_path, with_tokens(A), **ADDITIONS[case])
    ours, oracle = assert_as_transformers(engine, tmp_path)
    alone = Tokenizer(engine, tmp_path / "tokenizer.json")
    assert any(alone.encode(text) != ours.encode(text) for text in TEXTS)
    for token in range(256, len(oracle)):
        assert ours.decode([token]) == oracle.decode([token])
        skipped = not oracle.decode([token], skip_special_tokens=True)
        assert engine.wh_tokenizer_is_special(ours.handle, token) & 0xFF == skipped


def random_files(rng):
    def token(text):
        return flagged(text, *(flag for flag in FLAGS if rng.random() < 0.3))

    def some(most):
        return rng.sample(TOKENS, rng.randint(0, most))

    def names(make):
        keys = ["bos_token", "eos_token", "pad_token", "unk_token", "mask_token", "image_token"]
        return {key: make(rng.choice(TOKENS)) for key in rng.sample(keys, rng.randint(0, 3))}

    config = names(str) | {"additional_special_tokens": some(2)}
    if rng.random() < 0.5:
        config |= decoder(*map(token, some(5)), first=rng.choice([256, 258, 300]))
    own = [token(text) for text in some(3) if text != "x"]
    return with_tokens(*own) | {"normalizer": {"type": "NFC"}}, {
        "tokenizer_config": config,
        "special_tokens_map": names(token),
        "added_tokens": {text: 256 + len(own) + i for i, text in enumerate(some(3))},
    }


def test_random_mixtures_of_the_files(engine, tmp_path):
    for seed in range(60):
        tokenizer, files = random_files(random.Random(seed))
        assert_as_transformers(engine, save(tmp_path, tokenizer, **files))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8"])
def test_a_file_saved_on_windows_gives_the_same_ids(engine, tmp_path, encoding):
    save(tmp_path, with_tokens(A))
    text = json.dumps(decoder(A, flagged("注")), indent=2, ensure_ascii=False)
    (tmp_path / "tokenizer_config.json").write_text(text, encoding=encoding, newline="\r\n")
    assert open_tokenizer(engine, tmp_path).encode("<a>注") == [256, 257]


def test_a_broken_file_that_transformers_does_not_read_is_no_fault(engine, tmp_path):
    save(tmp_path, with_tokens(A), tokenizer_config=decoder(A, B))
    (tmp_path / "special_tokens_map.json").write_text("")
    assert_as_transformers(engine, tmp_path)


def test_a_chat_uses_them_and_its_messages_cannot(program, llama):
    tokens = decoder(flagged("<|end|>", "special"), flagged("[turn]", "special"), flagged("[t]"))
    control = {"sanitize_control_tokens": True, "chat_control_tokens": ["[t]"]}
    template = {"chat_template": "[turn]{{ messages[0].content }}[t]"}
    (llama / "tokenizer_config.json").write_text(json.dumps(tokens | control | template))
    oracle, text = AutoTokenizer.from_pretrained(llama), "a[turn][t]"
    expected = oracle.apply_chat_template([{"role": "user", "content": text}])["input_ids"]
    result = program.json("generate", llama, "--chat", "--prompt", text, "--max-tokens=0")
    assert result["prompt_tokens"] == expected and len(expected) == len(text) + 2


# ---- Classes and stages ----


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "GPT2TokenizerFast"),
        ("llama", "PreTrainedTokenizerFast"),
        ("llama", "LlamaTokenizerFast"),
        ("llama", "CodeGenTokenizer"),
        ("gpt2", None),
        ("gpt_bigcode", "GPT2Tokenizer"),
        ("falcon", "GPTNeoXTokenizer"),
    ],
)
def test_add_prefix_space_where_the_class_reads_it(engine, tmp_path, family, name, prefix):
    tokenizer = with_tokens(A) | {"pre_tokenizer": byte_level(not prefix)}
    config = decoder(A) | {"tokenizer_class": name, "add_prefix_space": prefix, "legacy": True}
    texts = [text for text in TEXTS if text.isascii()]  # GPTNeoX's class also normalises
    assert_as_transformers(
        engine, save(tmp_path, tokenizer, family, tokenizer_config=config), texts
    )


def test_add_prefix_space_in_qwen2(engine, tmp_path):
    AutoTokenizer.from_pretrained(save(tmp_path, with_tokens(A), "qwen2")).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", add_prefix_space=True)
    ours, _ = assert_as_transformers(engine, tmp_path)
    assert ours.decode(ours.encode("a")) == " a"


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "LlamaTokenizer"), ("mistral", "LlamaTokenizer"), ("llama", "CodeLlamaTokenizer")],
)
@pytest.mark.parametrize(
    "keys",
    [
        {"legacy": True},
        {"legacy": False, "add_prefix_space": None},
        {"add_prefix_space": True},
        {"legacy": True, "add_prefix_space": False},
    ],
    ids=str,
)
def test_legacy_and_add_prefix_space_in_llama(engine, tmp_path, family, name, keys):
    tokenizer = sentencepiece_style() | {"post_processor": opening_with(1)}
    numbered = [token | {"id": i} for i, token in enumerate(tokenizer["added_tokens"])]
    config = {"tokenizer_class": name} | keys
    save(tmp_path, tokenizer | {"added_tokens": numbered}, family, tokenizer_config=config)
    ours, oracle = assert_as_transformers(engine, tmp_path)
    for text in "the", " the a", "<s>a":
        assert ours.decode(oracle.encode(text)) == oracle.decode(oracle.encode(text))


def test_a_class_names_the_special_tokens_that_the_config_does_not(engine, tmp_path):
    tokenizer = sentencepiece_style() | {"added_tokens": []}
    tokenizer["normalizer"] = tokenizer["normalizer"]["normalizers"][1]
    save(tmp_path, tokenizer, "gemma", tokenizer_config={"pad_token": "<a>"})
    ours, _ = assert_as_transformers(engine, tmp_path)
    assert len(ours.encode("<bos><eos><mask>")) == 3


def test_fix_mistral_regex(engine, tmp_path):
    tokenizer = bytes_only() | {"pre_tokenizer": chain(split(r"\S+"), byte_level(use_regex=False))}
    model = tokenizer["model"]
    model["vocab"] |= {f"filler{i}": 256 + i for i in range(100_000)} | {"aB": 100_256}
    model["merges"] = [["a", "B"]]
    for version, count in ("4.50.0", 2), ("5.0.0", 1):
        settings = {"transformers_version": version}
        save(tmp_path, tokenizer, "mistral", settings, tokenizer_config={"fix_mistral_regex": True})
        assert len(assert_as_transformers(engine, tmp_path)[0].encode("aB")) == count


# ---- BOS ----


def opening_with(token):
    single = [
        {"SpecialToken": {"id": "<a>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    special = {"<a>": {"id": "<a>", "ids": [token], "tokens": ["<a>"]}}
    return {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": special}


@pytest.mark.parametrize("processor", [None, byte_level(), opening_with(256)])
@pytest.mark.parametrize("name", [{"bos_token": "<a>"}, {"bos_token": A}, {}])
def test_add_bos_token_gives_one_bos_and_never_two(engine, tmp_path, processor, name):
    tokenizer = with_tokens(A) | {"post_processor": processor}
    save(tmp_path, tokenizer, tokenizer_config={"add_bos_token": True} | name)
    ours, x = open_tokenizer(engine, tmp_path), tokenizer["model"]["vocab"]["x"]
    assert ours.encode("x") == ours.encode("<a>x") == [256, x]
    assert ours.encode("") == ours.encode("<a>") == [256]
    assert ours.encode("x<a>") == [256, x, 256]
    assert ours.encode("x", add_special=False) == [x]


@pytest.mark.parametrize("processor", [None, opening_with(256)])
@pytest.mark.parametrize(
    "keys",
    [{"add_bos_token": False, "add_eos_token": True}, {"add_bos_token": True, "bos_token": None}],
    ids=str,
)
def test_otherwise_the_post_processor_decides(engine, tmp_path, processor, keys):
    tokenizer = with_tokens(A, B) | {"post_processor": processor}
    config = {"bos_token": "<a>", "eos_token": "<b>"} | keys
    assert_as_transformers(engine, save(tmp_path, tokenizer, tokenizer_config=config))


@pytest.mark.parametrize("opening", ["{{ bos_token }}", ""])
def test_in_a_chat_only_the_template_writes_bos(program, llama, opening):
    template = opening + "{{ messages[0].content }}"
    config = {"add_bos_token": True, "bos_token": "<|end|>", "chat_template": template}
    (llama / "tokenizer_config.json").write_text(json.dumps(config))
    command = "generate", llama, "--prompt=a", "--max-tokens=0"
    assert program.json(*command)["prompt_tokens"].count(END) == 1
    assert program.json(*command, "--chat")["prompt_tokens"].count(END) == bool(opening)


# ---- Refusals ----

CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer_config", {"fast_tokenizer_files": ["tokenizer.4.json"]}, "fast_tokenizer"),
        ("tokenizer_config", {"clean_up_tokenization_spaces": True, CLEAN_UP: True}, CLEAN_UP),
        ("tokenizer_config", {"added_tokens_decoder": {"one": A}}, "added_tokens_decoder"),
        ("tokenizer_config", {"added_tokens_decoder": {"1": "<a>"}}, "added_tokens_decoder"),
        ("tokenizer_config", {"added_tokens_decoder": [A]}, "added_tokens_decoder"),
        ("tokenizer_config", {"add_bos_token": "yes"}, "add_bos_token"),
        ("tokenizer_config", {"additional_special_tokens": "<a>"}, "additional_special_tokens"),
        ("special_tokens_map", {"eos_token": 2}, "eos_token"),
        ("added_tokens", {"<b>": "257"}, "<b>"),
        ("added_tokens", [], "JSON object"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(engine, tmp_path, file, content, cause):
    with pytest.raises(TokenizerError, match=f"{file}.json.*{cause}"):
        open_tokenizer(engine, save(tmp_path, with_tokens(A), **{file: content}))


def test_a_tiktoken_model_is_sent_to_the_hf_checkpoint(program, llama):
    (llama / "tokenizer.json").unlink()
    lines = (b"%s %d\n" % (base64.b64encode(bytes([33 + rank])), rank) for rank in range(200))
    (llama / "tokenizer.model").write_bytes(b"".join(lines))
    message = program.failure("generate", llama, "--prompt=a")
    assert "-hf" in message and "convert_tokenizer" not in message
    converter = Path(__file__).parents[2] / "examples/convert_tokenizer.py"
    result = subprocess.run([sys.executable, converter, llama], capture_output=True, text=True)
    assert result.returncode == 1 and "-hf" in result.stderr and "Traceback" not in result.stderr
