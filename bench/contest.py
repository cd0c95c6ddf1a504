"""The contest on one case: trials choose the peers' variants, which then meet ours in rounds."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from bench.cases import Case
from bench.command import BenchError, progress
from bench.contenders import Contender, Measurement, Variant
from bench.rounds import interleave

TRIAL_SHARE = 0.35  # of a round's seconds

# A trial is short and so is noisy. A peer's best variant enters the rounds if it took at most twice
# the time of the fastest of all, and its second best if it took at most 1.4 times that.
MAX_SLOWDOWNS = (2, 1.4)


@dataclass(frozen=True)
class Method:
    threads: int
    seconds: float
    rounds: int


@dataclass(eq=False)
class Entry:
    """One variant of a contender. A failure puts it out of the contest."""

    contender: Contender
    variant: Variant
    trial: float | None = None
    rounds: list[Measurement] = field(default_factory=list)
    failure: str | None = None

    def measure(self, case: Case, threads: int, seconds: float) -> Measurement | None:
        if self.failure:
            return None
        try:
            measured = self.contender.measure(case, self.variant, threads, seconds)
            tolerance = self.contender.tolerance(self.variant["type"])
            if measured.relative_error <= tolerance:  # false for NaN
                return measured
            self.failure = f"wrong output, with a relative error of {measured.relative_error:.2g}"
        except BenchError as error:
            self.failure = str(error)
        variant = ", ".join(self.variant.values())
        progress(f"{self.contender.name} ({variant}) is left out: {self.failure}")
        return None

    def record(self) -> dict[str, Any]:
        return {
            "variant": self.variant,
            "trial": self.trial,
            "rounds": [asdict(measured) for measured in self.rounds],
            "failure": self.failure,
        }


def finalists(peers: list[list[Entry]]) -> list[Entry]:
    """Of each peer's entries, those whose trials could make them the fastest of all."""
    trials = [{entry: entry.trial for entry in own if entry.trial} for own in peers]
    fastest = min((trial for own in trials for trial in own.values()), default=0)
    return [
        entry
        for own in trials
        for entry, slowdown in zip(sorted(own, key=own.__getitem__), MAX_SLOWDOWNS, strict=False)
        if own[entry] <= slowdown * fastest
    ]


def best_time(entries: list[Entry]) -> dict[str, Any]:
    """A contender's best median, or else its best trial, or else None; and all that was tried."""
    medians = [
        (statistics.median(measured.microseconds for measured in entry.rounds), entry.variant)
        for entry in entries
        if entry.rounds
    ]
    trials = [(e.trial, e.variant) for e in entries if e.trial and not e.failure]
    microseconds, variant = min(medians or trials, key=lambda pair: pair[0], default=(None, None))
    return {
        "microseconds": microseconds,
        "variant": variant,
        "trial_only": bool(trials and not medians),
        "tried": [entry.record() for entry in entries],
    }


def contest(
    case: Case, ours: Sequence[Contender], groups: Sequence[Sequence[Contender]], method: Method
) -> dict[str, Any]:
    """Each contender's best_time, by name. In a group of peers only the fastest counts."""
    peers = {peer.name: peer for group in groups for peer in group}
    entries = {
        c.name: [Entry(c, v) for v in c.variants(case, method.threads)]
        for c in [*ours, *peers.values()]
    }
    for entry in (entry for name in peers for entry in entries[name]):
        if measured := entry.measure(case, method.threads, TRIAL_SHARE * method.seconds):
            entry.trial = measured.microseconds
    order = [entry for contender in ours for entry in entries[contender.name]]
    for group in groups:
        order += finalists([entries[peer.name] for peer in group])
    results = interleave(
        order, lambda entry: entry.measure(case, method.threads, method.seconds), method.rounds
    )
    for entry, rounds in results.items():
        entry.rounds = [measured for measured in rounds if measured and not entry.failure]
    return {name: best_time(own) for name, own in entries.items()}
