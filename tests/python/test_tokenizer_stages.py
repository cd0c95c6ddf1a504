"""Tokenizers built here, for each stage and setting, give the ids that `tokenizers` gives."""

import itertools
import json
import random

import pytest
import tokenizers
from tokenizer_support import (
    Pair,
    Tokenizer,
    TokenizerError,
    added,
    byte_level,
    bytes_only,
    chain,
    save,
    split,
    varied_texts,
)

BEHAVIORS = ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3 = (
    CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPELL = byte_level(use_regex=False)


def digits(individual):
    return {"type": "Digits", "individual_digits": individual}


def punctuation(behavior):
    return {"type": "Punctuation", "behavior": behavior}


CHAINS = {
    "gpt2": byte_level(),
    "prefix space": byte_level(prefix_space=True),
    "starcoder": chain(digits(True), byte_level()),
    "llama3": chain(split(LLAMA3), SPELL),
    "qwen2": chain(split(LLAMA3.replace("{1,3}", "")), SPELL),
    "cased words": chain(split(CASED_WORDS), SPELL),
    # The last two stages see spelled bytes, some of which are digits such as ² and ½.
    "falcon": chain(
        punctuation("Contiguous"), byte_level(), digits(False), split("[0-9][0-9][0-9]")
    ),
    "deepseek2": chain(
        split("[\r\n]"),
        split(r"\s?[A-Za-zµÀ-ÖØ-öø-ƺΑ-ω𐐀-𐑏]+"),
        split(r"\s?[!-/:-~！-／：-～‘-‟　-。]+"),
        split(r"\s+$"),
        split("[一-龥ࠀ-一가-퟿]+"),
        digits(True),
        SPELL,
    ),
    "deepseek3": chain(split(r"\p{N}{1,3}"), split("[一-龥぀-ゟ゠-ヿ]+"), split(DEEPSEEK3), SPELL),
    "class in a class": chain(split(r" ?[^(\s|[.,!?…。，、।۔،])]+"), SPELL),
    "nested": chain(chain(), chain(digits(False), chain(punctuation("Removed"))), byte_level()),
    "none": None,
}


@pytest.fixture(scope="module")
def trained():
    """Trained on whole texts, so its merges cross any border that a stage fails to draw."""
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(bytes_only()))
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=3000, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(varied_texts(3000, seed=0), trainer)
    return json.loads(tokenizer.to_str())


@pytest.fixture
def make_pair(engine, tmp_path, trained):
    def make(model=(), **parts):
        content = trained | parts | {"model": trained["model"] | dict(model)}
        return Pair(engine, save(tmp_path, content))

    return make


def showing_borders(stage):
    """A space goes before each piece."""
    return chain(stage, byte_level(prefix_space=True, use_regex=False))


@pytest.mark.parametrize("name", CHAINS)
def test_pre_tokenizer_chains(make_pair, name):
    make_pair(pre_tokenizer=CHAINS[name]).assert_same_ids(varied_texts(2000, seed=4))


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.parametrize("pattern", ["a", "a+", "a*", "(?=a)", "|é", "^|$", ""])
def test_split_behaviors_on_every_short_text(engine, tmp_path, pattern, behavior, invert):
    stage = showing_borders(split(pattern, behavior, invert))
    pair = Pair(engine, save(tmp_path, bytes_only() | {"pre_tokenizer": stage}))
    texts = ["".join(text) for n in range(6) for text in itertools.product("aé\n", repeat=n)]
    pair.assert_same_ids(texts)


@pytest.mark.parametrize(
    "stage",
    [
        *map(punctuation, BEHAVIORS),
        {"type": "Punctuation"},
        *(split(text, kind="String") for text in [" ", ".", "\\", "[", "漢"]),
        split(r"\d+|\D\P{L}"),
        split(r"[^\S\r\n]+|\v"),
        split(r"\u00e9|\x41|\x{1F600}|[\u4e00-\u9fff]"),
        split(r"\A.|.\z|..\Z|^.|.$"),
        split(r"'(?i:[sdmt]|ll|ve|re)|\p{L}++|(?>\s+)(?<!\n)|(a|b){2,3}?|{"),
    ],
    ids=ascii,
)
def test_single_stages(make_pair, stage):
    make_pair(pre_tokenizer=showing_borders(stage)).assert_same_ids(varied_texts(500, seed=5))


def test_repeated_group_matches_a_long_text(make_pair):
    pair = make_pair(pre_tokenizer=showing_borders(split("(?:ab|c)+")))
    pair.assert_same_ids(["x" + "abc" * 100_000 + "x"])


def test_runaway_regex_is_an_error(make_pair):
    pair = make_pair(pre_tokenizer=showing_borders(split("(?:a|aa)+$")))
    with pytest.raises(TokenizerError, match="regex gave up"):
        pair.ours.encode("a" * 100 + "b")


def test_both_merge_spellings_give_the_same_ids(make_pair, trained):
    lines = ["#version: 0.2", *(" ".join(pair) for pair in trained["model"]["merges"])]
    from_lines, from_pairs = make_pair({"merges": lines}), make_pair()
    for text in varied_texts(300, seed=6):
        assert from_lines.ours.encode(text) == from_pairs.ours.encode(text)
        assert from_lines.ours.encode(text) == from_lines.oracle.encode(text).ids


def test_merges_out_of_order_and_repeated(make_pair, trained):
    merges = random.Random(7).choices(trained["model"]["merges"], k=8000)
    make_pair({"merges": merges}).assert_same_ids(varied_texts(1000, seed=7))


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_whole_word_that_no_merge_reaches(make_pair, trained, ignore_merges):
    vocab = trained["model"]["vocab"] | {"ĠunreachableWord": 3000}
    pair = make_pair({"vocab": vocab, "ignore_merges": ignore_merges}, pre_tokenizer=byte_level())
    assert (pair.ours.encode(" unreachableWord") == [3000]) == ignore_merges
    pair.assert_same_ids(varied_texts(500, seed=8, extra=[" unreachableWord"]))


@pytest.mark.parametrize(("unknown", "fuse"), [(None, False), ("?", False), ("?", True)])
def test_bytes_missing_from_the_vocabulary(make_pair, trained, unknown, fuse):
    missing = set("eĠ¼æ")
    vocab = {token: i for token, i in trained["model"]["vocab"].items() if not missing & set(token)}
    merges = [pair for pair in trained["model"]["merges"] if "".join(pair) in vocab]
    pair = make_pair({"vocab": vocab, "merges": merges, "unk_token": unknown, "fuse_unk": fuse})
    pair.assert_same_ids(varied_texts(1000, seed=9))


@pytest.mark.parametrize("seed", range(20))
def test_added_tokens_with_random_flags(make_pair, seed):
    rng = random.Random(seed)
    contents = [
        "<a>",
        "<a><b>",
        "<b>",
        "a><",
        "ab",
        "the",
        "_",
        "é",
        "o\u0301",
        "漢 字",
        "<é Ġ>",
        "",
    ]
    flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    tokens = [added(text, *rng.sample(flags, rng.randint(0, 4))) for text in contents]
    tokens += [added(text, rng.choice(flags)) for text in contents[:5]]  # listed twice
    # `tokenizers` panics if a token with lstrip lies in the space that another one has swallowed.
    tokens += [added(text, *rng.sample(flags[2:], 1)) for text in ["  ", "    ", "\n"]]
    pair = make_pair(
        added_tokens=rng.sample(tokens, 16),
        normalizer=rng.choice([None, {"type": "NFC"}]),
        pre_tokenizer=byte_level(prefix_space=seed % 2 == 0),
    )
    extra = [*contents, "e\u0301", "ó", " ", " ", "\n", "\u2003"]
    pair.assert_same_ids(varied_texts(400, seed, extra))
    pair.assert_same_text(sorted(pair.oracle.get_added_tokens_decoder()))


def template(*pieces):
    specials = {"<s>": [1], "</s>": [2, 3]}
    return {
        "type": "TemplateProcessing",
        "single": [
            {"SpecialToken" if piece in specials else "Sequence": {"id": piece, "type_id": 0}}
            for piece in pieces
        ],
        "pair": [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"],
        "special_tokens": {
            name: {"id": name, "ids": ids, "tokens": [name] * len(ids)}
            for name, ids in specials.items()
        },
    }


@pytest.mark.parametrize("add_special", [False, True])
@pytest.mark.parametrize(
    "processor",
    [
        byte_level(),
        template("A"),
        template("<s>", "<s>", "A", "</s>"),
        {"type": "Sequence", "processors": [byte_level(), template("<s>", "A")]},
    ],
)
def test_post_processors(make_pair, processor, add_special):
    make_pair(post_processor=processor).assert_same_ids(varied_texts(20, seed=10), add_special)


def test_file_saved_on_windows_gives_the_same_ids(engine, tmp_path, trained, make_pair):
    path = tmp_path / "windows.json"
    content = json.dumps(trained, indent=2, ensure_ascii=False, sort_keys=True)
    path.write_text(content, encoding="utf-8-sig", newline="\r\n")
    text = "".join(varied_texts(50, seed=11))
    assert Tokenizer(engine, path).encode(text) == make_pair().oracle.encode(text).ids
