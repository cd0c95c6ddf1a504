"""What uptraining reads and writes: texts, its own checkpoint, and the finished model."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

PIECE = 1 << 14  # characters that are encoded at a time
CHARACTERS_PER_TOKEN = 8  # more than ordinary text has


class UptrainError(Exception):
    """A failure that the user can put right."""


def read_windows(path: Path, tokenizer: Any, context: int, wanted: int) -> list[torch.Tensor]:
    """A text in windows of up to `context` tokens. Of a text with far more than `wanted` windows,
    only evenly spaced pieces are encoded."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UptrainError(f"{path} is not UTF-8 text: {error}") from error
    if "\0" in text:
        raise UptrainError(f"{path} holds a NUL byte; save it as UTF-8 text")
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


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Run:
    """OUT.partial, which holds a run's checkpoint until OUT appears whole."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.refuse_existing()
        self.folder = out.with_name(out.name + ".partial")
        self.checkpoint = self.folder / "checkpoint.pt"
        self.unfinished = self.folder / "checkpoint.new"

    def refuse_existing(self) -> None:
        if os.path.lexists(self.out):
            raise UptrainError(f"{self.out} exists already; remove it or choose another name")

    def load(self) -> Any:
        """The latest checkpoint, or None."""
        if not self.checkpoint.exists():
            return None
        try:
            return torch.load(self.checkpoint, weights_only=True)
        except Exception as error:  # torch.load has no one type for a broken file
            message = f"{self.checkpoint} cannot be read ({error}); remove it to start again"
            raise UptrainError(message) from error

    def save(self, state: Mapping[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            torch.save(state, self.unfinished)
        except RuntimeError as error:
            self.unfinished.unlink(missing_ok=True)
            raise UptrainError(f"cannot write {self.checkpoint}; is the disk full?") from error
        sync(self.unfinished)
        self.unfinished.replace(self.checkpoint)

    def publish(self, source: Path, trained: Mapping[str, torch.Tensor]) -> None:
        """Writes a copy of `source` with these tensors, each in the type that it had."""
        staged = self.folder / "model"
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        for path in filter(Path.is_file, source.iterdir()):
            if path.suffix == ".safetensors":
                old = load_file(path)
                new = {name: trained.get(name, t).to(t.dtype) for name, t in old.items()}
                save_file(new, staged / path.name, metadata={"format": "pt"})
            else:
                shutil.copyfile(path, staged / path.name)
            sync(staged / path.name)
        sync(staged)
        self.refuse_existing()
        staged.rename(self.out)
        sync(self.out.parent)
        self.checkpoint.unlink(missing_ok=True)
        self.unfinished.unlink(missing_ok=True)
        if not any(self.folder.iterdir()):
            self.folder.rmdir()
