"""Each code point is classed and normalised as `tokenizers` does it, whatever Unicode we have."""

import random
import unicodedata

import pytest
from tokenizer_support import Pair, added, byte_level, bytes_only, chain, save, split

# Planes 4 to 13 have no characters and planes 15 and 16 are private, so a sample stands for them.
CODES = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE1000)]
CODES += range(0x34000, 0x110000, 257)
CHARACTERS = list(map(chr, sorted(set(CODES))))
CATEGORIES = (
    "L Lu Ll Lt Lm Lo M Mn Mc Me N Nd Nl No P Pc Pd Ps Pe Pi Pf Po S Sm Sc Sk So Z Zs Cc Cf"
)
# Unicode 16 moved it from Mn to Mc, and a class in PCRE2 can only be widened.
KNOWN_DIFFERENCES = {r"\p{Mn}": {"\U0001171e"}}


@pytest.fixture
def make_pair(engine, tmp_path):
    return lambda **parts: Pair(engine, save(tmp_path, bytes_only() | parts))


def output_of(pair, text):
    """The text that reaches the model. With one token a byte, the ids spell it."""
    return pair.oracle.decode(pair.ours.encode(text), skip_special_tokens=False)


def differences(make_pair, stage):
    """The characters that only one of the two removes."""
    pair = make_pair(pre_tokenizer=chain(stage, byte_level(use_regex=False)))
    text = "".join(CHARACTERS)
    pieces = pair.oracle.pre_tokenizer[0].pre_tokenize_str(text)
    expected = set("".join(piece for piece, _ in pieces))
    assert 0 < len(expected) < len(text)
    return expected ^ set(output_of(pair, text))


@pytest.mark.parametrize(
    "pattern", [r"\s", r"\S", r"[\S]", r"\d", *(rf"\p{{{name}}}" for name in CATEGORIES.split())]
)
def test_regex_classes(make_pair, pattern):
    found = differences(make_pair, split(pattern + "+", "Removed", invert=True))
    assert found <= KNOWN_DIFFERENCES.get(pattern, set())


def test_letters_of_contractions_ignore_case(make_pair):
    assert not differences(make_pair, split("(?i:s|t|r|e|v|m|l|d)", "Removed", invert=True))


def test_punctuation(make_pair):
    assert not differences(make_pair, {"type": "Punctuation", "behavior": "Removed"})


def test_digits(make_pair):
    digits = {"type": "Digits", "individual_digits": True}
    pair = make_pair(pre_tokenizer=chain(digits, byte_level(prefix_space=True, use_regex=False)))
    text = "a".join(CHARACTERS).replace(" ", "")
    pieces = pair.oracle.pre_tokenizer[0].pre_tokenize_str(text)
    assert output_of(pair, text).split(" ")[1:] == [piece for piece, _ in pieces]


@pytest.mark.parametrize("flag", ["single_word", "rstrip"])
def test_neighbours_of_an_added_token(make_pair, flag):
    texts = ["-@" + "-@".join(CHARACTERS[i : i + 64]) for i in range(0, len(CHARACTERS), 64)]
    make_pair(added_tokens=[added("@", flag)]).assert_same_ids(texts)


def assert_same_nfc(make_pair, texts):
    pair = make_pair(normalizer={"type": "Sequence", "normalizers": [{"type": "NFC"}]})
    text = "  ".join(texts)
    ours, expected = output_of(pair, text), pair.oracle.normalizer.normalize_str(text)
    pieces = zip(ours.split("  "), expected.split("  "), strict=True)
    assert not [ascii(piece) for piece in pieces if piece[0] != piece[1]]


@pytest.mark.parametrize("context", ["{}", "a\u0345{}\u0334\u0301", "\uac00{}"], ids=ascii)
def test_nfc_of_every_character(make_pair, context):
    assert_same_nfc(make_pair, map(context.format, CHARACTERS))


def test_nfc_of_every_decomposition(make_pair):
    assert_same_nfc(make_pair, (unicodedata.normalize("NFD", c) for c in CHARACTERS))


def test_nfc_of_random_marks(make_pair):
    rng = random.Random(12)
    marks = [c for c in CHARACTERS if unicodedata.combining(c)]
    composed = [c for c in CHARACTERS if unicodedata.decomposition(c)[:1] not in ("", "<")]
    parts = [part for c in composed for part in unicodedata.normalize("NFD", c)]
    jamo = [*map(chr, range(0x1100, 0x1200)), *"가각힣"]
    pools = [marks, composed, parts, parts, jamo]
    texts = ["".join(rng.choice(rng.choice(pools)) for _ in range(6)) for _ in range(30_000)]
    assert_same_nfc(make_pair, [*texts, "a" + "".join(rng.choices(marks[:100], k=100_000))])
