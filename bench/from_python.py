"""Times writehead.attention against scaled_dot_product_attention, in one process."""

import argparse
import functools
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import writehead
from bench.cases import (
    PRECISIONS,
    BenchError,
    Case,
    Precision,
    choose_cases,
    list_cases,
    run_command,
)
from bench.contenders import (
    Contender,
    Measurement,
    Variant,
    Workload,
    combinations,
    time_passes,
    time_workload,
)
from bench.data import relative_error
from bench.peer_pytorch import PyTorch, as_rows, make_tensors, sdpa_form
from bench.rounds import Method, contest

# PyTorch may answer a 16-bit type with float32, where that is faster.
TYPES = {
    "bf16": Precision("bfloat16", ("bfloat16", "float32"), (), (), 0.05),
    "f16": Precision("float16", ("float16", "float32"), (), (), 0.005),
    "f32": Precision("float32", ("float32",), (), (), 0.001),
}
FORWARD_TARGETS = {"bf16": 3.0, "f16": 1.5, "f32": 1.5}
BACKWARD_TARGET = 1.5

shared_tensors = functools.lru_cache(maxsize=2)(make_tensors)


@dataclass
class Caller(Contender):
    name: str
    backward: bool

    def version(self) -> str:
        return writehead.__version__ if self.name == "writehead" else torch.__version__

    def variants(self, case: Case, precision: Precision) -> list[Variant]:
        if self.name == "writehead":
            return combinations(type=(precision.ours,))
        return PyTorch().variants(case, precision)

    def measure(self, case: Case, variant: Variant, threads: int, seconds: float) -> Measurement:
        q, keys, values = shared_tensors(case, variant["type"])
        attend: Any = functools.partial(writehead.attention, causal=True)
        if self.name == "writehead":
            values = [v[..., : case.value_dim] for v in values]
        else:
            q, attend = sdpa_form(case, variant, threads, q)
        layers = [
            [x.detach().requires_grad_(self.backward) for x in (q, k, v)]
            for k, v in zip(keys, values, strict=True)
        ]
        d_out = torch.rand(*q.shape[:3], values[0].shape[3]).to(q.dtype)
        out = torch.empty(0)

        def run() -> None:
            nonlocal out
            for inputs in layers:
                out = attend(*inputs)
                if self.backward:
                    torch.autograd.grad(out, inputs, d_out)

        workload = Workload(run, lambda: as_rows(case, out))
        microseconds, rows = time_workload(case, workload, seconds)
        return Measurement(microseconds, relative_error(case, rows))


def compare(cases: list[Case], name: str, backward: bool, method: Method) -> None:
    print(
        f"\n{name}, {'forward and backward' if backward else 'forward'}, in microseconds a layer\n"
    )
    print("| case | writehead | PyTorch | its best form | ratio |\n| --- | --: | --: | --- | --: |")
    callers: list[Contender] = [Caller("writehead", backward), Caller("PyTorch", backward)]
    ratios = []
    for case in cases:
        ours, theirs = contest(case, callers, method).values()
        if not ours["microseconds"] or not theirs["microseconds"]:
            raise BenchError(f"{case.name} has no right result to compare")
        ratios.append(theirs["microseconds"] / ours["microseconds"])
        print(
            f"| {case.name} | {ours['microseconds']:,.0f} | {theirs['microseconds']:,.0f} | "
            f"{', '.join(theirs['variant'].values())} | {ratios[-1]:.2f}x |",
            flush=True,
        )
    target = BACKWARD_TARGET if backward else FORWARD_TARGETS[name]
    print(
        f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}x (target {target:g}x), "
        f"least {min(ratios):.2f}x"
    )


def time_tiny_call() -> None:
    q, k = torch.rand(1, 4, 1, 32), torch.rand(1, 2, 16, 32)
    for name, inputs in ("PyTorch", (q, k, k)), ("NumPy", (q.numpy(), k.numpy(), k.numpy())):
        seconds = statistics.median(
            time_passes(functools.partial(writehead.attention, *inputs), 0.3)
        )
        print(f"A tiny call on {name} (4/2 heads of 32, 16 keys): {1e6 * seconds:.1f} microseconds")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.from_python", description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/writehead"), help="it lists the cases")
    add("--cases", nargs="+", default=[], metavar="NAME", help="default: all")
    add("--types", nargs="+", choices=TYPES, default=list(TYPES))
    add("--backward", action="store_true", help="time the forward and backward passes together")
    add("--rounds", type=int, default=3)
    add("--seconds", type=float, default=0.15, help="of each timing")
    options = parser.parse_args()
    cases = choose_cases(list_cases(options.program, PRECISIONS["16"]), options.cases)
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, {writehead.isa()}")
    time_tiny_call()
    for name in options.types:
        method = Method(TYPES[name], torch.get_num_threads(), options.seconds, options.rounds)
        compare(cases, name, options.backward, method)


if __name__ == "__main__":
    run_command(main)
