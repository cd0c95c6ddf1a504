"""Times transformers' model.generate after a long prompt, with sdpa and with writehead."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.command import Parser, count, run_command
from bench.rounds import interleave
from bench.tables import counted, heading, paragraphs, summary_table, table, times
from writehead.transformers import PagedCache

# Each is an attn_implementation, and the type of a PagedCache or None for the default cache.
SETUPS = {
    "sdpa": ("sdpa", None),
    "writehead, default cache": ("writehead", None),
    "writehead, PagedCache": ("writehead", "model"),
    "writehead, int8 PagedCache": ("writehead", "int8"),
}


class Clock:
    """A streamer, which is given the prompt and then each token."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.marks.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_generate(model: Any, setup: str, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    """The seconds to the first token, and those from it to the last."""
    implementation, stored = SETUPS[setup]
    model.set_attn_implementation(implementation)
    clock, start = Clock(), time.perf_counter()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        cache=stored and PagedCache(model.config, model.dtype if stored == "model" else stored),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        streamer=clock,
    )
    return clock.marks[1] - start, clock.marks[-1] - clock.marks[1]


def report(seconds: dict[str, list[tuple[float, float]]], context: int, tokens: int) -> str:
    whole = {setup: statistics.median(map(sum, runs)) for setup, runs in seconds.items()}
    rows = []
    for setup, runs in seconds.items():
        first, rest = map(statistics.median, zip(*runs, strict=True))
        speed, ratio = (tokens - 1) / rest, whole["sdpa"] / whole[setup]
        rows.append([setup, f"{first:.2f}", f"{speed:.1f}", f"{whole[setup]:.2f}", times(ratio)])
    header = ["attention", "first token", "then tokens a second", "whole call", "ratio"]
    what = f"transformers' `generate` after {context:,} tokens, against sdpa"
    summary = {what: times(whole["sdpa"] / whole["writehead, default cache"])}
    return paragraphs(table(header, rows), summary_table(summary))


def main() -> None:
    parser = Parser("bench.generate", __doc__)
    add = parser.add
    parser.add_model()
    add("--dtype", "of the model", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--context", "tokens of the prompt", type=count, default=4096, metavar="N")
    add("--tokens", "to generate, at least 2", type=count, default=64, metavar="N")
    parser.add_rounds()
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    torch.manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, (1, options.context))
    for setup in SETUPS:
        time_generate(model, setup, prompt[:, :64], 2)
    seconds = interleave(
        SETUPS, lambda setup: time_generate(model, setup, prompt, options.tokens), options.rounds
    )
    conditions = [
        f"{Path(options.model).name} in {options.dtype}",
        f"{options.tokens} tokens after {options.context:,}",
        counted(torch.get_num_threads(), "thread"),
    ]
    print(heading("Seconds", options.rounds, *conditions), end="\n\n")
    print(report(seconds, options.context, options.tokens))


if __name__ == "__main__":
    run_command(main)
