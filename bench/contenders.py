"""The things that are timed. Each measurement is a process that ends before the next starts."""

import importlib.metadata
import importlib.util
import itertools
import math
import multiprocessing
import os
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.cases import BenchError, Case, Precision, bench_attention, output_of
from bench.data import Array, checked_rows, relative_error

WARM_UP_SHARE = 0.25  # of the timed seconds, as in the program

# One way to call a contender, such as {"type": "f16", "layout": "by head"}.
Variant = dict[str, str]


def combinations(**choices: tuple[str, ...]) -> list[Variant]:
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


@dataclass(frozen=True)
class Measurement:
    microseconds: float  # for one layer
    relative_error: float
    details: dict[str, Any] = field(default_factory=dict)


class Contender(ABC):
    name: str

    @abstractmethod
    def version(self) -> str:
        """Raises BenchError if the contender cannot run at all."""

    @abstractmethod
    def variants(self, case: Case, precision: Precision) -> list[Variant]: ...

    @abstractmethod
    def measure(
        self, case: Case, variant: Variant, threads: int, seconds: float
    ) -> Measurement: ...


@dataclass
class Writehead(Contender):
    name: str
    program: Path
    plain: bool

    DETAILS = ("floor_microseconds", "bound", "bytes_per_second", "operations_per_second")

    def version(self) -> str:
        return output_of(self.program, "--version").split()[-1]

    def variants(self, case: Case, precision: Precision) -> list[Variant]:
        quantised = precision.ours.startswith("int")
        return [] if self.plain and quantised else combinations(type=(precision.ours,))

    def measure(self, case: Case, variant: Variant, threads: int, seconds: float) -> Measurement:
        options = [f"--case={case.name}", f"--kv={variant['type']}", f"--threads={threads}"]
        options += [f"--seconds={seconds}", *["--plain"] * self.plain]
        result = bench_attention(self.program, *options)
        error = math.nan if result["relative_error"] is None else result["relative_error"]
        return Measurement(result["microseconds"], error, {k: result[k] for k in self.DETAILS})


@dataclass(frozen=True)
class Workload:
    run: Callable[[], object]  # attention over each layer in turn
    output: Callable[[], Array]  # the last layer's [batch][queries][heads][value_dim or more]


def time_passes(run: Callable[[], object], seconds: float) -> list[float]:
    """The seconds of each of one or more passes."""
    marks = [time.perf_counter()]
    while len(marks) == 1 or marks[-1] - marks[0] < seconds:
        run()
        marks.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(marks)]


def time_workload(case: Case, workload: Workload, seconds: float) -> tuple[float, Array]:
    """The microseconds of a layer, and the rows of the output that are checked."""
    time_passes(workload.run, WARM_UP_SHARE * seconds)
    median = statistics.median(time_passes(workload.run, seconds))
    return 1e6 * median / case.layers, checked_rows(case, workload.output())


class Peer(Contender):
    """Another implementation, which is loaded only in the processes that time it."""

    start_method = "spawn"

    @abstractmethod
    def prepare(self, case: Case, variant: Variant, threads: int) -> Workload: ...

    def time_here(
        self, case: Case, variant: Variant, threads: int, seconds: float
    ) -> tuple[float, Array]:
        os.dup2(2, 1)  # what a peer prints must not land in the table
        try:
            return time_workload(case, self.prepare(case, variant, threads), seconds)
        except Exception as error:  # each peer has exception types of its own
            raise BenchError(f"{type(error).__name__}: {error}") from None

    def measure(self, case: Case, variant: Variant, threads: int, seconds: float) -> Measurement:
        with ProcessPoolExecutor(1, multiprocessing.get_context(self.start_method)) as process:
            timing = process.submit(self.time_here, case, variant, threads, seconds)
            try:
                microseconds, rows = timing.result()
            except BrokenProcessPool:
                raise BenchError("its process died") from None
        return Measurement(microseconds, relative_error(case, rows))


def package_version(contender: str, *modules: str) -> str:
    """The first module's version, without importing it."""
    for module in modules:
        if not importlib.util.find_spec(module):
            raise BenchError(f"{module} is not installed; install it, or use --skip {contender}")
    return importlib.metadata.version(importlib.metadata.packages_distributions()[modules[0]][0])
