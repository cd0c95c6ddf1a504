"""python -m writehead.uptrain, on a tiny model."""

import json
import shutil
import signal

import pytest
import torch
from conversions import convert, divergence, logits_of, prose, read_tensors
from tiny_models import edit_tensors, save_model

from writehead.uptrain.__main__ import main
from writehead.uptrain._distil import Distiller
from writehead.uptrain._run import Run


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


def test_a_tied_head_that_is_stored_twice_stays_tied(program, uptrain, tmp_path):
    original = save_model(tmp_path / "original", tie_word_embeddings=True)
    table = "model.embed_tokens.weight"
    edit_tensors(original, lambda tensors: tensors | {"lm_head.weight": tensors[table].clone()})
    convert(program, original, tmp_path / "converted", 1, "--method", "mean")
    uptrain("out", "--all", "--steps", 2, models=tmp_path)
    assert table in changed_tensors(tmp_path / "converted", tmp_path / "out")
    tensors = read_tensors(tmp_path / "out")
    assert torch.equal(tensors["lm_head.weight"], tensors[table])


def test_a_run_that_diverged_can_be_repeated_at_a_lower_rate(uptrain):
    with pytest.raises(SystemExit, match="lower --learning-rate"):
        uptrain("out", "--learning-rate", 1e30)
    assert uptrain("out", "--steps", 1)["steps"] == 1


def test_a_perplexity_too_large_for_a_float_is_reported(uptrain):
    assert uptrain("out", "--all", "--steps", 1, "--learning-rate", 100)["perplexity_after"] > 1e308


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
    with pytest.raises(SystemExit, match="another --steps and --bf16"):
        uptrain("resumed", "--steps", 13, "--bf16")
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


def test_named_templates_are_kept_and_an_adapter_is_refused(folders, uptrain, tmp_path):
    models = shutil.copytree(folders, tmp_path / "models")
    template = "additional_chat_templates/tool_use.jinja"
    (models / "converted" / template).parent.mkdir()
    (models / "converted" / template).write_text("{{ messages }}")
    uptrain("out", "--steps", 1, models=models)
    assert (tmp_path / "out" / template).read_text() == "{{ messages }}"
    (models / "converted/adapter_config.json").write_text("{}")
    with pytest.raises(SystemExit, match="holds an adapter"):
        uptrain("other", models=models)


def test_nothing_is_overwritten(uptrain, tmp_path):
    (tmp_path / "out").mkdir()
    with pytest.raises(SystemExit, match="exists already"):
        uptrain("out")


def test_a_copy_of_the_training_text_is_not_scored(folders, uptrain, tmp_path):
    (tmp_path / "copy").write_text((folders / "text").read_text()[500:900])
    with pytest.raises(SystemExit, match="the same text"):
        uptrain("out", "--evaluation", tmp_path / "copy")


def test_a_model_that_transformers_refuses_gets_a_message(folders, uptrain, tmp_path):
    shutil.copytree(folders / "converted", tmp_path / "converted")
    (tmp_path / "original").mkdir()
    with pytest.raises(SystemExit, match="original"):
        uptrain("out", models=tmp_path)
    assert not (tmp_path / "out.partial").exists()


@pytest.mark.parametrize("name", ["model/notes", "checkpoint.pt"])
def test_a_users_folder_named_like_a_runs_is_left_alone(uptrain, tmp_path, name):
    path = tmp_path / "out.partial" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(SystemExit, match="holds other files"):
        uptrain("out")
    assert path.read_text() == "mine"


@pytest.mark.parametrize("model", ["original", "converted"])
def test_a_place_inside_a_model_is_refused(folders, uptrain, model):
    with pytest.raises(SystemExit, match="inside"):
        uptrain(folders / model / "out")
    assert not list((folders / model).glob("out*"))


def test_two_runs_do_not_share_a_folder(uptrain, tmp_path):
    with Run(tmp_path / "out", []) as first:
        with pytest.raises(SystemExit, match="another run is using"):
            uptrain("out")
        assert first.folder.exists()
