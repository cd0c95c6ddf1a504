"""The contest on one case: trials choose each peer's variants, then the rounds are interleaved."""

import statistics
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

from bench.cases import BenchError, Case, Precision
from bench.contenders import Contender, Measurement, Variant

TRIAL_SHARE = 0.2  # of a round's seconds

# A trial is short and so is noisy. A runner-up this close to the best enters the rounds too.
CLOSE = 1.25


@dataclass(frozen=True)
class Method:
    precision: Precision
    threads: int
    seconds: float
    rounds: int


@dataclass
class Entry:
    """One variant of a contender. A failure puts it out of the contest."""

    contender: Contender
    variant: Variant
    trial: float | None = None
    rounds: list[Measurement] = field(default_factory=list)
    failure: str | None = None

    def measure(self, case: Case, method: Method, seconds: float) -> Measurement | None:
        try:
            measured = self.contender.measure(case, self.variant, method.threads, seconds)
            if measured.relative_error <= method.precision.tolerance:  # false for NaN
                return measured
            self.failure = f"wrong output, with a relative error of {measured.relative_error:.2g}"
        except BenchError as error:
            self.failure = str(error)
        self.rounds.clear()
        variant = ", ".join(self.variant.values())
        print(f"{self.contender.name} ({variant}) is left out: {self.failure}", file=sys.stderr)
        return None

    def record(self) -> dict[str, Any]:
        return {
            "variant": self.variant,
            "trial": self.trial,
            "rounds": [asdict(measured) for measured in self.rounds],
            "failure": self.failure,
        }


def finalists(entries: list[Entry], case: Case, method: Method) -> list[Entry]:
    if len(entries) == 1:
        return entries
    for entry in entries:
        if measured := entry.measure(case, method, TRIAL_SHARE * method.seconds):
            entry.trial = measured.microseconds
    ranked = sorted(((e.trial, e) for e in entries if e.trial), key=lambda pair: pair[0])
    return [entry for trial, entry in ranked[:2] if trial <= CLOSE * ranked[0][0]]


def standing(entries: list[Entry]) -> dict[str, Any]:
    """A contender's result: the median of its best variant, or None, and all that was tried."""
    medians = [
        (statistics.median(measured.microseconds for measured in entry.rounds), entry.variant)
        for entry in entries
        if entry.rounds
    ]
    microseconds, variant = min(medians, key=lambda pair: pair[0], default=(None, None))
    return {
        "microseconds": microseconds,
        "variant": variant,
        "tried": [entry.record() for entry in entries],
    }


def contest(case: Case, contenders: list[Contender], method: Method) -> dict[str, Any]:
    """Each contender's standing, by name."""
    entries = {
        c.name: [Entry(c, v) for v in c.variants(case, method.precision)] for c in contenders
    }
    order = [entry for own in entries.values() for entry in finalists(own, case, method)]
    for _ in range(method.rounds):
        for entry in order:
            if not entry.failure and (measured := entry.measure(case, method, method.seconds)):
                entry.rounds.append(measured)
        order.reverse()  # so that a drift in the machine's speed favours no one
    return {name: standing(own) for name, own in entries.items()}
