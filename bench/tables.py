"""Figures and targets as Markdown."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

TARGET_COLUMNS = ("what", "target", "measured", "result")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """The first `labels` columns are aligned left, and the rest right."""
    rule = ["---" if column < labels else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def heading(unit: str, rounds: int, *conditions: str) -> str:
    return f"{unit}, the median of {counted(rounds, 'round')}: {', '.join(conditions)}."


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{1 if value < 100 else 0}f}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


@dataclass(frozen=True)
class Target:
    what: str
    goal: float
    measured: float
    unit: str = "x"  # with "%", the numbers are fractions
    note: str = ""
    is_ceiling: bool = False

    def meets(self, value: float) -> bool:
        return value < self.goal if self.is_ceiling else value >= self.goal

    def cells(self) -> list[str]:
        scale, digits = {"x": (1, 2), "%": (100, 0)}.get(self.unit, (1, 1))
        met = self.meets(self.measured)
        # Rounding must not carry the figure across its goal.
        while digits < 6 and self.meets(round(scale * self.measured, digits) / scale) != met:
            digits += 1
        return [
            self.what,
            f"{'under ' * self.is_ceiling}{scale * self.goal:g}{self.unit}",
            f"{scale * self.measured:.{digits}f}{self.unit}" + f" ({self.note})" * bool(self.note),
            "met" if met else "**missed**",
        ]


def mean_target(what: str, goal: float, by_case: Mapping[str, float]) -> Target:
    return Target(what, goal, statistics.geometric_mean(by_case.values()), note="geometric mean")


def least_target(what: str, goal: float, by_case: Mapping[str, float], unit: str = "x") -> Target:
    worst = min(by_case, key=by_case.__getitem__)
    return Target(what, goal, by_case[worst], unit, note=worst)


def targets_table(targets: Sequence[Target]) -> str:
    """bench.figures moves these rows to the top of the page. It is empty if there are none."""
    return table(TARGET_COLUMNS, [target.cells() for target in targets]) if targets else ""


def paragraphs(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)
