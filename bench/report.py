"""Reads a results file's figures, and writes them as Markdown."""

import statistics
from dataclasses import dataclass
from typing import Any

PAGED, PLAIN = "writehead", "writehead-plain"


@dataclass(frozen=True)
class Row:
    case: str
    microseconds: dict[str, float]  # by contender, of those that gave a right result
    floor: float | None

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.microseconds if name not in (PAGED, PLAIN)]
        return min(peers, key=self.microseconds.__getitem__, default=None)

    def ratio(self, theirs: str | None, ours: str = PAGED) -> float | None:
        """Above 1 where writehead is faster."""
        if theirs is None or not {theirs, ours} <= self.microseconds.keys():
            return None
        return self.microseconds[theirs] / self.microseconds[ours]


def read_row(case: dict[str, Any]) -> Row:
    standings = case["contenders"]
    floors = [
        measured["details"]["floor_microseconds"]
        for entry in standings[PAGED]["tried"]
        for measured in entry["rounds"]
    ]
    times = {name: own["microseconds"] for name, own in standings.items() if own["microseconds"]}
    return Row(case["name"], times, statistics.median(floors) if floors else None)


def read_rows(results: dict[str, Any]) -> list[Row]:
    return [read_row(case) for case in results["cases"]]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def conditions(results: dict[str, Any]) -> str:
    threads = counted(results["threads"], "thread")
    return f"{results['precision']}-bit cache, {threads}, {results['cpu']}"


def time_cell(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:,.{1 if microseconds < 100 else 0}f}"


def cells(row: Row, contenders: list[str]) -> list[str]:
    ratio, ours = row.ratio(row.fastest_peer), row.microseconds.get(PAGED)
    return [
        row.case,
        *(time_cell(row.microseconds.get(name)) for name in contenders),
        row.fastest_peer or "-",
        f"**{ratio:.2f}x**" if ratio else "-",
        time_cell(row.floor),
        f"{row.floor / ours:.0%}" if row.floor and ours else "-",
    ]


def summary(label: str, ratios: dict[str, float | None]) -> list[str]:
    known = {case: ratio for case, ratio in ratios.items() if ratio}
    if not known:
        return []
    worst = min(known, key=known.__getitem__)
    return [
        f"- {label}: geometric mean {statistics.geometric_mean(known.values()):.2f}x over "
        f"{len(known)} of {len(ratios)} cases, minimum {known[worst]:.2f}x ({worst})"
    ]


def markdown(results: dict[str, Any]) -> str:
    rows, contenders = read_rows(results), list(results["versions"])
    table = [
        ["case", *contenders, "fastest peer", "ratio", "floor", "share of floor"],
        ["---", *["--:"] * len(contenders), "---", "--:", "--:", "--:"],
        *(cells(row, contenders) for row in rows),
    ]
    versions = ", ".join(f"{name} {v}" for name, v in results["versions"].items() if name != PLAIN)
    rounds = counted(results["rounds"], "round")
    lines = [
        f"Microseconds a layer, the median of {rounds}: {conditions(results)}.",
        "",
        *(f"| {' | '.join(line)} |" for line in table),
        "",
        *summary("Against the fastest peer", {r.case: r.ratio(r.fastest_peer) for r in rows}),
        *summary(
            "Plain tensors against PyTorch", {r.case: r.ratio("PyTorch", PLAIN) for r in rows}
        ),
        f"- Versions: {versions}",
    ]
    return "\n".join(lines) + "\n"
