"""Times decode attention over a selection against the context, and sparse decoding where it cannot
help. All calls are through the Python package, on random data."""

import argparse
import functools
import statistics
from collections.abc import Callable

import torch

import writehead
from bench.command import Parser, count, run_command
from bench.contenders import median_seconds
from bench.rounds import interleave
from bench.tables import counted, figure, heading, paragraphs, table

HEADS, KV_HEADS, DIM = 32, 8, 128
SELECTIONS = 16  # that a pass goes through, so that the keys come from memory

Calls = list[Callable[[], object]]


def calls_at(keys: int, selected: int) -> dict[str, Calls]:
    q = torch.randn(1, HEADS, 1, DIM).bfloat16()
    k, v = (torch.randn(1, KV_HEADS, keys, DIM, dtype=torch.bfloat16) for _ in "kv")
    cache = writehead.KVCache(KV_HEADS, DIM, dtype="bf16", sparse=0.05)
    cache.append(k, v)
    calls: dict[str, Calls] = {
        "dense": [functools.partial(cache.attend, q, sparse=0)],
        "sparse, flat": [functools.partial(cache.attend, q)],
    }
    for unit, size in ("tiles", 64), ("keys", 1):
        orders = torch.rand(SELECTIONS, KV_HEADS, 1, keys // size).argsort()
        chosen = [writehead.Selection(o[..., : selected // size].int(), size) for o in orders]
        calls[f"{unit}, cache"] = [functools.partial(cache.attend, q, selection=s) for s in chosen]
        on_tensors = functools.partial(writehead.attention, q, k, v)
        calls[f"{unit}, tensors"] = [functools.partial(on_tensors, selection=s) for s in chosen]
    return calls


def microseconds(keys: int, options: argparse.Namespace) -> dict[str, float]:
    calls = calls_at(keys, options.selected)

    def time(name: str) -> float:
        own = calls[name]
        return 1e6 * median_seconds(lambda: [call() for call in own], options.seconds) / len(own)

    return {
        name: statistics.median(t) for name, t in interleave(calls, time, options.rounds).items()
    }


def main() -> None:
    parser = Parser("bench.selection", __doc__)
    parser.add("--keys", "of the context", type=count, nargs="+", default=[16384, 131072])
    parser.add("--selected", "keys for each KV head", type=count, default=2048, metavar="N")
    parser.add_threads()
    parser.add_rounds()
    parser.add_seconds(0.3)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads or torch.get_num_threads())
    results = {keys: microseconds(keys, options) for keys in options.keys}
    rows = [[f"{keys:,}", *map(figure, own.values())] for keys, own in results.items()]
    shape = f"{HEADS}/{KV_HEADS} heads of {DIM}", f"{options.selected:,} keys selected", "bf16"
    machine = writehead.isa(), counted(torch.get_num_threads(), "thread")
    title = heading("Microseconds from Python", options.rounds, *shape, *machine)
    print(paragraphs(title, table(["context", *results[options.keys[0]]], rows)))


if __name__ == "__main__":
    run_command(main)
