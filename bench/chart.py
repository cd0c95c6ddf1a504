"""Draws writehead's speed against each case's fastest peer, as SVG."""

import statistics
from typing import Any

from bench.command import BenchError
from bench.report import conditions, read_rows
from bench.svg import BLUE, BOLD, END, GREY, MARGIN, document, text

WIDTH, TOP, ROW, BAR = 720, 62, 30, 16
LEFT, SPAN = 104, 430  # where the bars start, and the length of the longest
RATIO_WIDTH = 44


def bar(y: float, length: float, height: int, colour: str) -> str:
    return f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="{height}" fill="{colour}"/>'


def draw(results: dict[str, Any]) -> str:
    rows = [(r.case, r.fastest_peer, r.ratio) for r in read_rows(results) if r.ratio]
    if not rows:
        raise BenchError("there is nothing to chart: no case has both writehead and a peer")
    unit = SPAN / max(1, *(ratio for _, _, ratio in rows))
    mean = statistics.geometric_mean(ratio for _, _, ratio in rows)
    key = (
        f"Blue is writehead, grey is the peer. {', '.join([*conditions(results), results['cpu']])}"
    )
    parts = [text(MARGIN, 41, key)]
    for index, (case, peer, ratio) in enumerate(rows):
        x, y = LEFT + max(1, ratio) * unit + MARGIN, TOP + ROW * index
        parts += [
            text(LEFT - MARGIN, y + BAR, case, END),
            bar(y, ratio * unit, BAR, BLUE),
            bar(y + BAR + 1, unit, 5, GREY),
            text(x, y + BAR - 3, f"{ratio:.1f}×", f'{BOLD} fill="{BLUE}"'),
            text(x + RATIO_WIDTH, y + BAR - 3, str(peer)),
        ]
    title = f"Attention speed against the fastest peer: {mean:.1f}× by geometric mean"
    return document(title, WIDTH, TOP + ROW * len(rows), parts)
