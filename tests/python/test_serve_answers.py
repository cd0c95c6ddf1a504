"""What an answer's text holds, and whose turn comes when."""

import json
import shutil

import pytest
from chat_support import conversation
from serving import CHAT, COMPLETIONS, Server, parse_events
from tiny_models import END, load_tokenizer
from tokenizers import AddedToken

PAD, THINK, WORD = END + 1, END + 2, END + 3


@pytest.fixture(scope="module")
def folder(served_model, tmp_path_factory):
    folder = shutil.copytree(served_model, tmp_path_factory.mktemp("answers") / "model")
    tokenizer = load_tokenizer(folder)
    tokenizer.add_special_tokens(["<|pad|>", "[THINK]"])
    tokenizer.add_tokens([AddedToken("<|word|>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def server(program, folder):
    options = ["--max-running=8", "--kv-memory=4MiB", "--threads=1"]
    with Server(program.path, folder, *options) as running:
        yield running


def answer(server, path, **fields):
    biases = dict.fromkeys([PAD, THINK, WORD, 65], 100)
    body = {"seed": 1, "temperature": 2, "max_tokens": 40, "logit_bias": biases} | fields
    body |= {"messages": conversation("Hi")} if path == CHAT else {"prompt": "Hi"}
    status, _, reply = server.fetch(path, body)
    assert status == 200, reply
    parts = parse_events(reply)[:-1] if fields.get("stream") else [json.loads(reply)]
    choices = [part["choices"][0] for part in parts]
    texts = [
        (c.get("delta") or c["message"])["content"] if path == CHAT else c["text"] for c in choices
    ]
    return "".join(texts), choices[-1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_control_tokens_are_left_out_unless_asked_for(server, path, stream):
    text, _ = answer(server, path, stream=stream)
    assert "<|pad|>" not in text and "[THINK]" in text and "<|word|>" in text
    spelled, _ = answer(server, path, stream=stream, skip_special_tokens=False)
    assert text == spelled.replace("<|pad|>", "") != spelled
    cut, choice = answer(server, path, stream=stream, stop="<|pad|>")
    assert (cut, choice["finish_reason"]) == (spelled.partition("<|pad|>")[0], "stop")


@pytest.mark.parametrize("skip", [True, False])
def test_offsets_point_into_the_text(server, skip):
    text, choice = answer(server, COMPLETIONS, echo=True, logprobs=0, skip_special_tokens=skip)
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert len(tokens) == 2 + 40 and "<|pad|>" in tokens
    pieces = [text[a:b] for a, b in zip(offsets, [*offsets[1:], None], strict=True)]
    assert pieces == ["" if skip and token == "<|pad|>" else token for token in tokens]


@pytest.mark.parametrize("command", [["generate", "--prompt=Hi"], ["chat"]])
def test_commands_leave_control_tokens_out(program, folder, command):
    options = ["--temperature=100", "--seed=1", "--max-tokens=1500", "--ignore-eos", "--threads=1"]
    result = program.json(command[0], folder, *command[1:], *options, stdin=b"Hi\n")
    assert {PAD, END, THINK} <= set(result["tokens"])
    shown = [id for id in result["tokens"] if id not in (PAD, END)]
    assert result["text"] == load_tokenizer(folder).decode(shown, skip_special_tokens=False)


# The pool holds 8,192 tokens.
LONG = {"max_tokens": 3000, "ignore_eos": True}


def test_many_prompts_in_one_request_do_not_hold_up_another(server):
    with server.send(COMPLETIONS, LONG | {"prompt": ["a"] * 128, "max_tokens": 1000}):
        server.wait_for(requests_held=1, requests_running=8)
        assert server.fetch(COMPLETIONS, {"prompt": "b", "max_tokens": 1})[0] == 200
        assert server.metrics()["requests_waiting"] > 8
    server.wait_idle()


def test_a_short_prompt_passes_one_that_waits_for_room(server):
    with server.send(COMPLETIONS, LONG | {"prompt": "a" * 200, "n": 64}):
        server.wait_for(requests_running=1)
        with server.send(COMPLETIONS, {"prompt": "b" * 8100, "max_tokens": 1}):
            server.wait_for(requests_waiting=1)
            assert server.fetch(COMPLETIONS, {"prompt": "c", "max_tokens": 1})[0] == 200
            assert server.metrics()["requests_waiting"] == 1
    server.wait_idle()
