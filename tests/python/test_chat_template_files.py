"""A template that would leave the user's message out is refused, and the error says why."""

import json

import pytest
from chat_support import Template, TemplateError, conversation
from tokenizer_support import Tokenizer

GOOD = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}\n{% endfor %}"
IN_JSON = json.dumps({"chat_template": GOOD, "model_max_length": 10**30}, indent=1)
FOR_PARTS = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
REFUSED = [
    ("t.txt", b"You are a helpful assistant.\n", "plain text"),
    ("t.jinja", b"", "empty"),
    ("t.jinja", GOOD.encode("utf-16"), "save it as UTF-8"),
    ("t.json.txt", IN_JSON.encode("utf-8-sig"), "is JSON"),
    ("t.jinja", json.dumps(GOOD).encode() + b"\r\n", "is JSON"),
    ("t.JSON", b'{"template": "{{ messages }}"}', "no chat_template"),
    ("t.json", b'{"chat_template": ""}', "empty"),
    ("t.jinja", b"User: {{ prompt }}", "leaves the user's message out"),
    ("t.jinja", FOR_PARTS.encode(), "not a list of parts"),
]
COMMANDS = [["generate", "--chat", "--prompt=Hi"], ["chat"], ["serve", "--port=0"]]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED)
def test_every_command_refuses_it(program, saved_llama, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    for command, *options in COMMANDS:
        error = program.failure(
            command, saved_llama, *options, f"--chat-template={tmp_path / name}"
        )
        assert name in error and cause in error


def prompt_of(program, folder, *options):
    options = ["--chat", "--prompt=Hi", "--max-tokens=1", *options]
    return program.json("generate", folder, *options)["prompt_tokens"]


@pytest.mark.parametrize(("name", "text"), [("t.JSON", IN_JSON), ("t.Json", IN_JSON), ("t", GOOD)])
def test_any_case_and_line_end_gives_the_same_prompt(program, llama, name, text):
    (llama / "chat_template.jinja").write_text(GOOD)
    (llama / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert prompt_of(program, llama, "--chat-template", llama / name) == prompt_of(program, llama)


def test_an_additional_template_named_default_comes_first_as_in_transformers(program, llama):
    from transformers import PreTrainedTokenizerFast

    (llama / "additional_chat_templates").mkdir()
    (llama / "chat_template.jinja").write_text(GOOD)
    for name in "tool_use", "default":
        (llama / "additional_chat_templates" / f"{name}.jinja").write_text(name + GOOD)
        expected = PreTrainedTokenizerFast.from_pretrained(llama).apply_chat_template(
            conversation("Hi")
        )
        assert prompt_of(program, llama) == expected["input_ids"]


@pytest.mark.parametrize("start", ["The answer is", "The answer is ", ""])
@pytest.mark.parametrize("template", [GOOD, GOOD.replace("m.content", "m.content|trim")])
def test_a_final_message_is_continued_as_in_transformers(engine, saved_llama, template, start):
    from transformers import PreTrainedTokenizerFast

    messages, options = conversation("Hi", start), {"continue_final_message": True}
    expected = PreTrainedTokenizerFast.from_pretrained(saved_llama).apply_chat_template(
        messages, chat_template=template, tokenize=False, **options
    )
    assert Template.from_source(engine, template).render(messages, **options) == expected


def test_encoding_refuses_a_prompt_without_the_last_question(engine, saved_llama):
    tokenizer = Tokenizer(engine, saved_llama / "tokenizer.json")
    first_only = Template.from_source(engine, "{{ messages[0].content|upper|tojson }}")
    assert first_only.encode(tokenizer, conversation("Hi"))
    assert first_only.encode(tokenizer, conversation("Hi", "Yes", " \n"))
    for template in first_only, Template.from_source(engine, "Hi"):
        with pytest.raises(TemplateError, match="leaves the user's message out"):
            template.encode(tokenizer, conversation("Hi", "Yes", "Hi"))
