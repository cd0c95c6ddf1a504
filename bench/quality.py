"""Measures quality against cache bytes for converted, uptrained and quantised models."""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from bench.cases import output_of, run_command
from bench.chart import INK, OURS, text

PANEL, HEIGHT, TOP, BOTTOM, LEFT, RIGHT = 400, 340, 56, 44, 56, 24
QUANTISED, POOLED = "#2da44e", "#cf6a1d"


@dataclass(frozen=True)
class Point:
    name: str
    colour: str
    bytes: int
    perplexity: float
    kl: float


def kept(out: Path, *command: str | Path) -> Any:
    """The JSON of a command that writes `out`. It is kept, so a cut run can be taken up again."""
    path = out.with_name(out.name + ".json")
    if not path.exists():
        print(f"making {out}", file=sys.stderr)
        path.write_text(output_of(*command, "--json"))
    return json.loads(path.read_text())


def measure(model: str, options: argparse.Namespace) -> tuple[list[Point], Any]:
    """A model's points, and the result of its uptraining."""
    folder = options.work / Path(model).name
    scored = "--evaluation", options.evaluation

    def convert(name: str, *flags: str | Path) -> Any:
        out = folder / name
        return kept(out, options.program, "convert", model, out, "--kv-heads=1", *scored, *flags)

    def point(name: str, colour: str, row: Any) -> Point:
        return Point(name, colour, row["bytes_per_token"], row["perplexity"], row["kl"])

    mean = convert("mean", "--method=mean")
    sampled = convert("sampled")
    calibrated = convert("calibrated", "--calibration", options.text)
    tuned = kept(
        folder / "uptrained",
        *(sys.executable, "-m", "writehead.uptrain", model, folder / "calibrated"),
        *(folder / "uptrained", "--text", options.text, *scored, f"--steps={options.steps}"),
        *(["--bf16"] if options.bf16 else []),
    )
    kv, small = mean["kv"], mean["bytes_per_token_after"]
    return [
        point(f"original, {kv}", INK, mean["original"][kv]),
        point("int8", QUANTISED, mean["original"]["int8"]),
        point("int4", QUANTISED, mean["original"]["int4"]),
        point("mean", POOLED, mean["converted"][kv]),
        point("calibrated, no text", OURS, sampled["converted"][kv]),
        point("calibrated", OURS, calibrated["converted"][kv]),
        Point("uptrained", OURS, small, tuned["perplexity_after"], tuned["kl_after"]),
    ], tuned


def table(points: dict[str, list[Point]]) -> str:
    lines = ["| model | version | bytes a token | perplexity | KL |", "|---|---|--:|--:|--:|"]
    for model, rows in points.items():
        for row in rows:
            name = model if row is rows[0] else ""
            figures = f"{row.bytes:,} | {row.perplexity:,.1f} | {row.kl:.4f}"
            lines.append(f"| {name} | {row.name} | {figures} |")
    return "\n".join(lines)


def panel(left: int, model: str, rows: list[Point]) -> list[str]:
    """Perplexity against bytes, both on log scales."""
    low_x, high_x = min(r.bytes for r in rows) / 1.3, max(r.bytes for r in rows) * 1.3
    low_y, high_y = min(r.perplexity for r in rows) / 1.7, max(r.perplexity for r in rows) * 1.4
    start, end, floor = left + LEFT, left + PANEL - RIGHT, HEIGHT - BOTTOM

    def x_of(size: float) -> float:
        return start + (end - start) * math.log(size / low_x, high_x / low_x)

    def y_of(perplexity: float) -> float:
        return floor - (floor - TOP) * math.log(perplexity / low_y, high_y / low_y)

    middle = ' text-anchor="middle"'
    parts = [
        text(start, TOP - 10, escape(model), ' font-weight="bold"'),
        f'<path d="M{start} {TOP}V{floor}H{end}" fill="none" stroke="{INK}"/>',
        text((start + end) / 2, HEIGHT - 6, "KiB of cache a token", middle),
    ]
    for size in (2**n for n in range(40) if low_x <= 2**n <= high_x):
        parts.append(text(x_of(size), floor + 18, f"{size / 1024:g}", middle))
    for tick in (m * 10**n for n in range(12) for m in (1, 3) if low_y <= m * 10**n <= high_y):
        parts.append(text(start - 6, y_of(tick) + 4, f"{tick:,}", ' text-anchor="end"'))
    label_floor = math.inf  # labels of equal caches are stacked upward
    for row in sorted(rows, key=lambda row: row.perplexity):
        x, y, fill = x_of(row.bytes), y_of(row.perplexity), f' fill="{row.colour}"'
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5"{fill}/>')
        if row.colour in (INK, QUANTISED):
            parts.append(text(x, y + 16, escape(row.name), fill + middle))
        else:
            label_floor = min(y + 2, label_floor - 14)
            leader = f"M{x:.1f} {y:.1f}L{x + 20:.1f} {label_floor - 4:.1f}"
            parts.append(f'<path d="{leader}" stroke="{row.colour}"/>')
            parts.append(text(x + 23, label_floor, f"{row.name}: {row.perplexity:,.0f}", fill))
    return parts


def draw(points: dict[str, list[Point]]) -> str:
    title, width = "Perplexity with one KV head, and with a quantised cache", PANEL * len(points)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{HEIGHT}" role="img" '
        f'viewBox="0 0 {width} {HEIGHT}" font-family="Helvetica,Arial,sans-serif" font-size="12" '
        f'fill="{INK}">',
        f"<title>{title}</title>",
        text(8, 20, title, ' font-size="14" font-weight="bold"'),
    ]
    for index, (model, rows) in enumerate(points.items()):
        parts += panel(PANEL * index, model, rows)
    return "\n".join([*parts, "</svg>", ""])


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="each is converted to one KV head")
    add("--text", type=Path, required=True, help="to calibrate and uptrain on")
    add("--evaluation", type=Path, required=True, help="to score: at most 8,192 tokens")
    add("--work", type=Path, required=True, help="a folder that keeps the models and results")
    add("--steps", type=int, default=40, help="of uptraining")
    add("--bf16", action="store_true", help="uptrain in bf16")
    add("--chart", type=Path, help="an SVG file to write")
    add("--program", type=Path, default=Path("build/writehead"))
    return parser


def run(options: argparse.Namespace) -> None:
    options.program = options.program.resolve()
    results = {Path(model).name: measure(model, options) for model in options.models}
    points = {model: rows for model, (rows, _) in results.items()}
    print(table(points), end="\n\n")
    for model, (_, tuned) in results.items():
        print(f"{model} was uptrained on {tuned['tokens']:,} tokens in {tuned['seconds']:.0f} s.")
    if options.chart:
        options.chart.write_text(draw(points), encoding="utf-8")


if __name__ == "__main__":
    run_command(lambda: run(make_parser().parse_args()))
