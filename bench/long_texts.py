"""The prose and the code that sparse decoding is measured on. Both come with Python."""

import argparse
import inspect
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from bench.command import BenchError

TEXTS = {
    "prose": "\n".join(topics[name] for name in ("execmodel", "objects", "types")),
    "code": inspect.getsource(argparse),
}


def first_tokens(model: str, kind: str, count: int) -> tuple[list[int], str]:
    """The ids of a text's first tokens, and the text that they stand for."""
    tokenizer = AutoTokenizer.from_pretrained(model, model_max_length=1 << 30)
    tokens = tokenizer(TEXTS[kind])["input_ids"][:count]
    if len(tokens) < count:
        raise BenchError(f"the {kind} has only {len(tokens):,} tokens")
    return tokens, str(tokenizer.decode(tokens))
