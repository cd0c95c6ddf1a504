"""The command line of uptraining: its options, progress, checkpoints and report."""

import argparse
import hashlib
import json
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

try:
    import torch
    from safetensors import SafetensorError
    from transformers import AutoConfig, AutoTokenizer
    from transformers.utils import logging
except ImportError as missing:
    sys.exit(f"uptrain: {missing}; uptraining needs the packages torch and transformers")

from writehead.uptrain._distil import Distiller, rate_at
from writehead.uptrain._files import Run, UptrainError, read_windows

DEFAULT_CONTEXT = 1024
HELD_OUT_WINDOWS = 2
EVALUATION_WINDOWS = 8
SETTINGS = "steps", "batch", "context", "learning_rate", "all", "seed"  # that a resume must keep


def at_least(kind: Callable[[str], float], least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is out of range; the least is {least}")
        return kind(text)

    return number


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m writehead.uptrain",
        description="Trains a model that `writehead convert` wrote to predict as its original "
        "does. A run that was stopped resumes when the same command is given again.",
        epilog="example: python -m writehead.uptrain gpt2 gpt2-mqa gpt2-mqa-tuned --text book.txt",
    )
    add, count = parser.add_argument, at_least(int, 1)
    add("original", metavar="ORIGINAL", help="a folder or a Hugging Face name")
    add("converted", metavar="CONVERTED", type=Path, help="a folder, which is not changed")
    add("out", metavar="OUT", type=Path, help="a folder that does not exist yet")
    add("--text", metavar="FILE", type=Path, required=True, help="UTF-8 text to train on")
    add("--evaluation", metavar="FILE", type=Path, help="default: the end of --text, kept apart")
    add("--steps", metavar="N", type=count, default=1000, help="default: 1000")
    add("--batch", metavar="N", type=count, default=1, help="windows in a step (default: 1)")
    add("--context", metavar="N", type=at_least(int, 2), help="tokens in a window (default: 1024)")
    rate = "the largest step, relative to a tensor's size (default: 0.002)"
    add("--learning-rate", metavar="R", type=at_least(float, 1e-9), default=0.002, help=rate)
    add("--all", action="store_true", help="train every weight, and not only attention's")
    add("--bf16", action="store_true", help="multiply in bf16, which some CPUs do much faster")
    every = "between checkpoints (default: 300)"
    add("--save-every", metavar="SECONDS", type=at_least(float, 0), default=300, help=every)
    add("--seed", metavar="N", type=at_least(int, 0), default=0, help="for the windows' order")
    add("--threads", metavar="N", type=count)
    add("--json", action="store_true", help="print the result as JSON")
    return parser


def read_texts(options: argparse.Namespace) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The windows to train on, and those to score."""
    tokenizer = AutoTokenizer.from_pretrained(options.converted)
    wanted = options.steps * options.batch + HELD_OUT_WINDOWS
    training = read_windows(options.text, tokenizer, options.context, wanted)
    if options.evaluation:
        scored = read_windows(options.evaluation, tokenizer, options.context, EVALUATION_WINDOWS)
        scored = scored[:: len(scored) // EVALUATION_WINDOWS or 1][:EVALUATION_WINDOWS]
        if not scored:
            raise UptrainError(f"{options.evaluation} is too short: it must have 2 tokens")
        if options.evaluation.samefile(options.text):
            raise UptrainError("--evaluation is the same file as --text; leave it out")
    else:
        held = min(HELD_OUT_WINDOWS, len(training) - 1)
        training, scored = training[:-held], training[-held:]
    if not training:
        raise UptrainError(f"{options.text} is too short for windows of {options.context} tokens")
    return training, scored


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
    """The record of the run's checkpoint, or None."""
    if not (state := run.load()):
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


def uptrain(options: argparse.Namespace) -> dict[str, Any]:
    if not (options.converted / "config.json").is_file():
        raise UptrainError(f"{options.converted} is not a folder that `writehead convert` wrote")
    run = Run(options.out.resolve())
    longest = AutoConfig.from_pretrained(options.converted).max_position_embeddings
    options.context = options.context or min(DEFAULT_CONTEXT, longest)
    if options.context > longest:
        raise UptrainError(f"--context is {options.context}, but the model's context is {longest}")
    training, scored = read_texts(options)
    distiller = Distiller(options.original, options.converted, options.all)

    identity = identify(options, distiller, training + scored)
    record = resume(run, distiller, identity)
    if not record:
        before = distiller.score(scored)
        record = {"identity": identity, "before": before, "step": 0, "tokens": 0, "seconds": 0.0}
        run.save(distiller.state() | {"record": record})  # a folder that is not writable shows now
    with deferred_signals() as stop:
        train(options, distiller, training, run, record, stop)
    distiller.round_as_stored()
    after = distiller.score(scored)
    if not math.isfinite(after[1]):
        raise UptrainError("the result is not finite; try a lower --learning-rate")
    run.publish(options.converted, {name: t.detach() for name, t in distiller.trained.items()})
    return {
        "perplexity_before": record["before"][0],
        "perplexity_after": after[0],
        "kl_before": record["before"][1],
        "kl_after": after[1],
        "steps": options.steps,
        "tokens": record["tokens"],
        "seconds": record["seconds"],
    }


def describe(options: argparse.Namespace, result: dict[str, Any]) -> str:
    text = (
        "Wrote {out} after {steps} steps, {tokens} tokens and {seconds:.0f} seconds.\n"
        "On text that was not trained on, perplexity went from {perplexity_before:.2f} to "
        "{perplexity_after:.2f},\nand KL from the original from {kl_before:.4f} to {kl_after:.4f}."
    ).format(out=options.out, **result)
    if result["kl_after"] > result["kl_before"]:
        text += "\nThat is worse than before: try more text, or a lower --learning-rate."
    return text


def main(arguments: list[str] | None = None) -> None:
    options = make_parser().parse_args(arguments)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if options.threads:
        torch.set_num_threads(options.threads)
    try:
        result = uptrain(options)
    except (UptrainError, OSError, SafetensorError) as failure:
        sys.exit(f"uptrain: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(json.dumps(result) if options.json else describe(options, result))


if __name__ == "__main__":
    main()
