"""--cache-dir, and --snapshot with windows, on small random models whose tokens are bytes."""

import ctypes
import hashlib
import json
import os
import re
import resource
import shutil
import signal
import stat
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from serving import COMPLETIONS, Server, wait_until
from tiny_models import edit_json, save_model

FOLDER = "writehead-pages-1"
DOCUMENT = "".join(f"Line {n}. " for n in range(60))[:400]  # 6 pages and a bit


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "not" / "yet"


def pages(cache):
    """The latest to be used come first, and so a prompt's are in order."""
    files = [path for path in (cache / FOLDER).iterdir() if len(path.name) == 64]
    return sorted(files, key=lambda path: -path.stat().st_mtime_ns)


def generate(program, model, prompt, *options, **how):
    words = "generate", model, "--prompt", prompt, "--max-tokens=4", "--ignore-eos", "--threads=1"
    return program.json(*words, *options, **how)


def reused(program, model, prompt, cache, *options, flag="--cache-dir", **how):
    """How many tokens a run reuses. It must have the bits of a run that has no cache."""
    result = generate(program, model, prompt, flag, cache, *options, **how)
    assert result["logprobs"] == generate(program, model, prompt, **how)["logprobs"]
    return result["reused_tokens"]


def ask(server, prompt, **fields):
    """The tokens that were cached, and the answer."""
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    status, _, content = server.fetch(COMPLETIONS, body | fields)
    assert status == 200
    reply = json.loads(content)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "gemma4_text", "deepseek_v32"])
def test_a_document_serves_another_question(program, tmp_path, cache, family):
    model = save_model(tmp_path / "model", family, max_position_embeddings=512)
    snapshot = tmp_path / "prompt.kv"
    for place, flag, count in (cache, "--cache-dir", 384), (snapshot, "--snapshot", 400):
        generate(program, model, DOCUMENT + "Why? " * 20, flag, place)
        assert reused(program, model, DOCUMENT + "How?", place, flag=flag) == count


def build_id(path):
    notes = subprocess.check_output(["readelf", "--notes", path], text=True)
    return bytes.fromhex(re.search(r"Build ID: (\w+)", notes)[1])


def test_the_files_are_as_the_manual_says(program, served_model, tmp_path, cache):
    options = "--cache-dir", cache, "--kv=int8,int4", "--snapshot", tmp_path / "whole.kv"
    portable = os.environ | {"WRITEHEAD_ISA": "portable"}
    ids = generate(program, served_model, DOCUMENT[:128], *options, env=portable)["prompt_tokens"]
    whole = (tmp_path / "whole.kv").read_bytes()
    layers, _, _, model_bytes = struct.unpack_from("<4I", whole, 12)
    table = whole[32 : 32 + 40 * layers]
    model_at = 32 + len(table) + 4 * 128
    record = struct.unpack_from("<Q", table, 32)[0] + 8

    ctypes.CDLL("libm.so.6")
    libm = re.search(r"/\S+/libm\.so\S*", Path("/proc/self/maps").read_text())[0]
    parts = [FOLDER.encode(), whole[model_at : model_at + model_bytes], b"int8", b"int4"]
    parts += [b"portable", build_id(program.path), build_id(program.path), build_id(libm), b""]
    key = bytes(32)
    for part in parts:
        key = hashlib.sha256(key + part).digest()
    assert len(pages(cache)) == 2
    for number, path in enumerate(pages(cache)):
        key = hashlib.sha256(key + struct.pack("<64i", *ids[64 * number :][:64])).digest()
        head = whole[:8] + struct.pack("<6I", 2, layers, 64, 0, 64, 0) + table + key.hex().encode()
        content = path.read_bytes()
        assert path.name == key.hex() and content.startswith(head)
        assert len(content) == len(head) + 8 + layers * record
        for layer in range(layers):
            page = whole[model_at + model_bytes + 8 + (2 * layer + number) * record :][: record - 8]
            assert content[len(head) + 8 + layer * record :].startswith(page)
    usage = 2 * -(-len(content) // 4096) * 4096
    assert (cache / FOLDER / "usage").read_bytes() == struct.pack("<q", usage)
    assert stat.S_IMODE((cache / FOLDER).stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache / FOLDER).iterdir()} == {0o600}


def test_other_weights_and_settings_miss(program, llama, cache):
    edit_json(llama / "config.json", max_position_embeddings=512)
    assert reused(program, llama, DOCUMENT, cache) == 0
    result = generate(program, llama, DOCUMENT, "--cache-dir", cache, "--weights=f16")
    assert result["reused_tokens"] == 0
    assert reused(program, llama, DOCUMENT, cache) == 384
    edit_json(llama / "config.json", rms_norm_eps=1e-3)
    assert reused(program, llama, DOCUMENT, cache) == 0


def test_pages_from_a_snapshot_are_not_kept(program, served_model, tmp_path, cache):
    """Another instruction set made them, so they would change a later run's bits."""
    snapshot = "--snapshot", tmp_path / "prompt.kv"
    portable = os.environ | {"WRITEHEAD_ISA": "portable"}
    generate(program, served_model, DOCUMENT[:200], *snapshot, env=portable)
    both = generate(program, served_model, DOCUMENT, *snapshot, "--cache-dir", cache)
    assert both["reused_tokens"] == 200
    assert reused(program, served_model, DOCUMENT, cache) == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, other: b"",
        lambda content, other: content[:-1],
        lambda content, other: content[:8] + b"\3" + content[9:],
        lambda content, other: content[:-20] + bytes([content[-20] ^ 1]) + content[-19:],
        lambda content, other: other,
    ],
    ids=["empty", "cut", "version", "bit", "swapped"],
)
def test_a_damaged_page_is_a_miss_and_is_replaced(program, served_model, cache, damage):
    generate(program, served_model, DOCUMENT, "--cache-dir", cache)
    third, fourth = pages(cache)[2:4]
    content = third.read_bytes()
    third.write_bytes(damage(content, fourth.read_bytes()))
    assert reused(program, served_model, DOCUMENT, cache) == 128
    assert third.read_bytes() == content


def test_one_run_replaces_all_the_torn_pages(program, served_model, cache):
    generate(program, served_model, DOCUMENT, "--cache-dir", cache)
    for path in pages(cache)[1:]:
        path.write_bytes(b"")
    assert [reused(program, served_model, DOCUMENT, cache) for _ in range(2)] == [64, 384]


def test_eviction_takes_the_end_of_the_oldest_prefix_and_only_pages(program, served_model, cache):
    generate(program, served_model, DOCUMENT, "--cache-dir", cache)
    size = -(-pages(cache)[0].stat().st_size // 4096) * 4096
    theirs = [cache / ("a" * 64), cache / FOLDER / "notes", cache / FOLDER / ("a" * 64 + ".txt")]
    for path in theirs:
        path.write_bytes(bytes(size))
        os.utime(path, (1, 1))

    def limited(prompt, most):
        count = reused(program, served_model, prompt, cache, f"--cache-dir-size={most * size}")
        assert len(pages(cache)) <= most
        return count

    limited("x", 4)
    assert limited(DOCUMENT, 4) == 256
    assert limited("x" * 65, 4) == 0
    assert limited("x" * 65, 4) == 64
    assert limited(DOCUMENT, 4) == 128
    assert all(path.exists() for path in theirs)


def test_a_folder_that_cannot_serve_is_refused(program, served_model, cache, tmp_path):
    def refusal(*options):
        return program.failure("generate", served_model, "--prompt=x", *options)

    assert "needs --cache-dir" in refusal("--cache-dir-size=1GiB")
    assert "a page of 64 tokens needs" in refusal("--cache-dir", cache, "--cache-dir-size=100")
    assert "Not a directory" in refusal("--cache-dir", served_model / "config.json")
    (cache / FOLDER).mkdir(parents=True)
    (cache / FOLDER).chmod(0o770)
    assert "mode 700" in refusal("--cache-dir", cache)
    (tmp_path / FOLDER).symlink_to(tmp_path)
    assert FOLDER in refusal("--cache-dir", tmp_path)


def test_two_servers_share_pages_within_one_limit(program, served_model, cache):
    options = "--cache-dir", cache, "--cache-dir-size=2MiB", "--threads=1"
    with (
        Server(program.path, served_model, *options) as first,
        Server(program.path, served_model, *options) as second,
    ):
        answer = ask(first, DOCUMENT, cache_salt="a")[1]
        wait_until(lambda: len(pages(cache)) == 6)
        assert ask(second, DOCUMENT, cache_salt="a") == (384, answer)
        assert second.metrics()["disk_tokens_total"] == 384
        assert ask(second, DOCUMENT, cache_salt="b")[0] == 0
        with ThreadPoolExecutor(4) as threads:
            prompts = [f"{n}{DOCUMENT}" for n in range(24)]
            list(threads.map(ask, [first, second] * 12, prompts))
    assert 1 << 20 < sum(path.stat().st_size for path in pages(cache)) <= 2 << 20


def test_a_killed_server_leaves_its_pages(program, served_model, cache):
    killed = Server(program.path, served_model, "--cache-dir", cache)
    with killed.process, killed.errors:
        try:
            answer = ask(killed, DOCUMENT)[1]
            wait_until(lambda: len(pages(cache)) == 6)
        finally:
            killed.process.kill()
    (cache / FOLDER / "partial").write_text("half of a page")
    with Server(program.path, served_model, "--cache-dir", cache) as server:
        assert ask(server, DOCUMENT) == (384, answer)
    assert not (cache / FOLDER / "partial").exists()


def test_a_server_outlasts_a_deleted_folder_and_failing_writes(program, served_model, cache):
    with Server(program.path, served_model, "--cache-dir", cache) as server:
        wait_until((cache / FOLDER / "usage").exists)
        shutil.rmtree(cache)
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1000, limits[1]))
        answer = ask(server, DOCUMENT)[1]
        wait_until(lambda: ask(server, "x") and server.metrics()["disk_failures_total"] == 6)
        assert os.listdir(cache / FOLDER) == ["usage"]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        assert ask(server, DOCUMENT) == (384, answer)
    assert len(pages(cache)) == 6


def test_a_fault_in_the_writer_would_reach_a_crash_handler(program, served_model, cache):
    faults = {signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP}

    def blocked():
        for status in Path(f"/proc/{server.process.pid}/task").glob("*/status"):
            mask = int(re.search(r"SigBlk:\s*(\w+)", status.read_text())[1], 16)
            yield from (number for number in {*faults, signal.SIGXFSZ} if mask >> (number - 1) & 1)

    with Server(program.path, served_model, "--cache-dir", cache) as server:
        ask(server, DOCUMENT)
        # Any thread blocks every signal for a moment as it starts.
        wait_until(lambda: list(blocked()) == [signal.SIGXFSZ])


def test_a_harness_gets_the_same_scores_from_one_context(program, served_model):
    prompts = [list((DOCUMENT[:100] + choice).encode()) for choice in ("Yes", "No", "Maybe")]
    scoring = {"echo": True, "max_tokens": 1}
    with Server(program.path, served_model) as server:
        alone = [ask(server, p, cache_salt=str(p[-1]), **scoring)[1][0] for p in prompts]
        count, batch = ask(server, prompts, **scoring)
        assert count == 2 * 99
        assert [c["logprobs"] for c in batch] == [c["logprobs"] for c in alone]
        in_turn = [ask(server, p, cache_salt="another", **scoring) for p in prompts]
        assert in_turn == [(n, [choice]) for n, choice in zip((0, 99, 99), alone, strict=True)]
