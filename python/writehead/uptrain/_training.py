"""The loop of steps, which saves its progress and resumes from it."""

import argparse
import hashlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from writehead.uptrain._distil import Distiller, rate_at
from writehead.uptrain._error import UptrainError
from writehead.uptrain._run import Run

SETTINGS = "steps", "batch", "context", "learning_rate", "all", "bf16", "seed"  # a resume keeps


def identify(
    options: argparse.Namespace, distiller: Distiller, windows: list[torch.Tensor]
) -> dict[str, Any]:
    """What a checkpoint is good for."""

    def digest(tensors: Any) -> str:
        hashed = hashlib.sha256()
        for tensor in tensors:
            hashed.update(tensor.detach().contiguous().numpy())
        return hashed.hexdigest()

    return {f"--{name.replace('_', '-')}": getattr(options, name) for name in SETTINGS} | {
        "text": digest(windows),
        "original": digest(distiller.teacher.parameters()),
        "converted model": digest(distiller.student.parameters()),
    }


def windows_of(step: int, options: argparse.Namespace, count: int) -> list[int]:
    """Each pass through the text has an order of its own, which the step alone decides."""
    chosen = []
    for place in range(step * options.batch, (step + 1) * options.batch):
        generator = torch.Generator().manual_seed(hash((options.seed, place // count)))
        chosen.append(int(torch.randperm(count, generator=generator)[place % count]))
    return chosen


@contextmanager
def deferred_signals() -> Iterator[threading.Event]:
    stop = threading.Event()
    handlers = {s: signal.signal(s, lambda *_: stop.set()) for s in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def train(
    options: argparse.Namespace,
    distiller: Distiller,
    windows: list[torch.Tensor],
    run: Run,
    record: dict[str, Any],
    stop: threading.Event,
) -> None:
    """Takes record["step"] to the last. After `stop` it saves, and ends the program."""
    saved_at, shown_at = time.monotonic(), -math.inf
    while (step := record["step"]) < options.steps:
        start = time.monotonic()
        batch = [windows[i] for i in windows_of(step, options, len(windows))]
        kl = distiller.step(
            batch, options.learning_rate * rate_at(step, options.steps), options.bf16
        )
        now, last = time.monotonic(), step + 1 == options.steps
        record["step"] += 1
        record["tokens"] += sum(map(len, batch))
        record["seconds"] += now - start
        stopping = stop.is_set() and not last
        if stopping or now - saved_at >= options.save_every or last:
            run.save(distiller.state() | {"record": record})
            saved_at = time.monotonic()
        if now - shown_at >= 5 or last:
            left = record["seconds"] / (step + 1) * (options.steps - step - 1) / 60
            note(f"step {step + 1} of {options.steps}: KL {kl:.4f}, {left:.1f} minutes left")
            shown_at = now
        if stopping:
            note(f"stopped after step {step + 1}; the same command resumes from {run.checkpoint}")
            sys.exit(130)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def resume(run: Run, distiller: Distiller, identity: dict[str, Any]) -> Any:
    """The record of the run's checkpoint, or None if no step has been saved."""
    if not (state := run.load()) or not state["record"]["step"]:
        return None
    record = state["record"]
    if changed := [name for name in identity if identity[name] != record["identity"].get(name)]:
        raise UptrainError(
            f"{run.checkpoint} is from a run with another {' and '.join(changed)}; repeat that "
            "run's command, or remove the file to start again"
        )
    distiller.restore(state)
    note(f"resuming after step {record['step']}")
    return record
