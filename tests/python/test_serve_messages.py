"""What clients put in a chat reaches the model as it would through transformers."""

import json

import pytest
from chat_support import conversation
from serving import CHAT, COMPLETIONS, Server
from transformers import PreTrainedTokenizerFast

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.thinking }}"
    "{{ 'calls' if 'tool_calls' in m }}{{ m.mood }}"
    "{{ m.content|trim if trims else m.content.split('#')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SCORED = {"max_tokens": 4, "seed": 1}


@pytest.fixture(scope="module")
def server(program, served_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "template.jinja"
    path.write_text(TEMPLATE)
    with Server(program.path, served_model, f"--chat-template={path}", "--context=512") as running:
        yield running


@pytest.fixture(scope="module")
def oracle(served_model):
    file = str(served_model / "tokenizer.json")
    return PreTrainedTokenizerFast(tokenizer_file=file, chat_template=TEMPLATE)


def post(server, path, body):
    status, _, reply = server.fetch(path, SCORED | body)
    assert status == 200, reply
    reply = json.loads(reply)
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["logprobs"]


def ask(server, messages, **fields):
    """The prompt's length and the answer's logprobs, which tell one prompt from another."""
    count, scores = post(server, CHAT, {"messages": messages, "logprobs": True, **fields})
    return count, [entry["logprob"] for entry in scores["content"]]


def complete(server, ids):
    count, scores = post(server, COMPLETIONS, {"prompt": ids, "logprobs": 0})
    return count, scores["token_logprobs"]


def with_reply(**keys):
    messages = conversation("Hi", "Yes", "So?")
    messages[1] |= keys
    return messages


@pytest.mark.parametrize(
    "keys",
    [
        {"id": 7, "refusal": "no", "cache_control": {"type": "ephemeral"}, "timestamp": 1.5},
        dict.fromkeys(["tool_calls", "function_call", "audio", "refusal", "reasoning", "images"]),
        {"tool_calls": [], "annotations": [], "images": [], "prefix": False},
        {"provider_specific_fields": {"refusal": None}, "thinking_blocks": [], "status": "done"},
        {"content": [{"type": "text", "text": "Yes", "annotations": [], "index": 0}]},
        {"content": [{"type": "output_text", "text": "Yes"}]},
        {"content": [{"type": "refusal", "refusal": "Yes"}]},
        {"content": ["Yes"]},
    ],
)
def test_keys_that_the_template_does_not_read_change_nothing(server, keys):
    assert ask(server, with_reply(**keys)) == ask(server, with_reply())


def test_other_servers_fields_that_ask_for_nothing_are_accepted(server):
    fields = {"keep_alive": "5m", "cache_prompt": True, "id_slot": -1, "typical_p": 1.0}
    fields |= {"mirostat": 0, "options": {}, "min_tokens": 0, "chat_id": "c"}
    assert ask(server, with_reply(), **fields) == ask(server, with_reply())


@pytest.mark.parametrize(
    "keys",
    [
        {"reasoning_content": "hm"},
        {"reasoning": "hm"},
        {"thinking": "hm"},
        {"reasoning": "a", "thinking": "bb", "reasoning_content": "ccc"},
        {"mood": ["glad", 1]},
    ],
)
def test_the_template_gets_the_keys_that_it_reads(server, oracle, keys):
    messages = with_reply(**keys)
    ids = oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ask(server, messages) == complete(server, ids) != ask(server, with_reply())


def test_a_key_cannot_spell_a_special_token(server):
    added = ask(server, with_reply(mood="<|end|>"))[0] - ask(server, with_reply())[0]
    assert added == len("<|end|>")


@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize("start", ["It is", " It is \n", "", "é CONTINUE_FINAL_MESSAGE_TAG "])
def test_the_last_message_is_continued(server, oracle, start, trims):
    messages = conversation("Hi", start)
    ids = oracle.apply_chat_template(messages, continue_final_message=True, trims=trims)
    expected = complete(server, ids["input_ids"])
    fields = {"continue_final_message": True, "chat_template_kwargs": {"trims": trims}}
    assert ask(server, messages, **fields) == expected
    assert ask(server, messages, **fields, add_generation_prompt=False) == expected


@pytest.mark.parametrize("opens", [False, True])
def test_the_assistants_turn_is_opened_if_asked(server, oracle, opens):
    messages = conversation("Hi", "Yes")
    ids = oracle.apply_chat_template(messages, add_generation_prompt=opens)["input_ids"]
    assert ask(server, messages, add_generation_prompt=opens) == complete(server, ids)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": with_reply(images=["aGk="])}, "messages[1].images"),
        ({"messages": with_reply(audio={"id": "a"})}, "messages[1].audio"),
        ({"messages": with_reply(function_call={"name": "f"})}, "messages[1].function_call"),
        ({"messages": with_reply(prefix=True)}, "messages[1].prefix"),
        ({"mirostat": 2}, "mirostat"),
        ({"options": {"temperature": 0}}, "options"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
        ({"continue_final_message": True, "messages": conversation("Hi", "cut#kept")}, "messages"),
        ({"messages": conversation("dropped#")}, "messages"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(server, fields, param):
    status, error = server.error(CHAT, {"messages": with_reply()} | fields)
    assert (status, error["param"]) == (400, param)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "x" * 512}),
        (COMPLETIONS, {"prompt": ["x", [1] * 513], "max_tokens": 0, "echo": True}),
        (CHAT, {"messages": conversation("x" * 600), "stream": True}),
        (CHAT, {"messages": conversation("x"), "max_completion_tokens": 512}),
        (CHAT, {"messages": conversation("") * 70000}),
    ],
)
def test_an_overflow_has_the_words_that_litellm_looks_for(server, path, body):
    status, error = server.error(path, body)
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert "this model's maximum context length is 512 tokens" in error["message"]
