"""The table and the targets of `python -m bench`, from its results."""

import statistics
from dataclasses import dataclass, replace
from typing import Any

from bench.cases import STANDARD_CASES
from bench.tables import (
    Target,
    counted,
    figure,
    heading,
    least_target,
    mean_target,
    paragraphs,
    table,
    targets_table,
    times,
)

PAGED, PLAIN = "writehead", "writehead-plain"

GOALS = {"16": (3.5, 1.3), "8": (5, 2)}  # by precision: the geometric mean, and the least
AVX2_GOAL = 1.5
FLOOR_GOALS = {"memory": 0.9, "arithmetic": 0.7}  # by the limit that binds
NO_FLOOR = "small-256"  # its time goes to starting the threads, which the floor leaves out


@dataclass(frozen=True)
class Row:
    case: str
    microseconds: dict[str, float]  # by contender, of those that gave a right result
    trial_only: set[str]
    floor: float | None
    bound: str | None

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.microseconds if name not in (PAGED, PLAIN)]
        return min(peers, key=self.microseconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """Above 1 where writehead is faster."""
        if not self.fastest_peer or PAGED not in self.microseconds:
            return None
        return self.microseconds[self.fastest_peer] / self.microseconds[PAGED]

    @property
    def share(self) -> float | None:
        return self.floor and self.floor / self.microseconds[PAGED]

    def cells(self, contenders: list[str]) -> list[str]:
        def cell(name: str) -> str:
            text = figure(self.microseconds.get(name))
            return f"*{text}*" if name in self.trial_only else text

        return [
            self.case,
            *map(cell, contenders),
            self.fastest_peer or "-",
            f"**{times(self.ratio)}**" if self.ratio else "-",
            figure(self.floor),
            self.bound or "-",
            f"{self.share:.0%}" if self.share else "-",
        ]


def read_row(case: dict[str, Any]) -> Row:
    standings = case["contenders"]
    rounds = [m["details"] for entry in standings[PAGED]["tried"] for m in entry["rounds"]]
    return Row(
        case["name"],
        {name: own["microseconds"] for name, own in standings.items() if own["microseconds"]},
        {name for name, own in standings.items() if own.get("trial_only")},
        statistics.median(r["floor_microseconds"] for r in rounds) if rounds else None,
        statistics.mode(r["bound"] for r in rounds) if rounds else None,
    )


def read_rows(results: dict[str, Any]) -> list[Row]:
    return [read_row(case) for case in results["cases"]]


def conditions(results: dict[str, Any]) -> list[str]:
    threads = counted(results["threads"], "thread")
    return [f"{results['precision']}-bit cache", results["isa"], threads]


def judge(results: dict[str, Any]) -> list[Target]:
    rows, precision = read_rows(results), results["precision"]
    ratios = {row.case: row.ratio for row in rows if row.ratio}
    if precision not in GOALS or len(ratios) < STANDARD_CASES:
        return []
    what = f"Attention, {precision}-bit cache"
    if results["isa"] == "avx2":
        return [mean_target(f"{what}, AVX2, against the fastest peer", AVX2_GOAL, ratios)]
    mean, least = GOALS[precision]
    found = [
        mean_target(f"{what}, against the fastest peer", mean, ratios),
        least_target(f"{what}, least case", least, ratios),
    ]
    for bound, goal in FLOOR_GOALS.items():
        shares = {r.case: r.share for r in rows if r.share and r.bound == bound}
        shares.pop(NO_FLOOR, None)
        if shares:
            name = f"{what}, least share of the floor where {bound} binds"
            found.append(least_target(name, goal, shares, "%"))
    return found


def targets(results: dict[str, Any]) -> list[Target]:
    """A peer that failed may have been the fastest, so each ratio then names it."""
    failed = {
        name
        for case in results["cases"]
        for name, own in case["contenders"].items()
        if own["tried"] and not own["microseconds"]
    }
    warning = f"; {' and '.join(sorted(failed))} failed in a case" * bool(failed)
    return [replace(t, note=t.note + warning) if t.unit == "x" else t for t in judge(results)]


def summary(rows: list[Row]) -> str:
    ratios = [row.ratio for row in rows if row.ratio]
    if not ratios:
        return ""
    mean = times(statistics.geometric_mean(ratios))
    return f"The geometric mean of {counted(len(ratios), 'case')} is **{mean}**. "


def markdown(results: dict[str, Any]) -> str:
    rows, contenders = read_rows(results), list(results["versions"])
    header = ["case", *contenders, "fastest peer", "ratio", "floor", "bound by", "share of floor"]
    versions = ", ".join(f"{name} {v}" for name, v in results["versions"].items() if name != PLAIN)
    return paragraphs(
        heading("Microseconds a layer", results["rounds"], *conditions(results)),
        table(header, [row.cells(contenders) for row in rows]),
        f"{summary(rows)}Versions: {versions}.",
        targets_table(targets(results)),
    )
