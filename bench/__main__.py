"""Times writehead's attention against PyTorch, ONNX Runtime, vLLM and builds of ggml."""

import argparse
import json
import platform
import re
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench import chart, report
from bench.cases import choose_cases
from bench.command import BenchError, Parser, output_file, progress, run_command
from bench.contenders import Contender, Writehead
from bench.contest import Method, contest
from bench.peer_ggml import Ggml, compile_driver, runnable_types
from bench.peer_onnxruntime import OnnxRuntime
from bench.peer_pytorch import PyTorch
from bench.peer_vllm import Vllm
from bench.program import Program, cpu_name

PYTORCH, ONNX_RUNTIME, VLLM = "PyTorch", "ONNX-Runtime", "vLLM"
OPTIONAL = (report.PLAIN, PYTORCH, ONNX_RUNTIME)


@dataclass(frozen=True)
class Precision:
    """The cache types that compete with each other."""

    ours: str
    ggml: tuple[str, ...]
    vllm: tuple[str, ...] = ()
    pytorch: tuple[str, ...] = ()
    onnxruntime: tuple[str, ...] = ()


PRECISIONS = {
    "16": Precision("bf16", ("f16", "bf16"), ("f16", "bf16"), ("bf16", "f32"), ("f32",)),
    "8": Precision("int8", ("q8_0",), ("fp8_e4m3", "fp8_e5m2")),
    "4": Precision("int4", ("q4_0",)),
    "32": Precision("f32", ("f32",), ("f32",), ("f32",), ("f32",)),
}


def ggml_build(text: str) -> tuple[str, Path]:
    found = re.fullmatch(r"([\w.+-]+)=(.+)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=PATH, with one word as the NAME")
    return found[1], Path(found[2]).expanduser().resolve()


def make_parser() -> Parser:
    parser = Parser("bench", __doc__)
    add = parser.add
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_program()
    parser.add_cases()
    add("--ggml", "builds of ggml to include", type=ggml_build, metavar="NAME=PATH", **many)
    add("--vllm", "the library of vLLM's CPU operators", type=Path, nargs="?", metavar="FILE")
    add("--skip", f"any of {', '.join(OPTIONAL)}", choices=OPTIONAL, metavar="NAME", **many)
    add("--precision", "bits a cached value", choices=PRECISIONS, default="16")
    parser.add_threads()
    parser.add_rounds()
    parser.add_seconds(0.2)
    add("--brief", "show only each case's fastest peer", action="store_true")
    add("--json", "save every measurement", type=output_file, metavar="FILE")
    add("--chart", "save the chart, as SVG", type=output_file, metavar="FILE")
    add("--load", "report on saved measurements, and time nothing", type=Path, metavar="FILE")
    return parser


def choose_peers(options: argparse.Namespace, isa: str, scratch: Path) -> list[Contender]:
    types = PRECISIONS[options.precision]
    ggml_types = runnable_types(types.ggml, isa)
    peers: list[Contender] = []
    for name, build in options.ggml:
        if name in (report.PAGED, *OPTIONAL, VLLM, *(peer.name for peer in peers)):
            raise BenchError(f"two contenders are named '{name}'; give --ggml another NAME")
        driver = scratch / f"{name}.so"
        compile_driver(build, driver)
        peers.append(Ggml(name, ggml_types, build, driver))
    if options.vllm:
        peers.append(Vllm(VLLM, types.vllm, options.vllm))
    peers += [PyTorch(PYTORCH, types.pytorch), OnnxRuntime(ONNX_RUNTIME, types.onnxruntime)]
    return [peer for peer in peers if peer.types and peer.name not in options.skip]


def measure(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    program, our_type = (
        Program(options.program, options.threads),
        PRECISIONS[options.precision].ours,
    )
    cases = choose_cases(program, our_type, options.cases)
    ours = [Writehead(report.PAGED, (our_type,), program)]
    if report.PLAIN not in options.skip and not our_type.startswith("int"):
        ours.append(Writehead(report.PLAIN, (our_type,), program, plain=True))
    peers = choose_peers(options, program.isa, scratch)
    method = Method(program.threads, options.seconds, options.rounds)
    results = {
        "cpu": cpu_name(),
        "isa": program.isa,
        "system": platform.platform(),
        "versions": {contender.name: contender.version() for contender in [*ours, *peers]},
        "precision": options.precision,
        **asdict(method),
        "cases": [],
    }
    for number, case in enumerate(cases, 1):
        progress(f"[{number}/{len(cases)}] {case.name}")
        best_times = contest(case, ours, [peers], method)
        results["cases"].append({**asdict(case), "contenders": best_times})
    return results


def load(path: Path) -> Any:
    try:
        results = json.loads(path.read_bytes())
        report.markdown(results)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BenchError(f"{path} is not a file from --json: {error!r}") from error
    return results


def main() -> None:
    options = make_parser().parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = load(options.load) if options.load else measure(options, Path(scratch))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.markdown(results, options.brief))
    if failed := [r.case for r in report.read_rows(results) if report.PAGED not in r.microseconds]:
        raise BenchError(f"writehead has no result for {', '.join(failed)}")
    if options.chart:
        options.chart.write_text(chart.draw(results), encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
