"""writehead bench attention, and the harness that sets it against the peers."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from bench import chart, report
from bench.cases import PRECISIONS, Case
from bench.contenders import Contender, Measurement, Peer, Workload
from bench.peer_ggml import Ggml, compile_driver
from bench.peer_onnxruntime import OnnxRuntime
from bench.peer_pytorch import PyTorch
from bench.rounds import Method, contest

ROOT = Path(__file__).resolve().parents[2]

# ---- The command ----


@pytest.fixture
def bench(build):
    def run(options, code=0):
        command = [build / "writehead", "bench", "attention", "--seconds=0", *options.split()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == code, done.stderr
        if code:
            assert done.stdout == ""
            return done.stderr
        return json.loads(done.stdout) if "--json" in options else done.stdout

    return run


def test_decode_cases_rotate_through_more_than_a_cpu_cache(bench):
    cases = {case["name"]: case for case in bench("--list --json")["cases"]}
    assert len(cases) == 10
    assert cases["mqa-8k"]["cache_bytes"] == 8192 * 2 * 128 * 2
    assert cases.pop("small-256")["layers"] == 30
    for case in cases.values():
        assert "microseconds" not in case
        if case["queries"] == 1:
            assert case["layers"] * case["cache_bytes"] == pytest.approx(256 << 20, rel=0.02)
        else:
            assert case["layers"] == 1


@pytest.mark.parametrize("plain", ["", "--plain"])
@pytest.mark.parametrize(
    ("kv", "size", "error"), [("f32", 4, 1e-5), ("f16", 2, 2e-3), ("bf16", 2, 1e-2)]
)
def test_a_shape_is_computed_rightly_and_its_floor_follows_the_rates(bench, plain, kv, size, error):
    shape = "--batch 3 --heads 6 --kv-heads 2 --head-dim 59 --value-dim 80 --queries 5 --tokens 130"
    result = bench(f"{shape} --layers 2 --threads 2 --kv {kv} {plain} --json")
    assert (result["kv"], result["plain"], result["threads"]) == (kv, bool(plain), 2)
    assert 0 < result["relative_error"] < error
    assert result["microseconds"] > 0
    assert result["cache_bytes"] == 3 * 2 * 130 * (59 + 80) * size
    assert result["operations"] == 2 * 3 * 6 * (126 + 127 + 128 + 129 + 130) * (59 + 80)
    limits = {
        "memory": 1e6 * result["cache_bytes"] / result["bytes_per_second"],
        "arithmetic": 1e6 * result["operations"] / result["operations_per_second"],
    }
    assert result["floor_microseconds"] == pytest.approx(max(limits.values()))
    assert result["bound"] == max(limits, key=limits.get)


def test_comparison_gives_exact_sizes_for_32_layers(bench):
    lines = [line.split() for line in bench("--compare --tokens 96 --layers 1").splitlines()]
    assert [words[:5] for words in lines if words and words[0] in ("MHA", "GQA", "MQA")] == [
        ["MHA", "32", "48", "MiB", "1x"],
        ["GQA", "8", "12", "MiB", "4x"],
        ["MQA", "1", "1536", "KiB", "32x"],
    ]


@pytest.mark.parametrize(
    ("options", "kv_heads"),
    [("--heads 71", [71, 1]), ("--heads 14", [14, 2, 1]), ("--kv-heads 4", [32, 4, 1])],
)
def test_comparison_has_gqa_where_the_heads_divide(bench, options, kv_heads):
    cases = bench(f"--compare --tokens 8 --layers 1 --json {options}")["cases"]
    assert [case["kv_heads"] for case in cases] == kv_heads


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--heads 33 --kv-heads 2", ["33", "2", "divide"]),
        ("--heads 4 --kv-heads 8", ["--kv-heads", "8", "4"]),
        ("--kv-heads 0", ["--kv-heads"]),
        ("--queries 9 --tokens 8", ["--queries", "9", "8"]),
        ("--case mqa", ["'mqa'", "--list"]),
        ("--case mqa-8k --tokens 64", ["--case"]),
        ("--compare --queries 2", ["--queries"]),
        ("--kv fp8", ["fp8", "bf16"]),
    ],
)
def test_bad_options_are_usage_errors_that_name_the_cause(bench, options, words):
    message = bench(options, code=2)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    "options",
    [
        "--batch 4096 --tokens 1000000",
        "--batch 4096 --tokens 1000000 --plain",
        "--batch 1048576 --tokens 1073741824 --heads 4096 --head-dim 1024",
    ],
)
def test_a_shape_too_large_for_memory_is_refused(bench, options):
    assert "GiB available" in bench(options, code=1)


# ---- The contest ----

METHOD = Method(PRECISIONS["16"], threads=2, seconds=0, rounds=1)
DECODE = Case("decode", 2, 6, 2, 64, 64, 1, 256, layers=2)
LATENT = Case("latent", 1, 4, 1, 576, 512, 1, 256, layers=2, latent=True)
PREFILL = Case("prefill", 1, 4, 2, 64, 64, 512, 512, layers=1)


@pytest.fixture(params=["pytorch", "onnxruntime", "ggml"])
def peer(request, tmp_path):
    if request.param == "pytorch":
        return PyTorch()
    if request.param == "onnxruntime":
        pytest.importorskip("onnxruntime")
        pytest.importorskip("onnx")
        return OnnxRuntime()
    if "WRITEHEAD_GGML" not in os.environ:
        pytest.skip("set WRITEHEAD_GGML to a build of ggml")
    folder = Path(os.environ["WRITEHEAD_GGML"]).resolve()
    compile_driver(folder, tmp_path / "driver.so")
    return Ggml("ggml", folder, tmp_path / "driver.so")


@pytest.mark.parametrize("case", [DECODE, LATENT, PREFILL], ids=lambda case: case.name)
def test_every_variant_of_a_peer_matches_the_reference(peer, case):
    standing = contest(case, [peer], METHOD)[peer.name]
    assert [entry["failure"] for entry in standing["tried"] if entry["failure"]] == []
    assert standing["microseconds"] > 0


@dataclass
class Broken(Peer):
    name: str

    def version(self):
        return "1"

    def variants(self, case, precision):
        return [{"type": "f32"}]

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
    standing = contest(DECODE, [Broken(name)], METHOD)[name]
    assert standing["microseconds"] is None
    assert cause in standing["tried"][0]["failure"]


@dataclass
class Scripted(Contender):
    name: str
    times: dict  # the successive times of each variant
    calls: list = field(default_factory=list)

    def version(self):
        return "1"

    def variants(self, case, precision):
        return [{"type": name} for name in self.times]

    def measure(self, case, variant, threads, seconds):
        self.calls.append(variant["type"])
        return Measurement(self.times[variant["type"]].pop(0), 0)


def test_rounds_interleave_and_a_close_runner_up_can_still_win():
    ours = Scripted("ours", {"a": [1, 9, 2]})
    times = {"lucky": [10, 14, 15, 16], "best": [11, 12, 50, 11], "slow": [20]}
    theirs = Scripted("theirs", times, ours.calls)
    standings = contest(DECODE, [ours, theirs], Method(PRECISIONS["16"], 1, 0, rounds=3))
    assert standings["ours"]["microseconds"] == 2
    assert standings["theirs"]["microseconds"] == 12
    assert standings["theirs"]["variant"] == {"type": "best"}
    assert " ".join(ours.calls) == "lucky best slow a lucky best best lucky a a lucky best"


# ---- The reports ----


def results_of(cases, cpu="A CPU"):
    tried = [{"rounds": [{"details": {"floor_microseconds": 50}}]}]
    names = [report.PAGED, report.PLAIN, "PyTorch", "ik"]
    return {
        "cpu": cpu,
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
    assert "| a | 100 | 110 | 900 | 800 | ik | **8.00x** | 50.0 | 50% |" in text
    assert "| b | 200 | 50.0 | 100 | - | PyTorch | **0.50x** | 50.0 | 25% |" in text
    assert "fastest peer: geometric mean 2.00x over 2 of 2 cases, minimum 0.50x (b)" in text


def test_the_chart_is_to_scale_and_keeps_text_as_text():
    results = results_of({"<a>": [100, 1, 900, 400], "b": [200, 1, 100, None]}, cpu="R&D <b>")
    svg = ElementTree.fromstring(chart.draw(results))
    widths = [float(bar.get("width")) for bar in svg.iterfind("{*}rect")]
    assert [width / widths[1] for width in widths] == pytest.approx([4, 1, 0.5, 1], rel=0.01)
    assert all(text in "".join(svg.itertext()) for text in ("<a>", "R&D <b>", "4.0× ik"))


def harness(*options):
    command = [sys.executable, "-m", "bench", *options]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_saved_results_give_the_same_table_and_chart_again(build, tmp_path):
    saved, first, second = (tmp_path / name for name in ("results.json", "1.svg", "2.svg"))
    options = ["--cases=small-256", "--skip=ONNX-Runtime", "--rounds=1", "--seconds=0"]
    run = harness("--program", build / "writehead", *options, "--json", saved, "--chart", first)
    assert run.returncode == 0, run.stderr
    assert "geometric mean" in run.stdout
    assert harness("--load", saved, "--chart", second).stdout == run.stdout
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--cases=mqa", "mqa-8k"),
        ("--ggml=ik", "NAME=PATH"),
        ("--ggml=ik={}", "ggml.h"),
        ("--ggml=PyTorch={}", "another NAME"),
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
