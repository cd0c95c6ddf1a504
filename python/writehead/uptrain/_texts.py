"""Cuts the user's texts into windows to train on, and others to score."""

import argparse
from pathlib import Path
from typing import Any

import torch

from writehead.uptrain._error import UptrainError

PIECE = 1 << 14  # characters that are taken together from a long text
CHARACTERS_PER_TOKEN = 8  # more than ordinary text has
HELD_OUT_WINDOWS = 2
EVALUATION_WINDOWS = 8

Windows = list[torch.Tensor]


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UptrainError(f"{path} is not UTF-8 text: {error}") from error
    if "\0" in text:
        raise UptrainError(f"{path} holds a NUL byte; save it as UTF-8 text")
    return text


def cut(text: str, tokenizer: Any, context: int, wanted: int) -> Windows:
    """A text in windows of up to `context` tokens. Of a text with far more than `wanted` windows,
    only evenly spaced pieces are encoded."""
    stride = len(text) // (wanted * context * CHARACTERS_PER_TOKEN + PIECE)
    if stride > 1:
        text = "".join(text[at : at + PIECE] for at in range(0, len(text), stride * PIECE))
    ids: list[int] = []
    for at in range(0, len(text), 64 * PIECE):
        ids += tokenizer.encode(text[at : at + 64 * PIECE], add_special_tokens=False, verbose=False)
    start = tokenizer.encode("")[:1]
    body = context - len(start)
    windows = [torch.tensor(start + ids[at : at + body]) for at in range(0, len(ids), body)]
    return [window for window in windows if len(window) > 1]


def read_texts(options: argparse.Namespace, tokenizer: Any) -> tuple[Windows, Windows]:
    """The windows to train on, and those to score."""
    text, wanted = read_text(options.text), options.steps * options.batch + HELD_OUT_WINDOWS
    training = cut(text, tokenizer, options.context, wanted)
    if len(training) < (1 if options.evaluation else 2):
        raise UptrainError(f"{options.text} is too short for windows of {options.context} tokens")
    if not options.evaluation:
        held = min(HELD_OUT_WINDOWS, len(training) - 1)
        return training[:-held], training[-held:]
    evaluation = read_text(options.evaluation)
    scored = cut(evaluation, tokenizer, options.context, EVALUATION_WINDOWS)
    if not scored:
        raise UptrainError(f"{options.evaluation} is too short: it must have 2 tokens")
    if evaluation in text or text in evaluation:
        raise UptrainError(
            f"{options.text} and {options.evaluation} hold the same text, which would flatter the "
            "result; without --evaluation, the end of --text is kept apart for that"
        )
    return training, scored[:: len(scored) // EVALUATION_WINDOWS or 1][:EVALUATION_WINDOWS]
