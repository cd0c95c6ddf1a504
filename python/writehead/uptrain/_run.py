"""What uptraining writes: its checkpoint, and then the finished model."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from writehead.uptrain._error import UptrainError


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Run:
    """OUT.partial, which holds a run's checkpoint until OUT appears whole. One run at a time has
    it. Only the three names below are ever written or removed there."""

    def __init__(self, out: Path, sources: Iterable[Path]) -> None:
        self.out = out
        self.refuse_existing()
        self.folder = out.with_name(out.name + ".partial")
        self.checkpoint = self.folder / "uptrain-checkpoint.pt"
        self.unfinished = self.folder / "uptrain-checkpoint.new"
        self.staged = self.folder / "uptrain-model"
        for source in filter(Path.is_dir, sources):
            if self.folder.resolve().is_relative_to(source.resolve()):
                raise UptrainError(f"{self.folder} would be inside {source}; choose another OUT")

    def __enter__(self) -> "Run":
        self.folder.mkdir(parents=True, exist_ok=True)
        if set(self.folder.iterdir()) - {self.checkpoint, self.unfinished, self.staged}:
            raise UptrainError(f"{self.folder} holds other files; move it or choose another OUT")
        self.lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self.lock)
            raise UptrainError(f"another run is using {self.folder}") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.staged, ignore_errors=True)
        self.unfinished.unlink(missing_ok=True)
        with suppress(OSError):  # it stays while it holds a checkpoint
            self.folder.rmdir()
        os.close(self.lock)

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
        try:
            torch.save(state, self.unfinished)
        except RuntimeError as error:
            raise UptrainError(f"cannot write {self.checkpoint}; is the disk full?") from error
        sync(self.unfinished)
        self.unfinished.replace(self.checkpoint)

    def publish(self, source: Path, trained: Mapping[str, torch.Tensor]) -> None:
        """Writes a copy of `source` with these tensors, each in the type that it had."""
        staged = self.staged
        shutil.rmtree(staged, ignore_errors=True)  # a killed run's
        staged.mkdir()
        for path in filter(Path.is_file, source.iterdir()):
            if path.suffix == ".safetensors":
                old = load_file(path)
                new = {
                    name: trained[name].to(t.dtype, copy=True) if name in trained else t
                    for name, t in old.items()
                }
                save_file(new, staged / path.name, metadata={"format": "pt"})
            else:
                shutil.copyfile(path, staged / path.name)
            sync(staged / path.name)
        for name in "additional_chat_templates", "custom_generate":  # transformers reads these
            if (source / name).is_dir():
                shutil.copytree(source / name, staged / name, copy_function=shutil.copyfile)
                for path in (*(staged / name).rglob("*"), staged / name):
                    sync(path)
        sync(staged)
        self.refuse_existing()
        staged.rename(self.out)
        sync(self.out.parent)
        self.checkpoint.unlink(missing_ok=True)
