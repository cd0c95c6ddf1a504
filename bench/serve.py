"""Times `writehead serve` against a llama-server, on one model at one precision.

The table goes to standard output, and progress to standard error."""

import argparse
import json
import os
import random
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench.__main__ import count, cpu_name, output_file
from bench.cases import run_command
from bench.serve_load import Measurement, measure, post, running

OURS, PEER, TOLD_PEER = "writehead", "peer", "peer-told"
# "shared" starts with the system prompt in the caches, and "cold" without it.
TARGETS = {"shared": 3.0, "cold": 3.0, "unshared": 1.5}
PEER_OPTIONS = "-rtr -thp --cache-ram 0"  # the fastest for ik_llama.cpp

# The types of our weights and cache, and of the peer's cache. The GGUF sets the peer's weights.
PRECISIONS = {"16": ("bf16", "bf16", "f16"), "8": ("int8", "int8", "q8_0")}

# With a space in front, each is one token in the usual vocabularies.
WORDS = (
    "the of and to in is that for it with as was on be by at this have from or one had not but "
    "what all were when we there can an your which their said if do will each about how up out"
)


def words(rng: random.Random, tokens: int) -> str:
    return "".join(" " + word for word in rng.choices(WORDS.split(), k=tokens))


@dataclass(frozen=True)
class Row:
    workload: str
    server: str
    result: Measurement


def command_of(server: str, tokens: int, options: argparse.Namespace) -> list[str | Path]:
    """tokens is the most in a request and its answer."""
    weights, cache, peer_cache = PRECISIONS[options.precision]
    threads = ["--threads", str(options.threads)]
    if server == OURS:
        types = ["--weights", weights, "--kv", cache]
        return [options.program, "serve", options.model, *types, *threads]
    slot_tokens = (tokens // 256 + 1) * 256
    return [
        *[options.peer, "--model", options.gguf, *threads, "--flash-attn", "on"],
        *["--parallel", str(options.clients), "--ctx-size", str(options.clients * slot_tokens)],
        *["--threads-http", str(options.clients + 2), "-ctk", peer_cache, "-ctv", peer_cache],
        *["--log-disable", *options.peer_options.split()],
    ]


def copy_fullest_slot(port: int, slots: int) -> None:
    """Gives all the peer's slots one slot's cache. Computing it in each would take minutes."""

    def act(slot: int, action: str, file: int) -> Any:
        return post(port, f"/slots/{slot}?action={action}", {"filename": str(file)})

    fullest = max(range(slots), key=lambda slot: act(slot, "save", slot)["n_saved"])
    for slot in range(slots):
        act(slot, "restore", fullest)


def run(server: str, workload: str, options: argparse.Namespace) -> Measurement:
    rng, unshared = random.Random(0), workload == "unshared"
    system = words(rng, 0 if unshared else options.system_tokens)
    own = options.prompt_tokens if unshared else options.question_tokens
    command = command_of(server, len(system.split()) + own + options.answer_tokens, options)
    with tempfile.TemporaryDirectory() as folder:
        if server == PEER:
            command += ["--slot-save-path", folder]
        if server == TOLD_PEER:  # it puts the file's text before every prompt itself
            Path(folder, "system").write_text(system)
            command, system = [*command, "--system-prompt-file", Path(folder, "system")], ""
        with running(command) as port:
            measure(port, [[(system if workload == "shared" else "") + "\n"]], 4)
            if (server, workload) == (PEER, "shared"):
                copy_fullest_slot(port, options.clients)
            clients = [
                [system + words(rng, own) for _ in range(options.requests)]
                for _ in range(options.clients)
            ]
            return measure(port, clients, options.answer_tokens)


def table(rows: list[Row]) -> str:
    ours = {row.workload: row.result for row in rows if row.server == OURS}
    lines = [
        "| workload | server | tokens/s | first token, median | p99 | writehead's lead | target |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in rows:
        result, lead, target = row.result, "", ""
        if row.workload in ours and row.server != OURS:
            lead = f"{ours[row.workload].tokens_per_second / result.tokens_per_second:.2f}x"
            target = f"{TARGETS[row.workload]:g}x"
        cells = [row.workload, row.server, f"{result.tokens_per_second:.0f}"]
        cells += [f"{result.first_token_median:.2f} s", f"{result.first_token_p99:.2f} s"]
        lines.append(f"| {' | '.join([*cells, lead, target])} |")
    return "\n".join(lines)


def tokens(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of tokens")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench.serve",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, program = parser.add_argument, Path(__file__).parents[1] / "build/writehead"
    add("model", help="a folder or a Hugging Face name")
    add("--program", type=Path, default=program, help="writehead")
    add("--peer", type=Path, help="a native build's llama-server")
    add("--gguf", type=Path, help="the same model for the peer, at the same precision")
    add("--peer-options", default=PEER_OPTIONS, help="more options for the peer")
    add("--precision", choices=PRECISIONS, default="16", help="bits of the weights and the cache")
    servers = [OURS, PEER, TOLD_PEER]
    add("--servers", nargs="+", choices=servers, default=servers, help="which to time")
    add(
        "--workloads",
        nargs="+",
        choices=TARGETS,
        default=["shared", "unshared"],
        help="which to time",
    )
    add("--threads", type=count, default=len(os.sched_getaffinity(0)), help="of each server")
    add("--clients", type=count, default=16, help="at once")
    add("--requests", type=count, default=2, help="from each client, in turn")
    add("--system-tokens", type=tokens, default=2048, help="that all shared prompts start with")
    add("--question-tokens", type=tokens, default=32, help="that follow those")
    add("--prompt-tokens", type=tokens, default=256, help="in an unshared prompt")
    add("--answer-tokens", type=tokens, default=64, help="in every answer")
    add("--json", type=output_file, help="write the results here too")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if bool(options.peer) != bool(options.gguf):
        parser.error("--peer and --gguf go together")
    rows = []
    for workload in options.workloads:
        for server in options.servers:
            if server == OURS or options.peer and (server == PEER or workload == "shared"):
                rows.append(Row(workload, server, run(server, workload, options)))
                print(rows[-1], file=sys.stderr)
    conditions = f"{options.clients} clients, {options.precision} bits, {options.threads} threads"
    print(f"{conditions}, {cpu_name()}\n\n{table(rows)}")
    if options.json:
        results = {"cpu": cpu_name(), "options": vars(options), "rows": list(map(asdict, rows))}
        options.json.write_text(json.dumps(results, indent=1, default=str))


if __name__ == "__main__":
    run_command(main)
