"""Times writehead on the caller's row-major tensors, from Python and from C, against PyTorch."""

import functools
import statistics
from dataclasses import dataclass
from typing import Any

import torch

import writehead
from bench.cases import STANDARD_CASES, Case, choose_cases
from bench.command import BenchError, Parser, progress, run_command
from bench.contenders import Contender, Library, Variant, Workload, Writehead, median_seconds
from bench.contest import Method, contest
from bench.peer_pytorch import PyTorch, make_tensors, tensor_workload
from bench.program import Program
from bench.rounds import interleave
from bench.tables import (
    counted,
    figure,
    heading,
    mean_and_range,
    paragraphs,
    summary_table,
    table,
    times,
)

TYPES = ["bf16", "f16", "f32"]
SUMMARISED = "bf16 from PyTorch"


@dataclass
class Binding(Library):
    backward: bool

    def version(self) -> str:
        return writehead.__version__

    def prepare(self, case: Case, variant: Variant, threads: int) -> Workload:
        torch.set_num_threads(threads)
        q, keys, values = make_tensors(case, variant["type"])
        layers = [(q, k, v[..., : case.value_dim]) for k, v in zip(keys, values, strict=True)]
        attend = functools.partial(writehead.attention, causal=True)
        return tensor_workload(case, attend, layers, self.backward)


def choose_ours(program: Program, types: list[str], backward: bool) -> list[Contender]:
    ours: list[Contender] = []
    for name in types:
        ours.append(Binding(f"{name} from PyTorch", (name,), backward))
        if not backward:
            ours.append(Writehead(f"{name} from C", (name,), program, plain=True))
    return ours


def compare(
    case: Case, ours: list[Contender], backward: bool, method: Method
) -> dict[str, tuple[float, float]]:
    """The microseconds of each of ours, and its ratio to PyTorch's best form."""
    # PyTorch may answer a 16-bit type with f32, where that is faster.
    peers = {
        own.name: [PyTorch(f"PyTorch {t}", (t,), backward) for t in sorted({*own.types, "f32"})]
        for own in ours
    }
    best_times = contest(case, ours, list(peers.values()), method)
    found = {}
    for name, forms in peers.items():
        time = best_times[name]["microseconds"]
        theirs = [t for peer in forms if (t := best_times[peer.name]["microseconds"])]
        if not time or not theirs:
            raise BenchError(f"{case.name}, {name}, has no right result to compare")
        found[name] = time, min(theirs) / time
    return found


def time_tiny_calls(method: Method) -> str:
    q, k = torch.rand(1, 4, 1, 32), torch.rand(1, 2, 16, 32)
    calls = {
        "PyTorch": functools.partial(writehead.attention, q, k, k),
        "NumPy": functools.partial(writehead.attention, q.numpy(), k.numpy(), k.numpy()),
    }
    rounds = interleave(calls, lambda n: median_seconds(calls[n], method.seconds), method.rounds)
    each = (f"{1e6 * statistics.median(own):.1f} µs from {name}" for name, own in rounds.items())
    return f"A call on 4/2 heads of 32 and 16 keys takes {' and '.join(each)}."


def report(results: dict[str, Any], ours: list[Contender], backward: bool) -> str:
    rows = [
        [case, *(f"{figure(time)} ({times(ratio)})" for time, ratio in found.values())]
        for case, found in results.items()
    ]
    ratios = {own.name: [found[own.name][1] for found in results.values()] for own in ours}
    means = (f"**{times(statistics.geometric_mean(own))}**" for own in ratios.values())
    summary = {}
    if len(results) == STANDARD_CASES and SUMMARISED in ratios:
        what = f"Caller's tensors, {SUMMARISED}{', with backward' * backward}, against PyTorch"
        summary[what] = mean_and_range(ratios[SUMMARISED])
    rows.append(["geometric mean", *means])
    return paragraphs(table(["case", *ratios], rows), summary_table(summary))


def main() -> None:
    parser = Parser("bench.from_python", __doc__)
    parser.add_program()
    parser.add_cases()
    parser.add("--types", "of the tensors", nargs="+", choices=TYPES, default=TYPES)
    parser.add("--backward", "time the forward and backward passes together", action="store_true")
    parser.add_threads()
    parser.add_rounds()
    parser.add_seconds(0.15)
    options = parser.parse_args()
    program, backward = Program(options.program, options.threads), options.backward
    cases = choose_cases(program, "bf16", options.cases)
    ours = choose_ours(program, list(dict.fromkeys(options.types)), backward)
    method = Method(program.threads, options.seconds, options.rounds)

    # The first gradient imports much of PyTorch, which must not land in a timing.
    leaf = torch.ones(1, requires_grad=True)
    torch.autograd.grad(2 * leaf, leaf, leaf)
    results = {}
    for number, case in enumerate(cases, 1):
        progress(f"[{number}/{len(cases)}] {case.name}")
        results[case.name] = compare(case, ours, backward, method)

    text = paragraphs(report(results, ours, backward), "" if backward else time_tiny_calls(method))
    unit = f"Microseconds a layer{', forward and backward' * backward}, and speed-up"
    conditions = f"PyTorch {torch.__version__}", writehead.isa(), counted(method.threads, "thread")
    print(paragraphs(heading(unit, method.rounds, *conditions), text))


if __name__ == "__main__":
    run_command(main)
