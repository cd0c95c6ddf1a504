"""Times transformers' model.generate after a long prompt, with sdpa and with writehead."""

import argparse
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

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


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.generate", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--context", type=int, default=4096, help="tokens of the prompt")
    add("--tokens", type=int, default=64, help="to generate")
    add("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    torch.manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, (1, options.context))
    times: dict[str, list[tuple[float, float]]] = {setup: [] for setup in SETUPS}
    for setup in SETUPS:
        time_generate(model, setup, prompt[:, :64], 2)
    for number in range(options.rounds):
        for setup in list(SETUPS)[:: -1 if number % 2 else 1]:
            times[setup].append(time_generate(model, setup, prompt, options.tokens))

    print(f"{options.model} in {options.dtype}, {options.context} + {options.tokens} tokens\n")
    print("| attention | first token, s | then tokens a second | whole call, s | ratio |")
    print("| --- | --: | --: | --: | --: |")
    for setup, runs in times.items():
        first, rest = map(statistics.median, zip(*runs, strict=True))
        whole, baseline = (statistics.median(map(sum, r)) for r in (runs, times["sdpa"]))
        print(
            f"| {setup} | {first:.2f} | {(options.tokens - 1) / rest:.1f} | {whole:.2f} | "
            f"{baseline / whole:.2f}x |"
        )


if __name__ == "__main__":
    main()
