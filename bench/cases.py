"""What is timed: the program's standard cases, and the types of each precision class."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any


class BenchError(Exception):
    """A failure whose message names the cause."""


def run_command(main: Callable[[], object]) -> None:
    """Ends with a failure's message, and no traceback."""
    try:
        main()
    except (BenchError, OSError) as failure:
        sys.exit(f"bench: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)


@dataclass(frozen=True)
class Precision:
    """The cache types that compete with each other. A peer gets the best of its own."""

    ours: str
    pytorch: tuple[str, ...]
    onnxruntime: tuple[str, ...]
    ggml: tuple[str, ...]
    tolerance: float  # relative L2 error: loose for rounding, far below that of a wrong result


PRECISIONS = {
    "16": Precision("bf16", ("bfloat16", "float32"), ("float32",), ("f16", "bf16"), 0.05),
    "8": Precision("int8", (), (), ("q8_0",), 0.1),
    "4": Precision("int4", (), (), ("q4_0",), 0.5),
    "32": Precision("f32", ("float32",), ("float32",), ("f32",), 0.001),
}


@dataclass(frozen=True)
class Case:
    """Causal attention, in which queries is either 1 or tokens."""

    name: str
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    queries: int
    tokens: int
    layers: int
    latent: bool = False  # MLA, whose values are the front of its keys


def output_of(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise BenchError(f"{command[0]} ended with {done.returncode}: {done.stderr.strip()}")
    return done.stdout.strip()


def bench_attention(program: Path, *options: str) -> Any:
    return json.loads(output_of(program, "bench", "attention", "--json", *options))


def list_cases(program: Path, precision: Precision) -> list[Case]:
    rows = bench_attention(program, "--list", "--kv", precision.ours)["cases"]
    return [Case(**{field.name: row[field.name] for field in fields(Case)}) for row in rows]


def choose_cases(known: list[Case], names: list[str]) -> list[Case]:
    known_names = [case.name for case in known]
    for name in names:
        if name not in known_names:
            raise BenchError(f"there is no case '{name}'; the cases are {', '.join(known_names)}")
    return [case for case in known if case.name in names or not names]
