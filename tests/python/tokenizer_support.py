"""The tokenizer through ctypes, and the texts and files that its tests use."""

import ctypes
import functools
import json
import random
import weakref
from ctypes import POINTER, byref, c_bool, c_int32, c_size_t, c_void_p

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

LIBC = ctypes.CDLL(None)


class TokenizerError(Exception):
    pass


class Tokenizer:
    def __init__(self, engine, path=None, model=None):
        """From the path of a tokenizer.json, or else the handle of a model."""
        self.engine = engine
        self.handle = c_void_p()
        if path:
            self.check(engine.wh_tokenizer_open(bytes(path), byref(self.handle)))
        else:
            self.check(engine.wh_model_open_tokenizer(model, byref(self.handle)))
        weakref.finalize(self, engine.wh_tokenizer_destroy, self.handle)

    def check(self, status):
        if status:
            raise TokenizerError(self.engine.wh_last_error().decode(errors="replace"))

    def encode(self, text, add_special=True):
        data = text.encode() if isinstance(text, str) else text
        ids, count = POINTER(c_int32)(), c_size_t()
        arguments = data, c_size_t(len(data)), c_bool(add_special), byref(ids), byref(count)
        self.check(self.engine.wh_tokenizer_encode(self.handle, *arguments))
        result = ids[: count.value]
        LIBC.free(ids)
        return result

    def decode(self, ids, continuing=False):
        """Joins the streamed pieces, each of which must be whole UTF-8."""
        decoder, text, length = c_void_p(), c_void_p(), c_size_t()
        self.check(self.engine.wh_decoder_create(self.handle, byref(decoder)))
        if continuing:
            self.engine.wh_decoder_continue(decoder)
        pieces = []
        for token in ids:
            self.check(self.engine.wh_decoder_push(decoder, token, byref(text), byref(length)))
            pieces.append(ctypes.string_at(text, length.value).decode())
        self.engine.wh_decoder_finish(decoder, byref(text), byref(length))
        pieces.append(ctypes.string_at(text, length.value).decode())
        self.engine.wh_decoder_destroy(decoder)
        return "".join(pieces)


class Pair:
    """Our tokenizer and the oracle, from one file."""

    def __init__(self, engine, path):
        self.ours = Tokenizer(engine, path)
        self.oracle = tokenizers.Tokenizer.from_file(str(path))

    def assert_same_ids(self, texts, add_special=True):
        expected = self.oracle.encode_batch_fast(texts, add_special_tokens=add_special)
        for text, encoding in zip(texts, expected, strict=True):
            same = self.ours.encode(text, add_special) == encoding.ids
            assert same, ascii(text[:400])

    def assert_same_text(self, ids):
        assert self.ours.decode(ids) == self.oracle.decode(ids, skip_special_tokens=False), ids


def save(folder, content):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(content), encoding="utf-8")
    return path


def byte_level(prefix_space=False, use_regex=True):
    settings = {"add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **settings}


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def chain(*stages):
    return {"type": "Sequence", "pretokenizers": list(stages)}


def added(content, *flags):
    names = "single_word", "lstrip", "rstrip", "normalized", "special"
    return {"id": 0, "content": content, **{name: name in flags for name in names}}


def bytes_only():
    """A file with one token a byte and no merges."""
    vocab = {c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return json.loads(tokenizer.to_str())


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def metaspace(scheme, split=False, replacement="▁"):
    return {
        "type": "Metaspace",
        "replacement": replacement,
        "prepend_scheme": scheme,
        "split": split,
    }


def normalizing(*stages):
    return {"type": "Sequence", "normalizers": list(stages)}


def decoding(*stages):
    return {"type": "Sequence", "decoders": list(stages)}


PREPEND = {"type": "Prepend", "prepend": "▁"}
UNDO_SPACES = replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}


def strip(count):
    return {"type": "Strip", "content": " ", "start": count, "stop": 0}


@functools.cache
def sentencepiece_style():
    """A file like Llama 2's, with merges that cross spaces."""
    tokenizer = tokenizers.Tokenizer(
        models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2000, special_tokens=first, limit_alphabet=110, show_progress=False
    )
    texts = varied_texts(2000, seed=0, extra=["<s>", "</s>", " ", " the", " a"])
    tokenizer.train_from_iterator([text.replace(" ", "▁") for text in texts], trainer)
    return json.loads(tokenizer.to_str()) | {
        "added_tokens": [added(token, "special") for token in first[:3]],
        "normalizer": normalizing(PREPEND, replace(" ", "▁")),
        "decoder": decoding(*UNDO_SPACES, strip(1)),
    }


FRAGMENTS = [
    ["the", "The", " and", " attention", "camelCase", "HTTPServer", "x_1", "a", "b", "ab", "aaaa"],
    ["'s", "'S", "'t", "'re", "'VE", "'m", "'ll", "'Ll", "'d", "'\u017f", "\u2019s", "'"],
    [" ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "\r", "\v", "\f"],
    list("\x85\xa0\u1680\u180e\u2003\u2028\u2029\u200b\u200d\u202f\u3000\ufeff\x1c\x1f"),
    ["0", "7", "42", "123", "2024", "1234567", "3.14", "1,000", "²", "½", "٣٤٥", "Ⅷ", "９"],
    [*'!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~', "...", "->", "==", "});", "—", "«", "。", "，", "…"],
    ["naïve", " Việt", "Straße", "привет", "λόγος", "שָׁלוֹם", "مَرْحَبًا", "नमस्ते", "สวัสดี", "ǅ"],
    ["注意力", "漢", "ひらがな", "カタカナ", "한국어", "𠀀", "😀", "👩‍👩‍👧", "🇻🇳", "\U0001fae9"],
    ["e\u0301", "\u0323\u0307", "\u0307\u0323", "\u212b", "\u1112\u1161\u11ab", "\u0958", "\u0344"],
    ["\0", "\x04", "\x06", "\x13", "\x7f", "\xad", "Ġ", "Ċ", "\ufffd", "\U00050000", "\U0010ffff"],
    ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|endoftext", "<|", "|>"],
]


def random_character(rng):
    code = rng.randrange(rng.choice([0x80, 0x800, 0x3000, 0x20000, 0x110000]))
    return "?" if 0xD800 <= code < 0xE000 else chr(code)


def varied_texts(count, seed, extra=()):
    """Each text draws on a few kinds of fragment, so that their borders meet often."""
    rng = random.Random(seed)
    texts = [""]
    while len(texts) < count:
        kinds = rng.sample(FRAGMENTS, rng.randint(1, 5)) + ([extra] * 2 if extra else [])
        parts = (
            random_character(rng) if rng.random() < 0.05 else rng.choice(rng.choice(kinds))
            for _ in range(rng.choice([1, 2, 4, 8, 20, 60]))
        )
        texts.append("".join(parts))
    return texts
