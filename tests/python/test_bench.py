"""The harness that sets attention against the peers."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from bench import chart, contenders, report
from bench.cases import Case
from bench.contenders import Contender, IsolatedLibrary, Measurement, Workload
from bench.contest import Method, contest
from bench.peer_ggml import Ggml, compile_driver
from bench.peer_onnxruntime import OnnxRuntime
from bench.peer_pytorch import PyTorch
from bench.peer_vllm import Vllm

ROOT = Path(__file__).resolve().parents[2]

# ---- The contest ----

METHOD = Method(threads=2, seconds=0, rounds=1)
DECODE = Case("decode", 2, 6, 2, 64, 64, 1, 256, layers=2)
LATENT = Case("latent", 1, 4, 1, 576, 512, 1, 256, layers=2, latent=True)
PREFILL = Case("prefill", 1, 4, 2, 64, 64, 512, 512, layers=1)


def build_named_by(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to that peer's build")
    return Path(os.environ[variable]).resolve()


@pytest.fixture(params=["pytorch", "onnxruntime", "ggml", "vllm"])
def peer(request, tmp_path):
    if request.param == "pytorch":
        return PyTorch("PyTorch", ("bf16", "f32"))
    if request.param == "onnxruntime":
        pytest.importorskip("onnxruntime")
        pytest.importorskip("onnx")
        return OnnxRuntime("ONNX-Runtime", ("f32",))
    if request.param == "vllm":
        return Vllm("vLLM", ("f16", "bf16"), build_named_by("WRITEHEAD_VLLM"))
    folder = build_named_by("WRITEHEAD_GGML")
    compile_driver(folder, tmp_path / "driver.so")
    return Ggml("ggml", ("f16", "q8_0"), folder, tmp_path / "driver.so")


@pytest.mark.parametrize("case", [DECODE, LATENT, PREFILL], ids=lambda case: case.name)
def test_every_variant_of_a_peer_matches_the_reference(peer, case):
    standing = contest(case, [], [[peer]], METHOD)[peer.name]
    assert [entry["failure"] for entry in standing["tried"] if entry["failure"]] == []
    assert standing["microseconds"] > 0


class Broken(IsolatedLibrary):
    def version(self):
        return "1"

    def prepare(self, case, variant, threads):
        if self.name == "dies":
            os._exit(1)
        out = np.full((case.batch, case.queries, case.heads, case.value_dim), float(self.name))
        return Workload(lambda: None, lambda: out)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("0", "wrong output"), ("nan", "wrong output"), ("dies", "died"), ("raises", "ValueError")],
)
def test_a_broken_peer_gets_no_time(name, cause):
    standing = contest(DECODE, [], [[Broken(name, ("f32",))]], METHOD)[name]
    assert standing["microseconds"] is None
    assert cause in standing["tried"][0]["failure"]


class OnePercentOff(Contender):
    def version(self):
        return "1"

    def measure(self, case, variant, threads, seconds):
        return Measurement(1, 0.01)


@pytest.mark.parametrize(("type_name", "is_right"), [("bf16", True), ("f16", False)])
def test_f16_is_held_to_a_finer_bound_than_bf16(type_name, is_right):
    standing = contest(DECODE, [OnePercentOff("ours", (type_name,))], [], METHOD)["ours"]
    assert (standing["microseconds"] is not None) == is_right


@pytest.mark.parametrize(("passes", "median"), [([4, 1, 2, 9], 2), ([6, 1, 1], 1), ([9, 1], 9)])
def test_only_a_long_first_pass_is_counted(monkeypatch, passes, median):
    clock, lengths = [0], iter(passes)
    monkeypatch.setattr(contenders.time, "perf_counter", lambda: sum(clock))
    assert contenders.median_seconds(lambda: clock.append(next(lengths)), 8, long_pass=5) == median


@dataclass
class Scripted(Contender):
    times: dict  # the successive times of each form
    calls: list

    def version(self):
        return "1"

    def variants(self, case, threads):
        return [{"type": "f32", "form": name} for name in self.times]

    def measure(self, case, variant, threads, seconds):
        self.calls.append(variant["form"])
        return Measurement(self.times[variant["form"]].pop(0), 0)


def scripted_contest(races, rounds, **times):
    calls = []
    named = {name: Scripted(name, (), own, calls) for name, own in times.items()}
    races = [[named[name] for name in race] for race in races]
    return contest(DECODE, [named["ours"]], races, Method(1, 0, rounds)), " ".join(calls)


def test_rounds_interleave_and_a_close_runner_up_can_still_win():
    theirs = {"lucky": [10, 14, 15, 16], "best": [11, 12, 50, 11], "slow": [20]}
    standings, calls = scripted_contest([["theirs"]], 3, ours={"a": [1, 9, 2]}, theirs=theirs)
    assert standings["ours"]["microseconds"] == 2
    assert standings["theirs"]["microseconds"] == 12
    assert standings["theirs"]["variant"]["form"] == "best"
    assert calls == "lucky best slow a lucky best best lucky a a lucky best"


@pytest.mark.parametrize(("races", "slow"), [(["abc"], 21), (["abc", "c"], 30)])
def test_a_far_slower_peer_keeps_its_trial_unless_a_race_needs_it(races, slow):
    times = {"a": {"a": [10, 25]}, "b": {"b": [19, 9]}, "c": {"c": [21, 30]}}
    standings, _ = scripted_contest(races, 1, ours={"ours": [1]}, **times)
    assert [standings[name]["microseconds"] for name in "abc"] == [25, 9, slow]
    assert [standings[name]["trial_only"] for name in "abc"] == [False, False, slow == 21]


# ---- The reports ----


def results_of(cases, cpu="A CPU", isa="avx512"):
    tried = [{"rounds": [{"details": {"floor_microseconds": 50, "bound": "memory"}}]}]
    names = [report.PAGED, report.PLAIN, "PyTorch", "ik"]
    return {
        "cpu": cpu,
        "isa": isa,
        "precision": "16",
        "threads": 2,
        "rounds": 3,
        "versions": dict.fromkeys(names, "1"),
        "cases": [
            {
                "name": case,
                "contenders": {
                    name: {"microseconds": time, "tried": tried}
                    for name, time in zip(names, times, strict=True)
                },
            }
            for case, times in cases.items()
        ],
    }


def test_the_ratio_is_against_the_fastest_peer_that_has_a_result():
    text = report.markdown(results_of({"a": [100, 110, 900, 800], "b": [200, 50, 100, None]}))
    assert "| a | 100 | 110 | 900 | 800 | **8.00x** | 50% memory |" in text
    assert "| b | 200 | 50.0 | 100 | - | **0.50x** | 25% memory |" in text
    assert "Geometric mean: **2.00x**" in text
    assert "speed-up" not in text
    brief = report.markdown(results_of({"a": [100, 110, 900, 800]}), is_brief=True)
    assert "| a | 100 | 800 ik | **8.00x** | 50% memory |" in brief


def test_the_summary_is_of_all_ten_cases_and_names_the_instruction_set():
    cases = {f"case-{i}": [52, 1, 900, 52 * 4] for i in range(8)}
    cases |= {"worst": [55, 1, 900, 55], "small-256": [500, 1, 8000, None]}
    assert report.summary(results_of(cases)) == {
        "Attention, 16-bit cache, against the fastest peer": (
            "4.00x (1.00x to 16.00x); ik failed in a case"
        )
    }
    assert "AVX2" in min(report.summary(results_of(cases, isa="avx2")))


def test_the_chart_is_to_scale_and_keeps_text_as_text():
    results = results_of({"<a>": [100, 1, 900, 400], "b": [200, 1, 100, None]}, cpu="R&D <b>")
    svg = ElementTree.fromstring(chart.draw(results))
    widths = [float(bar.get("width")) for bar in svg.iterfind("{*}rect")]
    assert [width / widths[1] for width in widths] == pytest.approx([4, 1, 0.5, 1], rel=0.01)
    assert all(text in "".join(svg.itertext()) for text in ("<a>", "R&D <b>", "4.0×\nik"))


def harness(*options):
    command = [sys.executable, "-m", "bench", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_saved_results_give_the_same_table_and_chart_again(build, tmp_path):
    saved, first, second = (tmp_path / name for name in ("results.json", "1.svg", "2.svg"))
    options = ["--cases=small-256", "--skip=ONNX-Runtime", "--rounds=1", "--seconds=0"]
    run = harness("--program", build / "writehead", *options, "--json", saved, "--chart", first)
    assert run.returncode == 0, run.stderr
    assert "Geometric mean" in run.stdout
    assert harness("--load", saved, "--chart", second).stdout == run.stdout
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--cases=mqa", "mqa-8k"),
        ("--ggml=ik", "NAME=PATH"),
        ("--ggml=ik={}", "ggml.h"),
        ("--ggml=PyTorch={}", "another NAME"),
        ("--vllm={}/_C.abi3.so", "cannot load"),
        ("--program={}/writehead", "cannot run"),
        ("--json={}/missing/results.json", "cannot write"),
        ("--load=pyproject.toml", "pyproject.toml is not"),
        ("--rounds=0", "'0'"),
    ],
)
def test_the_harness_names_a_bad_option_before_it_times_anything(build, tmp_path, option, cause):
    run = harness("--program", build / "writehead", option.format(tmp_path))
    assert run.returncode != 0
    assert cause in run.stderr
    assert "Traceback" not in run.stderr
    assert "[1/" not in run.stderr
