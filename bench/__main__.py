"""Times writehead's attention against PyTorch, ONNX Runtime and builds of ggml.

The table goes to standard output, and progress to standard error."""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench import chart, report
from bench.cases import (
    PRECISIONS,
    BenchError,
    bench_attention,
    choose_cases,
    list_cases,
    run_command,
)
from bench.contenders import Contender, Writehead
from bench.peer_ggml import Ggml, compile_driver
from bench.peer_onnxruntime import OnnxRuntime
from bench.peer_pytorch import PyTorch
from bench.rounds import Method, contest

OPTIONAL = (report.PLAIN, PyTorch.name, OnnxRuntime.name)


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to 1024")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) <= 3600:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0 to 3600")
    return float(text)


def ggml_build(text: str) -> tuple[str, Path]:
    found = re.fullmatch(r"([\w.+-]+)=(.+)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=PATH, with one word as the NAME")
    return found[1], Path(found[2]).expanduser().resolve()


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write '{text}'")
    return path


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog="example:\n  python -m bench --ggml ik=../ik_llama.cpp --json results.json",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, program = parser.add_argument, Path(__file__).parents[1] / "build/writehead"
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--program", type=Path, default=program, metavar="FILE", help="default: build/writehead")
    add("--cases", metavar="NAME", help="default: all of 'bench attention --list'", **many)
    add("--ggml", type=ggml_build, metavar="NAME=PATH", help="builds of ggml to include", **many)
    add("--skip", choices=OPTIONAL, metavar="NAME", help=f"any of {', '.join(OPTIONAL)}", **many)
    add("--precision", choices=PRECISIONS, default="16", help="bits a cached value (default: 16)")
    add("--threads", type=count, metavar="N", help="for every contender (default: writehead's)")
    add("--rounds", type=count, default=3, metavar="N", help="default: 3")
    add("--seconds", type=seconds, default=0.25, metavar="S", help="of each timing (default: 0.25)")
    add("--json", type=output_file, metavar="FILE", help="save every measurement")
    add("--chart", type=output_file, metavar="FILE", help="save the chart, as SVG")
    add("--load", type=Path, metavar="FILE", help="report on saved measurements, and time nothing")
    return parser


def choose_contenders(options: argparse.Namespace, scratch: Path) -> list[Contender]:
    contenders: list[Contender] = [
        Writehead(report.PAGED, options.program, plain=False),
        Writehead(report.PLAIN, options.program, plain=True),
        PyTorch(),
        OnnxRuntime(),
    ]
    for name, build in options.ggml:
        if any(contender.name == name for contender in contenders):
            raise BenchError(f"two contenders are named '{name}'; give --ggml another NAME")
        driver = scratch / f"{name}.so"
        compile_driver(build, driver)
        contenders.append(Ggml(name, build, driver))
    return [contender for contender in contenders if contender.name not in options.skip]


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1].strip() if found else platform.machine()


def measure(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    options.program = options.program.resolve()
    precision = PRECISIONS[options.precision]
    cases = choose_cases(list_cases(options.program, precision), options.cases)
    contenders = choose_contenders(options, scratch)
    defaults = bench_attention(options.program, "--case=small-256", "--seconds=0")
    threads = options.threads or defaults["threads"]
    method = Method(precision, threads, options.seconds, options.rounds)
    results = {
        "cpu": cpu_name(),
        "isa": defaults["isa"],
        "system": platform.platform(),
        "versions": {contender.name: contender.version() for contender in contenders},
        "precision": options.precision,
        "threads": threads,
        "seconds": options.seconds,
        "rounds": options.rounds,
        "cases": [],
    }
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr)
        results["cases"].append({**asdict(case), "contenders": contest(case, contenders, method)})
    return results


def load(path: Path) -> Any:
    try:
        results = json.loads(path.read_bytes())
        report.markdown(results)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BenchError(f"{path} is not a file from --json: {error!r}") from error
    return results


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        results = load(options.load) if options.load else measure(options, Path(scratch))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    print(report.markdown(results), end="")
    if options.chart:
        options.chart.write_text(chart.draw(results), encoding="utf-8")
    if failed := [r.case for r in report.read_rows(results) if report.PAGED not in r.microseconds]:
        raise BenchError(f"writehead has no result for {', '.join(failed)}")


if __name__ == "__main__":
    run_command(lambda: run(make_parser().parse_args()))
