"""Runs writehead, and other programs, for their output."""

import json
import platform
import re
import subprocess
from functools import cached_property
from pathlib import Path
from typing import Any

from bench.command import BenchError


def output_of(*command: str | Path) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BenchError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise BenchError(f"{command[0]} ended with {done.returncode}: {done.stderr.strip()}")
    return done.stdout.strip()


def find_peer(path: Path, name: str) -> Path:
    """A program of llama.cpp, from its own path or from that of its build or source folder."""
    for candidate in path, path / "bin" / name, path / "build/bin" / name:
        if candidate.is_file():
            return candidate.resolve()
    raise BenchError(f"there is no {name} in {path}")


def cpu_name() -> str:
    found = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1].strip() if found else platform.machine()


class Program:
    """A build of writehead, and the number of threads that it and its peers run with."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        self.path = path.resolve()
        self.chosen_threads = threads

    def json(self, *words: str | Path) -> Any:
        return json.loads(output_of(self.path, *words, "--json"))

    def bench(self, *words: str | Path) -> Any:
        return self.json("bench", *words, f"--threads={self.threads}")

    def version(self) -> str:
        return output_of(self.path, "--version").split()[-1]

    @cached_property
    def defaults(self) -> Any:
        return self.json("bench", "attention", "--tokens=1", "--layers=1", "--seconds=0")

    @property
    def threads(self) -> int:
        return self.chosen_threads or int(self.defaults["threads"])

    @property
    def isa(self) -> str:
        return str(self.defaults["isa"])
