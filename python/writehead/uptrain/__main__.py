"""The command line of uptraining: its options and its report."""

import argparse
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

try:
    import torch
    from safetensors import SafetensorError
    from transformers import AutoConfig, AutoTokenizer
    from transformers.utils import logging
except ImportError as missing:
    sys.exit(f"uptrain: {missing}; uptraining needs the packages torch and transformers")

from writehead.uptrain._distil import Distiller
from writehead.uptrain._error import UptrainError
from writehead.uptrain._run import Run
from writehead.uptrain._texts import read_texts
from writehead.uptrain._training import deferred_signals, identify, resume, train

DEFAULT_CONTEXT = 1024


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
    add("out", metavar="OUT", type=Path, help="a new folder, outside the other two")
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


def uptrain(options: argparse.Namespace, run: Run) -> dict[str, Any]:
    longest = AutoConfig.from_pretrained(options.converted).max_position_embeddings
    options.context = options.context or min(DEFAULT_CONTEXT, longest)
    if options.context > longest:
        raise UptrainError(f"--context is {options.context}, but the model's context is {longest}")
    training, scored = read_texts(options, AutoTokenizer.from_pretrained(options.converted))
    distiller = Distiller(options.original, options.converted, options.all)

    identity = identify(options, distiller, training + scored)
    record = resume(run, distiller, identity)
    if not record:
        before = distiller.score(scored)
        record = {"identity": identity, "before": before, "step": 0, "tokens": 0, "seconds": 0.0}
        run.save(distiller.state() | {"record": record})  # a disk without room shows now
    with deferred_signals() as stop:
        train(options, distiller, training, run, record, stop)
    distiller.round_as_stored()
    after = distiller.score(scored)
    if not math.isfinite(after[1]):
        raise UptrainError("the result is not finite; try a lower --learning-rate")
    run.publish(options.converted, distiller.new_tensors())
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
        if not (options.converted / "config.json").is_file():
            raise UptrainError(f"{options.converted} is not a folder from `writehead convert`")
        if (options.converted / "adapter_config.json").exists():
            raise UptrainError(f"{options.converted} holds an adapter; merge it into the weights")
        with Run(options.out, [Path(options.original), options.converted]) as run:
            result = uptrain(options, run)
    # transformers refuses a config or a tokenizer with a ValueError.
    except (UptrainError, OSError, SafetensorError, ValueError) as failure:
        sys.exit(f"uptrain: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
    print(json.dumps(result) if options.json else describe(options, result))


if __name__ == "__main__":
    main()
