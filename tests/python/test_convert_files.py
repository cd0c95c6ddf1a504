"""writehead convert: the files beside the weights, from a folder and from the hub."""

import json

import pytest
from mock_hub import REPO, TOKEN
from tiny_models import edit_json
from transformers import AutoTokenizer

OPTIONS = "--kv-heads=1", "--method=mean", "--threads=1"
AUTO_MAP = {"AutoConfig": "settings.Own", "AutoModel": "other/repo--elsewhere.Own"}
NAMED = {  # which can be found without a list of files
    "chat_template.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tools",
    "added_tokens.json": "{}",
    "processor_config.json": "{}",
    "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": [None, "words.Own"]}}),
    "settings.py": "if True:\r\n    from .helper import x\r\n",
    "helper.py": "from .settings import y",
    "words.py": "",
    "LICENSE": "free",
}
UNUSUAL = {
    "additional_chat_templates/größe #1.jinja": "odd",
    "custom_generate/generate.py": "",
    "video_preprocessor_config.json": "{}",
    "tokenizer.model.v3": "",
    "qwen.tiktoken": "",
    "vocab.txt": "",
    "imported_otherwise.py": "",
}
LEFT = ["README.md", "optimizer.pt", "params.json", "token", "text.txt", "onnx/tokenizer.json"]
LEFT += ["._tokenizer.json", "pytorch_model.bin.index.json"]


def add_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode())


def assert_holds(folder, files):
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    own = {"config.json", "generation_config.json", "tokenizer.json", "model.safetensors"}
    assert names == own | files.keys()
    assert {name: (folder / name).read_bytes().decode() for name in files} == files


@pytest.fixture
def source(llama, hub):
    add_files(llama, NAMED | UNUSUAL | dict.fromkeys(LEFT, "{}"))
    edit_json(llama / "config.json", auto_map=AUTO_MAP)
    hub.publish(llama)
    return llama


@pytest.mark.parametrize("from_hub", [False, True])
def test_all_that_transformers_reads_is_copied(program, source, hub, tmp_path, from_hub):
    hub.fail("GET", "/api", lambda request: request.reply(503))
    program.run("convert", REPO if from_hub else source, "out", *OPTIONS)
    assert_holds(tmp_path / "out", NAMED | UNUSUAL)
    assert json.loads((tmp_path / "out/config.json").read_text())["auto_map"] == AUTO_MAP
    assert not any(request.path.endswith(f"/{name}") for request in hub.requests for name in LEFT)


def test_transformers_finds_the_same_templates(program, llama, tmp_path):
    add_files(llama, {name: text for name, text in (NAMED | UNUSUAL).items() if "jinja" in name})
    program.run("convert", llama, tmp_path / "out", *OPTIONS)
    expected, actual = (AutoTokenizer.from_pretrained(path) for path in (llama, tmp_path / "out"))
    assert actual.chat_template == expected.chat_template and len(actual.chat_template) == 3


def test_a_mirror_with_no_list_is_asked_by_name(program, source, hub, tmp_path):
    hub.mirror = True
    assert b"does not list the files" in program.run("convert", REPO, "out", *OPTIONS).stderr
    assert_holds(tmp_path / "out", NAMED)


def test_a_refused_list_does_not_cost_a_gated_model_its_token(
    program, source, hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.gated = True
    hub.intercept = lambda request: "/api/" in request.path and not request.reply(403)
    program.run("convert", REPO, "out", *OPTIONS)
    assert_holds(tmp_path / "out", NAMED)


def test_the_cache_serves_a_conversion_offline(program, source, tmp_path, monkeypatch):
    program.run("convert", REPO, "first", *OPTIONS)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program.run("convert", REPO, "out", *OPTIONS)
    assert_holds(tmp_path / "out", NAMED | UNUSUAL)


def test_a_file_that_cannot_be_fetched_is_not_left_out(program, source, hub, tmp_path):
    program.run("generate", REPO, "--prompt=a", "--max-tokens=1")
    hub.intercept = lambda request: request.path.endswith("use.jinja") and not request.reply(400)
    assert "tool_use.jinja" in program.failure("convert", REPO, "out", *OPTIONS)
    assert not (tmp_path / "out").exists()


def test_a_list_past_its_limit_is_an_error(program, source, hub):
    body = b"[" + b" " * (17 << 20) + b"]"
    hub.intercept = lambda request: "/api/" in request.path and not request.reply(200, {}, body)
    assert "the list of files" in program.failure("convert", REPO, "out", *OPTIONS)


def test_a_list_cannot_choose_a_path(program, source, hub, tmp_path):
    names = "../../x.model", "/x.model", "custom_generate/../../x", "custom_generate/..", 5
    body = json.dumps([{"type": "file", "path": name} for name in names]).encode()
    hub.intercept = lambda request: "/api/" in request.path and not request.reply(200, {}, body)
    program.run("convert", REPO, "out", *OPTIONS)
    assert not any(request.path.endswith(("x.model", "/x", "..")) for request in hub.requests)


def test_a_failure_removes_the_inner_folders_too(program, source, tmp_path):
    (source / "model.safetensors").unlink()
    program.failure("convert", source, "parent/out", *OPTIONS)
    assert not (tmp_path / "parent").exists()


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_the_config_no_longer_points_to_other_files(program, llama, tmp_path, kv_heads):
    (llama / "model.safetensors").rename(llama / "w.safetensors")
    edit_json(llama / "config.json", transformers_weights="w.safetensors")
    program.run("convert", llama, tmp_path / "out", f"--kv-heads={kv_heads}", "--method=mean")
    assert "transformers_weights" not in json.loads((tmp_path / "out/config.json").read_text())
