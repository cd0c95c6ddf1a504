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
    Target,
    counted,
    figure,
    heading,
    mean_target,
    paragraphs,
    table,
    targets_table,
    times,
)

FORWARD_GOALS = {"bf16": 3.0, "f16": 1.5, "f32": 1.5}
BACKWARD_GOAL = 1.5
TINY_CALL_GOAL = 15  # microseconds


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
    races = {
        own.name: [PyTorch(f"PyTorch {t}", (t,), backward) for t in sorted({*own.types, "f32"})]
        for own in ours
    }
    standings = contest(case, ours, list(races.values()), method)
    found = {}
    for name, race in races.items():
        time = standings[name]["microseconds"]
        theirs = [t for peer in race if (t := standings[peer.name]["microseconds"])]
        if not time or not theirs:
            raise BenchError(f"{case.name}, {name}, has no right result to compare")
        found[name] = time, min(theirs) / time
    return found


def time_tiny_calls(method: Method) -> list[Target]:
    q, k = torch.rand(1, 4, 1, 32), torch.rand(1, 2, 16, 32)
    calls = {
        "PyTorch": functools.partial(writehead.attention, q, k, k),
        "NumPy": functools.partial(writehead.attention, q.numpy(), k.numpy(), k.numpy()),
    }
    rounds = interleave(calls, lambda n: median_seconds(calls[n], method.seconds), method.rounds)
    return [
        Target(
            f"A call from {name} on 4/2 heads of 32 and 16 keys",
            TINY_CALL_GOAL,
            1e6 * statistics.median(seconds),
            unit=" µs",
            is_ceiling=True,
        )
        for name, seconds in rounds.items()
    ]


def report(
    results: dict[str, Any], ours: list[Contender], backward: bool
) -> tuple[str, list[Target]]:
    rows = [
        [case, *(f"{figure(time)} ({times(ratio)})" for time, ratio in found.values())]
        for case, found in results.items()
    ]
    means = [
        mean_target(
            f"Caller's tensors, {own.name}{', with backward' * backward}, against PyTorch",
            BACKWARD_GOAL if backward else FORWARD_GOALS[own.types[0]],
            {case: found[own.name][1] for case, found in results.items()},
        )
        for own in ours
    ]
    rows.append(["geometric mean", *(f"**{times(mean.measured)}**" for mean in means)])
    text = table(["case", *(own.name for own in ours)], rows)
    return text, means if len(results) == STANDARD_CASES else []


def main() -> None:
    parser = Parser("bench.from_python", __doc__)
    parser.add_program()
    parser.add_cases()
    types = list(FORWARD_GOALS)
    parser.add("--types", "of the tensors", nargs="+", choices=types, default=types)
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

    text, targets = report(results, ours, backward)
    targets += [] if backward else time_tiny_calls(method)
    unit = f"Microseconds a layer{', forward and backward' * backward}, and the lead over PyTorch"
    conditions = f"PyTorch {torch.__version__}", writehead.isa(), counted(method.threads, "thread")
    print(paragraphs(heading(unit, method.rounds, *conditions), text, targets_table(targets)))


if __name__ == "__main__":
    run_command(main)
