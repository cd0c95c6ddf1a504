"""Times a whole model in writehead and in ik_llama.cpp's llama-bench, in interleaved rounds.

The table goes to standard output, and progress to standard error."""

import argparse
import json
import shlex
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench.__main__ import count, cpu_name
from bench.cases import BenchError, output_of, run_command
from bench.report import counted

PEER_OPTIONS = "-fa 1 -rtr 1 -thp 1 -ub 256"
LONG = 4096  # below this many tokens, the target is only to be no slower

Test = tuple[str, int]  # "prefill" and its tokens, or "decode" and the tokens before it
Speeds = dict[Test, float]


@dataclass(frozen=True)
class Precision:
    ours: str
    peer_caches: tuple[str, ...]
    long_targets: dict[str, float]


# By the type of the peer's weights.
PRECISIONS = {
    "bf16": Precision("bf16", ("f16", "bf16"), {"prefill": 2, "decode": 1.5}),
    "q8_0": Precision("int8", ("q8_0",), {"prefill": 2, "decode": 3}),
}


@dataclass
class Entry:
    """writehead, or the peer with one type of cache."""

    precision: str
    peer_cache: str | None
    measure: Callable[[], Speeds]
    rounds: list[Speeds] = field(default_factory=list)

    def speed(self, test: Test) -> float:
        return statistics.median(speeds[test] for speeds in self.rounds)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench.model",
        description=__doc__,
        epilog="example:\n  python -m bench.model HuggingFaceTB/SmolLM2-135M-Instruct "
        "--peer ../ik_llama.cpp/build --bf16 smollm2-bf16.gguf",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, program = parser.add_argument, Path(__file__).parents[1] / "build/writehead"
    add("model", metavar="MODEL", help="a folder, or a name on the hub")
    add("--peer", type=Path, required=True, metavar="PATH", help="llama-bench, or its build folder")
    for name, precision in PRECISIONS.items():
        add(f"--{name}", type=Path, metavar="GGUF", help=f"to set against our {precision.ours}")
    add("--program", type=Path, default=program, metavar="FILE", help="default: build/writehead")
    add(
        "--prefill", type=int, nargs="*", default=[512, LONG], metavar="N", help="default: 512 4096"
    )
    add("--depth", type=int, nargs="*", default=[0, LONG], metavar="N", help="default: 0 4096")
    add("--decode", type=count, default=64, metavar="N", help="tokens at each depth (default: 64)")
    add("--peer-options", default=PEER_OPTIONS, metavar="TEXT", help=f"default: {PEER_OPTIONS}")
    add("--threads", type=count, metavar="N", help="for both programs (default: writehead's)")
    add("--rounds", type=count, default=3, metavar="N", help="default: 3")
    return parser


def find_peer(path: Path) -> Path:
    for candidate in path, path / "bin/llama-bench", path / "build/bin/llama-bench":
        if candidate.is_file():
            return candidate.resolve()
    raise BenchError(f"there is no llama-bench in {path}")


def listed(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))


def measure_ours(options: argparse.Namespace, kind: str) -> Speeds:
    """One run of each test, as in the peer. Without --threads, it settles their number."""
    report = json.loads(
        output_of(
            *(options.program.resolve(), "bench", "model", options.model, "--json", "--seconds=0"),
            *(f"--weights={kind}", f"--kv={kind}", f"--decode={options.decode}"),
            f"--tokens={listed(sorted({*options.prefill, *options.depth}))}",
            *([f"--threads={options.threads}"] if options.threads else []),
        )
    )
    options.threads = report["threads"]
    return {
        (phase, case["tokens"]): case[f"{phase}_tokens_per_second"]
        for case in report["cases"]
        for phase in ("prefill", "decode")
    }


def measure_peer(options: argparse.Namespace, gguf: Path, cache: str) -> Speeds:
    depths = [word for n in options.depth if n for word in ("-gp", f"{n},{options.decode}")]
    output = output_of(
        *(options.peer, "-m", gguf, "-o", "json", "-r", "1", "-t", str(options.threads)),
        *("-ctk", cache, "-ctv", cache, *shlex.split(options.peer_options)),
        *("-p", listed(options.prefill or [0])),
        *("-n", str(options.decode if 0 in options.depth else 0), *depths),
    )
    try:
        rows = json.loads(output)
        return {("decode" if r["n_gen"] else "prefill", r["n_prompt"]): r["avg_ts"] for r in rows}
    except (ValueError, LookupError, TypeError) as error:
        raise BenchError(f"{options.peer} did not print its results as JSON: {error!r}") from error


def choose_entries(options: argparse.Namespace) -> list[Entry]:
    entries = []
    for name, precision in PRECISIONS.items():
        if not (gguf := getattr(options, name)):
            continue
        if not gguf.is_file():
            raise BenchError(f"--{name}: there is no file {gguf}")
        entries.append(Entry(name, None, partial(measure_ours, options, precision.ours)))
        for cache in precision.peer_caches:
            entries.append(Entry(name, cache, partial(measure_peer, options, gguf, cache)))
    if not entries:
        raise BenchError(f"give the peer a GGUF, with --{' or --'.join(PRECISIONS)}")
    return entries


def table_row(ours: Entry, entries: list[Entry], test: Test) -> list[str]:
    phase, tokens = test
    precision = PRECISIONS[ours.precision]
    peers = [e for e in entries if e.precision == ours.precision and e.peer_cache]
    peer = max(peers, key=lambda entry: entry.speed(test))
    ratio = ours.speed(test) / peer.speed(test)
    target = precision.long_targets[phase] if tokens >= LONG else 1
    return [
        precision.ours,
        f"prefill {tokens:,}" if phase == "prefill" else f"decode at {tokens:,}",
        f"{ours.speed(test):,.1f}",
        f"{peer.speed(test):,.1f}",
        str(peer.peer_cache),
        f"**{ratio:.2f}x**",
        f"{target:g}x, {'met' if ratio >= target else 'missed'}",
    ]


def run(options: argparse.Namespace) -> None:
    tests = [("prefill", n) for n in options.prefill] + [("decode", n) for n in options.depth]
    if not tests or any(tokens < (phase == "prefill") for phase, tokens in tests):
        raise BenchError("give a --prefill of at least 1, or a --depth of at least 0")
    options.peer = find_peer(options.peer)
    entries = choose_entries(options)
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for entry in entries[:: -1 if number % 2 else 1]:  # so that a drift favours no one
            entry.rounds.append(entry.measure())
    table = [
        ["precision", "test", "writehead", "peer", "peer's cache", "ratio", "target"],
        ["---", "---", "--:", "--:", "---", "--:", "---"],
        *(table_row(e, entries, test) for e in entries if not e.peer_cache for test in tests),
    ]
    print(
        f"Tokens a second, the median of {counted(options.rounds, 'round')}: {options.model}, "
        f"{counted(options.threads, 'thread')}, {cpu_name()}.\n"
    )
    print(*(f"| {' | '.join(line)} |" for line in table), sep="\n")


if __name__ == "__main__":
    run_command(lambda: run(make_parser().parse_args()))
