"""python -m writehead.uptrain, on a tiny model."""

import json
import signal

import pytest
import torch
from conversions import convert, divergence, logits_of, prose, read_tensors
from tiny_models import save_model

from writehead.uptrain.__main__ import main
from writehead.uptrain._distil import Distiller


@pytest.fixture(scope="module")
def folders(program, tmp_path_factory):
    root = tmp_path_factory.mktemp("uptrain")
    save_model(root / "original", dtype=torch.bfloat16)
    convert(program, root / "original", root / "converted", 1, "--method", "mean")
    (root / "text").write_text(prose(3000))
    return root


@pytest.fixture
def uptrain(folders, tmp_path, capsys):
    def run(out, *options, models=folders):
        paths = models / "original", models / "converted", tmp_path / out
        common = "--text", folders / "text", "--steps", 12, "--context", 64, "--json"
        main([str(word) for word in (*paths, *common, "--learning-rate", 0.03, *options)])
        return json.loads(capsys.readouterr().out)

    return run


def changed_tensors(first, second):
    old, new = read_tensors(first), read_tensors(second)
    assert {name: t.dtype for name, t in old.items()} == {name: t.dtype for name, t in new.items()}
    return {name for name in old if not torch.equal(old[name], new[name])}


@pytest.mark.parametrize("options", [[], ["--bf16", "--batch", 2]])
def test_attention_is_trained_toward_the_original(program, folders, uptrain, tmp_path, options):
    (tmp_path / "other").write_text(prose(200, seed=1))
    result = uptrain("out", "--evaluation", tmp_path / "other", *options)
    assert result["kl_after"] < 0.8 * result["kl_before"]
    out, converted = tmp_path / "out", folders / "converted"
    assert changed_tensors(converted, out) == {n for n in read_tensors(out) if "self_attn" in n}
    assert (out / "config.json").read_bytes() == (converted / "config.json").read_bytes()
    assert not (tmp_path / "out.partial").exists()
    exact = "--context", "64", "--weights", "f32", "--kv", "f32"
    measured = program.json("perplexity", out, tmp_path / "other", *exact)
    assert result["perplexity_after"] == pytest.approx(measured["perplexity"], rel=1e-4)


def test_every_weight_of_gpt_bigcode_can_be_trained(program, uptrain, tmp_path):
    original, converted = save_model(tmp_path / "original", "gpt2"), tmp_path / "converted"
    convert(program, original, converted, 1, "--method", "mean")
    uptrain("out", "--all", models=tmp_path)
    assert changed_tensors(converted, tmp_path / "out") == read_tensors(converted).keys()
    expected = logits_of(original)
    before, after = (divergence(expected, logits_of(f)) for f in (converted, tmp_path / "out"))
    assert after < before


@pytest.mark.parametrize("crash", [False, True])
def test_a_resumed_run_gives_the_same_model(uptrain, tmp_path, monkeypatch, capsys, crash):
    uptrain("whole")
    step, steps = Distiller.step, []

    def interrupted(*arguments):
        steps.append(step(*arguments))
        if len(steps) == 5 and crash:
            raise OSError("the machine went down")
        if len(steps) == 5:
            signal.raise_signal(signal.SIGINT)
        return steps[-1]

    monkeypatch.setattr(Distiller, "step", interrupted)
    with pytest.raises(SystemExit):
        uptrain("resumed", *(["--save-every", 0] if crash else []))
    assert not (tmp_path / "resumed").exists()
    with pytest.raises(SystemExit, match="another --steps"):
        uptrain("resumed", "--steps", 13)
    uptrain("resumed")
    assert len(steps) == 12 + crash
    assert not changed_tensors(tmp_path / "whole", tmp_path / "resumed")


def test_line_endings_and_a_bom_change_nothing(folders, uptrain, tmp_path):
    text = (folders / "text").read_text()
    (tmp_path / "windows").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    uptrain("first")
    uptrain("second", "--text", tmp_path / "windows")
    assert not changed_tensors(tmp_path / "first", tmp_path / "second")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "too short"), (b"one window", "too short"), (b"caf\xe9" * 99, "not UTF-8")],
)
def test_an_unusable_text_is_refused(uptrain, tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        uptrain("out", "--text", tmp_path / "text")
    assert list(tmp_path.iterdir()) == [tmp_path / "text"]


def test_nothing_is_overwritten(uptrain, tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(SystemExit, match="exists already"):
        uptrain("out")
