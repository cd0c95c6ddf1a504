"""writehead convert: users' texts, refusals, and an output that is whole or absent."""

import os
import re
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from conversions import convert, prose
from program import Program
from tiny_models import edit_json, edit_tensors, save_model


@pytest.fixture
def parent(tmp_path):
    """An empty folder to write into."""
    (tmp_path / "parent").mkdir()
    return tmp_path / "parent"


def failure(program, source, parent, *options, kv_heads=1, **settings):
    arguments = "convert", source, parent / "out", "--kv-heads", str(kv_heads), *options
    message = program.failure(*arguments, **settings)
    assert not list(parent.iterdir())
    return message


# ---- Texts ----


def test_line_endings_and_a_bom_change_nothing(program, saved_llama, tmp_path):
    text = prose(2000)
    for name, content in ("plain", text), ("windows", "\ufeff" + text.replace("\n", "\r\n")):
        (tmp_path / "text").write_bytes(content.encode())
        options = "--calibration", tmp_path / "text", "--tokens", "512"
        convert(program, saved_llama, tmp_path / name, 1, *options)
    plain, windows = (tmp_path / name / "model.safetensors" for name in ("plain", "windows"))
    assert plain.read_bytes() == windows.read_bytes()


def test_only_pieces_of_a_huge_text_are_used(program, saved_llama, tmp_path):
    (tmp_path / "text").write_text("値を 共有する。\n" * 500_000)
    options = "--calibration", tmp_path / "text", "--tokens", "512"
    report = convert(program, saved_llama, tmp_path / "out", 1, *options)
    assert (report["calibration_file_tokens"], report["calibration_sampled_tokens"]) == (512, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "has 0 tokens"), (b"too short", "at least 16"), (b"caf\xe9 " * 20, "UTF-8")],
)
@pytest.mark.parametrize("option", ["--calibration", "--evaluation"])
def test_an_unusable_text_is_refused(program, saved_llama, parent, option, content, cause):
    path = parent.parent / "text"
    path.write_bytes(content)
    message = failure(program, saved_llama, parent, option, path)
    assert str(path) in message and cause in message


def test_one_text_for_both_is_refused(program, saved_llama, parent):
    path = parent.parent / "text"
    path.write_text(prose(500))
    options = "--calibration", path, "--evaluation", path
    assert "the same text" in failure(program, saved_llama, parent, *options)


def test_only_text_needs_a_tokenizer(program, llama, parent):
    (llama / "tokenizer.json").unlink()
    assert "tokenizer.json" in failure(program, llama, parent, "--calibration", __file__)
    convert(program, llama, parent / "out", 1, "--tokens", "256")


# ---- Refusals, which come before the weights are looked for ----


@pytest.mark.parametrize(
    ("family", "settings", "kv_heads", "cause"),
    [
        ("llama", {"num_key_value_heads": 6}, 4, "divide the heads; choose from 1, 2, 3, 6"),
        ("llama", {}, 3, "more than it has; choose from 1, 2"),
        ("gpt2", {"n_head": 6}, 2, "only MHA and MQA; choose from 1, 6"),
        ("falcon", {}, 1, "is falcon; those that can be converted are llama, "),
    ],
)
def test_what_cannot_be_done_is_named(program, parent, family, settings, kv_heads, cause):
    source = save_model(parent.parent / "source", family, **settings)
    (source / "model.safetensors").unlink()
    assert cause in failure(program, source, parent, kv_heads=kv_heads)


def test_usage_errors(program, saved_llama, parent):
    assert "--kv-heads is required" in program.failure("convert", saved_llama, "out", code=2)
    assert "calibrated or mean" in failure(program, saved_llama, parent, "--method", "svd", code=2)
    assert "from 2 to 256" in failure(program, saved_llama, parent, "--context", "257")


def test_broken_weights_leave_nothing(program, llama, parent):
    edit_tensors(llama, lambda tensors: {name: t / 0 for name, t in tensors.items()})
    assert "finite" in failure(program, llama, parent)
    edit_json(llama / "config.json", intermediate_size=64)
    assert "config.json implies" in failure(program, llama, parent)


def test_weights_that_outgrow_f16_are_named(program, parent):
    def enlarge(tensors):
        for layer in 0, 1:
            keys = tensors[f"model.layers.{layer}.self_attn.k_proj.weight"].unflatten(0, (2, -1))
            values = tensors[f"model.layers.{layer}.self_attn.v_proj.weight"].unflatten(0, (2, -1))
            # Only the first head's value predicts both, so the fit starts from its small key.
            keys[0], values[1, 1:] = keys[1] / 20, 0
            values[1, 0] = values[0, 0]
            tensors[f"model.layers.{layer}.self_attn.q_proj.weight"] *= 3e4
        return tensors

    source = save_model(parent.parent / "source", dtype=torch.float16)
    edit_tensors(source, enlarge)
    message = failure(program, source, parent, "--tokens", "256")
    assert "q_proj.weight would hold" in message and "bf16" in message


# ---- The folder ----


@pytest.mark.parametrize("kind", ["mkdir", "touch"])
def test_nothing_is_overwritten(program, saved_llama, parent, kind):
    getattr(parent / "out", kind)()
    message = program.failure("convert", saved_llama, f"{parent}/out/", "--kv-heads", "1")
    assert "exists already" in message
    assert list(parent.rglob("*")) == [parent / "out"]


@pytest.mark.parametrize("out", ["a/b/", "a/b/.", "./a//b"])
def test_missing_parents_are_made(program, saved_llama, parent, out):
    program.run("convert", saved_llama, out, "--kv-heads=1", "--method=mean", cwd=parent)
    assert (parent / "a/b/config.json").exists()


def test_a_place_inside_the_model_is_refused(program, llama, tmp_path):
    (tmp_path / "link").symlink_to(llama)
    before = set(llama.iterdir())
    for model, out in (".", "out"), (".", "a/b"), (tmp_path / "link", llama / "a/b"):
        message = program.failure("convert", model, out, "--kv-heads=1", cwd=llama)
        assert "inside the model's folder" in message
    assert set(llama.iterdir()) == before
    convert(program, llama, f"{llama}-mqa", 1, "--method", "mean")


def test_folders_that_only_resemble_a_killed_runs_are_kept(program, llama, parent):
    hidden = [parent / f".writehead-partial-{tag}" for tag in ("0" * 16, "notes", "1" * 17)]
    for folder in hidden:
        shutil.copytree(llama, folder)
    (parent / f".writehead-partial-{'2' * 16}").symlink_to(llama)
    convert(program, hidden[0], parent / "out", 1, "--method", "mean")
    assert all((folder / "config.json").exists() for folder in (*hidden, llama))
    out = parent / f".writehead-partial-{'3' * 16}"
    assert "another name" in program.failure("convert", llama, out, "--kv-heads=1")


@pytest.mark.parametrize("limit", [100, 100_000])
def test_a_failed_write_leaves_nothing(program, saved_llama, parent, limit):
    def restrict():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    assert "File too large" in failure(program, saved_llama, parent, preexec_fn=restrict)


@pytest.mark.parametrize("out", ["old/a/b/out", "a/../old/b/out", "old/a/" + "b" * 300 + "/out"])
def test_a_failure_removes_the_parents_that_it_made_and_no_others(program, llama, parent, out):
    (llama / "model.safetensors").unlink()
    (parent / "old").mkdir()
    program.failure("convert", llama, f"{parent}/{out}", "--kv-heads=1")
    assert list(parent.rglob("*")) == [parent / "old"]


@pytest.fixture
def stopped_run(program, saved_llama, parent):
    """A conversion to parent/out, stopped while it writes the weights."""
    command = [program.path, "convert", saved_llama, parent / "out", "--kv-heads", "1"]
    command += ["--tokens", "8192", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        while not list(parent.glob(".*/model.safetensors")):
            assert run.poll() is None
            time.sleep(0.001)
        run.send_signal(signal.SIGSTOP)
        yield run
        run.kill()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(stopped_run, parent, ending):
    stopped_run.send_signal(ending)
    stopped_run.send_signal(signal.SIGCONT)
    assert stopped_run.wait() == -ending
    assert not list(parent.iterdir())


def test_what_a_killed_run_leaves_goes_with_the_next(program, saved_llama, stopped_run, parent):
    stopped_run.kill()
    stopped_run.wait()
    assert not (parent / "out").exists()
    convert(program, saved_llama, parent / "other", 1, "--method", "mean")
    assert list(parent.iterdir()) == [parent / "other"]


def test_of_two_runs_the_first_to_end_wins(program, saved_llama, stopped_run, parent):
    convert(program, saved_llama, parent / "out", 1, "--method", "mean")
    written = (parent / "out/model.safetensors").read_bytes()
    stopped_run.send_signal(signal.SIGCONT)
    assert b"exists already" in stopped_run.communicate()[1]
    assert list(parent.iterdir()) == [parent / "out"]
    assert (parent / "out/model.safetensors").read_bytes() == written


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_result_outlives_an_interruption_of_its_scoring(program, saved_llama, parent, ending):
    """stdout is a full pipe, so the run cannot end before the signal comes."""
    unread, full = os.pipe2(os.O_NONBLOCK)
    os.write(full, bytes(1 << 20))
    os.set_blocking(full, True)
    command = [
        program.path,
        "convert",
        saved_llama,
        parent / "out",
        "--kv-heads=1",
        "--method=mean",
    ]
    with (
        open(unread),
        open(full, "w"),
        subprocess.Popen(command, stdout=full, stderr=subprocess.PIPE) as run,
    ):
        assert any(line.startswith(b"scoring result") for line in run.stderr)
        published = (parent / "out").exists()
        run.send_signal(ending)
        assert f"is kept in {parent / 'out'}" in run.stderr.read().decode()
    assert published and run.returncode == -ending
    assert (parent / "out/model.safetensors").exists()


# ---- Limits on memory ----


def run_limited(program, kind, mebibytes, *arguments):
    def restrict():
        resource.setrlimit(kind, (mebibytes << 20,) * 2)

    if b"__asan_init" in program.path.read_bytes():
        pytest.skip("AddressSanitizer's own memory hides the program's")
    command = [program.path, *arguments]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=60, preexec_fn=restrict
    )
    assert result.returncode == 0 or (result.returncode == 1 and "memory" in result.stderr)
    return result


@pytest.mark.parametrize("threads", [1, 3, 40])
@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA], ids=["-v", "-d"])
def test_any_limit_on_memory_gives_the_result_or_an_error(
    program, saved_llama, tmp_path, parent, kind, threads
):
    (tmp_path / "text").write_text(prose(400))
    options = "--kv-heads=1", "--tokens=256", "--calibration", tmp_path / "text"
    program.run("convert", saved_llama, tmp_path / "expected", *options)
    expected, codes = (tmp_path / "expected/model.safetensors").read_bytes(), set()
    for limit in 100, 160, 200, 230, 260, 300, 360, 450, 700, 4000:
        arguments = "convert", saved_llama, parent / "out", *options, f"--threads={threads}"
        result = run_limited(program, kind, limit, *arguments)
        codes.add(result.returncode)
        if result.returncode == 0 or "is kept" in result.stderr:
            assert (parent / "out/model.safetensors").read_bytes() == expected
            shutil.rmtree(parent / "out")
        else:
            assert not re.search(r"converting layers .* 100%", result.stderr)
        assert not list(parent.iterdir())
    assert codes == {0, 1}


def test_threads_that_cannot_start_are_named(program, saved_llama):
    arguments = "generate", saved_llama, "--prompt=a", "--threads=1000"
    assert "fewer --threads" in run_limited(program, resource.RLIMIT_AS, 400, *arguments).stderr


def test_other_commands_do_not_load_the_linear_algebra(program, build):
    for path in program.path, build / "libwritehead-engine.so":
        libraries = subprocess.run(["ldd", path], check=True, capture_output=True).stdout
        assert b"jansson" in libraries and b"blas" not in libraries and b"lapack" not in libraries


def test_the_converter_is_found_through_a_link_and_named_if_absent(program, tmp_path):
    (tmp_path / "link").symlink_to(program.path)
    assert b"Usage: writehead convert" in Program(tmp_path / "link").run("convert", "-h").stdout
    alone = Program(shutil.copy(program.path, tmp_path))
    assert f"cannot run {tmp_path}/writehead-convert" in alone.failure("convert", "-h")
