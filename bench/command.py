"""What every benchmark has as a command: its common options, its progress and its failure.

Markdown goes to standard output, and progress to standard error."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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


def progress(text: str) -> None:
    print(text, file=sys.stderr)


def count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1 << 20:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to {1 << 20}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) <= 3600:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 0 to 3600")
    return float(text)


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write '{text}'")
    return path


class Parser(argparse.ArgumentParser):
    """The options of `python -m MODULE`. The help gives each default that says something."""

    def __init__(self, module: str, about: str | None) -> None:
        super().__init__(f"python -m {module}", description=about)

    def add(self, name: str, about: str, **settings: object) -> None:
        if default := settings.get("default"):
            shown = " ".join(map(str, default)) if isinstance(default, list) else default
            about += f" (default: {shown})"
        self.add_argument(name, help=about, **settings)  # type: ignore[arg-type]

    def add_program(self) -> None:
        build = Path(os.environ.get("WRITEHEAD_BUILD", ROOT / "build"))
        self.add("--program", "writehead", type=Path, default=build / "writehead", metavar="FILE")

    def add_model(self) -> None:
        self.add("model", "a folder, or a name on the hub", nargs="?", default=MODEL)

    def add_threads(self) -> None:
        self.add("--threads", "for all (default: writehead's choice)", type=count, metavar="N")

    def add_rounds(self) -> None:
        self.add("--rounds", "timings of each contender", type=count, default=3, metavar="N")

    def add_seconds(self, default: float) -> None:
        self.add("--seconds", "of each timing", type=seconds, default=default, metavar="S")

    def add_cases(self) -> None:
        about = "of 'writehead bench attention --list' (default: all)"
        self.add("--cases", about, nargs="+", action="extend", default=[], metavar="NAME")
