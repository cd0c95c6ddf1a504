"""Draws writehead's speed against each case's fastest peer, as SVG."""

import statistics
from html import escape
from typing import Any

from bench.cases import BenchError
from bench.report import conditions, read_rows

# There is no background, so these have a contrast of about 4:1 against both white and near-black.
INK, OURS, THEIRS = "#737b85", "#2f7de1", "#8c959f"

WIDTH, TOP, ROW, BAR, MARGIN = 720, 62, 30, 16, 8
LEFT, SPAN = 104, 430  # where the bars start, and the length of the longest


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{content}</text>'


def bar(y: float, length: float, height: int, colour: str) -> str:
    return f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="{height}" fill="{colour}"/>'


def draw(results: dict[str, Any]) -> str:
    rows = [
        (row.case, row.fastest_peer, ratio)
        for row in read_rows(results)
        if row.fastest_peer and (ratio := row.ratio(row.fastest_peer))
    ]
    if not rows:
        raise BenchError("there is nothing to chart: no case has both writehead and a peer")
    unit = SPAN / max(1, *(ratio for _, _, ratio in rows))
    mean = statistics.geometric_mean(ratio for _, _, ratio in rows)
    title = f"Attention speed against the fastest peer: {mean:.1f}× by geometric mean"
    height = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="Helvetica,Arial,sans-serif" font-size="14" '
        f'fill="{INK}">',
        f"<title>{title}</title>",
        text(MARGIN, 20, title, ' font-size="16" font-weight="bold"'),
        text(MARGIN, 41, "Blue is writehead, grey is the peer. " + escape(conditions(results))),
    ]
    for index, (case, peer, ratio) in enumerate(rows):
        y = TOP + ROW * index
        label = f'<tspan font-weight="bold" fill="{OURS}">{ratio:.1f}×</tspan> {escape(peer)}'
        parts += [
            text(LEFT - MARGIN, y + BAR, escape(case), ' text-anchor="end"'),
            bar(y, ratio * unit, BAR, OURS),
            bar(y + BAR + 1, unit, 5, THEIRS),
            text(LEFT + max(1, ratio) * unit + MARGIN, y + BAR - 3, label),
        ]
    return "\n".join([*parts, "</svg>", ""])
