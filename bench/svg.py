"""What the charts share: their colours, their text and their frame."""

from collections.abc import Iterable
from html import escape

# There is no background, so these have a contrast of about 4:1 against both white and near-black.
INK, BLUE, GREY, GREEN, ORANGE = "#737b85", "#2f7de1", "#8c959f", "#2da44e", "#cf6a1d"

MARGIN = 8
BOLD, MIDDLE, END = ' font-weight="bold"', ' text-anchor="middle"', ' text-anchor="end"'


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(content)}</text>'


def document(title: str, width: int, height: int, parts: Iterable[str], font: int = 14) -> str:
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica,Arial,sans-serif" '
        f'font-size="{font}" fill="{INK}">',
        f"<title>{escape(title)}</title>",
        text(MARGIN, 20, title, f' font-size="{font + 2}"{BOLD}'),
    ]
    return "\n".join([*lines, *parts, "</svg>", ""])
