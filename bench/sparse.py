"""Times sparse decoding on a real model's queries and keys, and measures what it changes."""

import argparse
import functools
import math
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from bench.cases import Case
from bench.command import Parser, count, output_file, progress, run_command
from bench.contenders import median_seconds
from bench.long_texts import TEXTS, first_tokens
from bench.peer_ggml import Ggml, compile_driver, runnable_types
from bench.program import Program
from bench.replay import Replay, Setting
from bench.rounds import interleave
from bench.svg import BLUE, BOLD, END, GREEN, INK, MIDDLE, ORANGE, document, text
from bench.tables import counted, figure, heading, paragraphs, table, times

DENSE, INT8 = Setting("bf16"), Setting("int8")
TIMED_STEPS = 8
PANEL, HEIGHT, TOP, BOTTOM, LEFT, RIGHT = 250, 300, 56, 44, 44, 16
LOWEST_KL, HIGHEST_KL = 1e-4, 1e-2  # of the chart


@dataclass(frozen=True)
class Point:
    setting: Setting
    speed_up: float  # over DENSE
    kl: float
    share_read: float


@dataclass(frozen=True)
class Result:
    """Of one model on one text."""

    dense_microseconds: float
    points: list[Point]
    peer_speed_up: float | None


def time_calls(calls: list[Callable[[], object]], seconds: float) -> float:
    return 1e6 * median_seconds(lambda: [call() for call in calls], seconds) / len(calls)


def peer_timer(peer: Ggml, replay: Replay, threads: int, seconds: float) -> Callable[[], float]:
    """Of its fastest variant. Dense attention takes the same time on any data."""
    _, kv_heads, _, dim = replay.prompt[0][0].shape
    keys = (replay.start + replay.tokens.shape[1]) // 2 // 256 * 256  # as its engine pads them
    heads = replay.model.config.num_attention_heads
    case = Case("replay", 1, heads, kv_heads, dim, dim, 1, keys, len(replay.prompt))
    variants = peer.variants(case, threads)
    best = min(variants, key=lambda v: peer.measure(case, v, threads, seconds / 4).microseconds)
    return lambda: peer.measure(case, best, threads, seconds).microseconds


def measure(model: str, kind: str, peer: Ggml | None, options: argparse.Namespace) -> Result:
    progress(f"{model} on {kind}")
    replay = Replay(model, first_tokens(model, kind, options.tokens)[0], options.steps)
    settings = [DENSE, INT8, *(Setting("bf16", share) for share in options.sparse)]
    settings.append(Setting("int8", options.sparse[len(options.sparse) // 2]))
    decoded = {setting: replay.decode(setting) for setting in settings}
    timers: dict[Setting | None, Callable[[], float]] = {
        setting: functools.partial(time_calls, own.calls(TIMED_STEPS), options.seconds)
        for setting, own in decoded.items()
    }
    if peer:
        timers[None] = peer_timer(peer, replay, torch.get_num_threads(), options.seconds)
    rounds = interleave(timers, lambda entrant: timers[entrant](), options.rounds)
    speed_ups = {
        entrant: statistics.median(a / b for a, b in zip(rounds[DENSE], own, strict=True))
        for entrant, own in rounds.items()
    }
    points = [
        Point(setting, speed_ups[setting], own.kl_from(decoded[DENSE]), own.share_read())
        for setting, own in decoded.items()
        if setting != DENSE
    ]
    return Result(statistics.median(rounds[DENSE]), points, speed_ups.get(None))


def report(results: dict[str, Result]) -> str:
    rows = [["bf16, microseconds", *(figure(r.dense_microseconds) for r in results.values())]]
    for points in zip(*(result.points for result in results.values()), strict=True):
        cells = [f"**{times(p.speed_up)}**, {p.kl:.4f}, {p.share_read:.0%}" for p in points]
        rows.append([str(points[0].setting), *cells])
    if any(result.peer_speed_up for result in results.values()):
        rows.append(["peer", *(times(result.peer_speed_up) for result in results.values())])
    return table(["pages", *results], rows)


def panel(left: int, name: str, result: Result, fastest: float) -> list[str]:
    start, end, floor = left + LEFT, left + PANEL - RIGHT, HEIGHT - BOTTOM

    def x_of(kl: float) -> float:
        along = math.log(max(kl, LOWEST_KL) / LOWEST_KL, HIGHEST_KL / LOWEST_KL)
        return start + (end - start) * min(along, 1)

    def y_of(speed_up: float) -> float:
        return floor - (floor - TOP) * speed_up / fastest

    parts = [
        text(start, TOP - 10, name, BOLD),
        f'<path d="M{start} {TOP}V{floor}H{end}" fill="none" stroke="{INK}"/>',
        text((start + end) / 2, HEIGHT - 6, "KL divergence from dense", MIDDLE),
        *(text(x_of(kl), floor + 18, f"{kl:g}", MIDDLE) for kl in (LOWEST_KL, 1e-3, HIGHEST_KL)),
        *(text(start - 6, y_of(n) + 4, f"{n}x", END) for n in range(int(fastest) + 1)),
    ]
    for label, level, colour in ("dense bf16", 1, INK), ("peer", result.peer_speed_up, ORANGE):
        if level:
            line = f'<path d="M{start} {y_of(level):.1f}H{end}" stroke-dasharray="4"'
            parts.append(f'{line} stroke="{colour}"/>')
            parts.append(text(end, y_of(level) + 13, label, f' fill="{colour}"{END}'))
    for point in result.points:
        x, y, is_int8 = x_of(point.kl), y_of(point.speed_up), point.setting.pages == "int8"
        fill, share = f' fill="{GREEN if is_int8 else BLUE}"', f"{point.setting.sparse or ''}"
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5"{fill}/>')
        label = f"int8 {share}".strip() if is_int8 else share
        parts.append(text(x, y - 7 if is_int8 else y + 16, label, fill + MIDDLE))
    return parts


def draw(results: dict[str, Result]) -> str:
    title = "Speed of decode attention against KL divergence, for each share left out"
    fastest = 1.15 * max(1, *(p.speed_up for result in results.values() for p in result.points))
    panels = [panel(PANEL * i, *item, fastest) for i, item in enumerate(results.items())]
    return document(title, max(PANEL * len(results), 560), HEIGHT, sum(panels, []), font=12)


def make_parser() -> Parser:
    parser = Parser("bench.sparse", __doc__)
    add = parser.add
    add("models", "folders, or names on the hub", metavar="MODEL", nargs="+")
    add("--sparse", "shares", type=float, nargs="+", default=[0.02, 0.05, 0.07, 0.1], metavar="P")
    add("--tokens", "of each text", type=count, default=8032, metavar="N")
    add("--steps", "the last tokens, which are decoded", type=count, default=192, metavar="N")
    add("--peer", "a build of ggml, llama.cpp or ik_llama.cpp", type=Path, metavar="PATH")
    add("--chart", "save the chart, as SVG", type=output_file, metavar="FILE")
    parser.add_program()
    parser.add_threads()
    parser.add_rounds()
    parser.add_seconds(0.3)
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.steps >= options.tokens:
        parser.error("--steps must be fewer than --tokens")
    program, peer = Program(options.program, options.threads), None
    torch.set_num_threads(program.threads)
    with tempfile.TemporaryDirectory() as scratch:
        if options.peer:
            types = runnable_types(("f16", "bf16", "q8_0"), program.isa)
            peer = Ggml("peer", types, options.peer.resolve(), Path(scratch, "driver.so"))
            compile_driver(peer.build, peer.driver)
        results = {
            f"{Path(model).name.removesuffix('-Instruct')}, {kind}": measure(
                model, kind, peer, options
            )
            for model in options.models
            for kind in TEXTS
        }
    unit = "Speed-up over dense bf16, KL divergence and share read"
    print(
        paragraphs(
            heading(unit, options.rounds, program.isa, counted(program.threads, "thread")),
            report(results),
        )
    )
    if options.chart:
        options.chart.write_text(draw(results), encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
