"""writehead chat and generate --chat, on a small random model whose tokens are single bytes."""

import json
import os
import pty
import resource
import select
import signal
import subprocess

import jinja2
import pytest
from chat_support import conversation
from tiny_models import CONTEXT, END, edit_json, load_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture
def model(llama):
    settings = {"chat_template": TEMPLATE, "eos_token": "<|end|>"}
    (llama / "tokenizer_config.json").write_text(json.dumps(settings))
    return llama


def prompt_of(folder, *messages, system=None):
    """What TEMPLATE makes of the user's and the assistant's messages, in turn."""
    tokenizer = load_tokenizer(folder)
    tokenizer.encode_special_tokens = True
    texts = [f"system:{system}"] if system else []
    texts += [f"{'assistant' if i % 2 else 'user'}:{text}" for i, text in enumerate(messages)]
    ids = [token for text in texts for token in [*tokenizer.encode(text).ids, END]]
    return ids + tokenizer.encode("assistant:").ids


def chat(program, folder, text, *options, code=0):
    """The answers, and the notices."""
    arguments = "chat", folder, "--json", "--max-tokens=5", "--ignore-eos", *options
    result = program.run(*arguments, stdin=text.encode(errors="surrogateescape"), code=code)
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr.decode()


def test_generate_applies_the_template_and_keeps_special_tokens_as_text(program, model):
    options = "--chat", "--system=Be brief.", "--prompt=a<|end|>b"
    result = program.json("generate", model, *options)
    assert result["prompt_tokens"] == prompt_of(model, "a<|end|>b", system="Be brief.")


def test_the_templates_own_eos_token_ends_a_reply(program, model):
    command = "generate", model, "--chat", "--prompt=a", "--temperature=50", "--seed=4"
    for path in model.glob("*config.json"):
        edit_json(path, eos_token_id=None)
    edit_json(model / "config.json", max_position_embeddings=4096)
    tokens = program.json(*command, "--max-tokens=2000", "--ignore-eos")["tokens"]
    assert program.json(*command, "--max-tokens=2000")["tokens"] == tokens[: tokens.index(END) + 1]


def test_a_model_without_a_template_is_refused_unless_one_is_given(program, llama, tmp_path):
    assert "--chat-template" in program.failure("chat", llama)
    (tmp_path / "mine.jinja").write_text("[{{ messages[0].content }}]")
    answers, _ = chat(program, llama, "a\n", "--chat-template", tmp_path / "mine.jinja")
    assert answers[0]["prompt_tokens"] == load_tokenizer(llama).encode("[a]").ids


def test_a_turn_sees_the_earlier_ones_and_reuses_their_pages(program, model):
    system, first = "s" * 60, "f" * 60
    answers, notices = chat(program, model, f"{first}\nsecond\n/clear\nthird\n", "--system", system)
    assert [answer["prompt_tokens"] for answer in answers] == [
        prompt_of(model, first, system=system),
        prompt_of(model, first, answers[0]["text"], "second", system=system),
        prompt_of(model, "third", system=system),
    ]
    assert [answer["reused_tokens"] for answer in answers] == [0, 128, 64]
    assert notices.count("--max-tokens") == 3

    options = "--chat", "--system", system, "--prompt=third", "--max-tokens=5", "--ignore-eos"
    assert program.json("generate", model, *options)["logprobs"] == answers[2]["logprobs"]


def test_a_pipe_gets_the_answers_and_nothing_else(program, model):
    options = "--temperature=1", "--seed=1"
    answers, _ = chat(program, model, "a\nb\n", *options)
    result = program.run("chat", model, "--max-tokens=5", "--ignore-eos", *options, stdin=b"a\nb\n")
    assert result.stdout.decode() == "".join(answer["text"] + "\n" for answer in answers)
    assert [answer["seed"] for answer in answers] == [1, 2]


@pytest.mark.parametrize(
    "text", ["a\\\nb\\c\n", "\ufeffa\\\r\nb\\c\r\n", "\n \t\na\\\nb\\c", "a\\\nb\\c\n/exit\nd\n"]
)
def test_the_ways_of_ending_lines_give_the_same_message(program, model, text):
    answers, _ = chat(program, model, text)
    assert [answer["prompt_tokens"] for answer in answers] == [prompt_of(model, "a\nb\\c")]


def test_blanks_around_a_command_do_not_make_it_a_message(program, model):
    answers, _ = chat(program, model, "a\n/clear \n/exits\n\t/exit \nb\n")
    assert [answer["prompt_tokens"] for answer in answers] == [
        prompt_of(model, "a"),
        prompt_of(model, "/exits"),
    ]


def test_help_is_no_message(program, model):
    answers, notices = chat(program, model, "/help\n")
    assert not answers and "/clear" in notices


LONG_CHAT_TEMPLATES = [
    TEMPLATE,
    "{% for m in messages %}{{ loop.index }}:{{ m.content }}{% endfor %}",
    "{{ messages|length }}{% for m in messages %}{{ m.content }};{% endfor %}",
    "{% for m in messages %}{{ m.content if loop.revindex < 4 else m.content[:1] }};{% endfor %}",
    "{% for m in messages %}{{ m.content }}{{ '!' if loop.index % 3 == 0 }}{% endfor %}",
    "{% for m in messages %}{{ m.content }}{% endfor %}{{ messages[-1].content|length }}",
    "{% for m in messages|reverse %}{{ m.content }};{% endfor %}",
]


@pytest.mark.parametrize("template", LONG_CHAT_TEMPLATES)
def test_every_prompt_of_a_long_chat_is_the_whole_conversations(program, model, template):
    edit_json(model / "tokenizer_config.json", chat_template=template)
    edit_json(model / "config.json", max_position_embeddings=8192)
    questions = [str(i % 7 * 11) for i in range(80)]
    answers, _ = chat(program, model, "\n".join(questions), "--max-tokens=1")
    oracle, tokenizer, texts = jinja2.Template(template), load_tokenizer(model), []
    for question, answer in zip(questions, answers, strict=True):
        messages = conversation(*texts, question)
        prompt = oracle.render(messages=messages, eos_token="<|end|>", add_generation_prompt=True)
        assert answer["prompt_tokens"] == tokenizer.encode(prompt).ids
        texts += question, answer["text"]


def test_a_turn_costs_no_more_in_a_longer_chat(program, model, monkeypatch):
    """With this setting glibc maps each allocation, so page faults count the template's work."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "0")
    edit_json(model / "config.json", max_position_embeddings=8192)

    def faults(turns):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        program.run("chat", model, "--max-tokens=1", "--threads=1", stdin=b"a\n" * turns)
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt - before

    short, middle, long = faults(40), faults(100), faults(160)
    assert long - middle < 1.3 * (middle - short)


@pytest.mark.parametrize("option", [b"--kv-memory=1k", b"--system=\xff"])
def test_an_option_that_no_turn_could_survive_is_refused_by_name(program, model, option):
    assert option.split(b"=")[0].decode() in program.failure("chat", model, option)


@pytest.mark.parametrize("option", ["--context=128", "--kv-memory=70kB"])
def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_prompt(program, model, option):
    answers, notices = chat(
        program, model, "".join(f"{i}\n" for i in range(9)), "--system=s", option
    )
    messages = [text for i, answer in enumerate(answers) for text in (str(i), answer["text"])][:-1]
    endings = [prompt_of(model, *messages[start:], system="s") for start in range(2, 17, 2)]
    assert answers[-1]["prompt_tokens"] in endings
    assert all(len(answer["tokens"]) == 5 for answer in answers)
    assert "context of 128 tokens is full: dropped the oldest" in notices


@pytest.mark.parametrize(
    ("line", "words"), [("a" * CONTEXT, "by itself"), ("a\0", "NUL"), ("\udcff", "UTF-8")]
)
def test_a_bad_message_ends_a_piped_chat(program, model, line, words):
    answers, notices = chat(program, model, f"a\n{line}\nb\n", code=1)
    assert len(answers) == 1 and words in notices


def test_a_cache_that_would_outgrow_the_memory_gets_a_warning(program, model):
    beyond = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + (1 << 30)
    assert "lower --kv-memory" in chat(program, model, "a\n", f"--kv-memory={beyond}B")[1]
    assert "--kv-memory" not in chat(program, model, "a\n", "--kv-memory=1MB")[1]


def test_the_default_cache_fits_a_limit_on_address_space(program, model):
    if b"__asan_init" in program.path.read_bytes():
        pytest.skip("AddressSanitizer needs terabytes of address space")
    edit_json(model / "config.json", max_position_embeddings=1 << 24)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    options = "--max-tokens=1", "--threads=1"
    result = program.run("chat", model, *options, stdin=b"a\n", preexec_fn=limit)
    assert b"holds a context of" in result.stderr


class Terminal:
    """A chat whose standard input is a terminal."""

    def __init__(self, program, *arguments):
        self.keyboard, terminal = pty.openpty()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
        self.process = subprocess.Popen([program.path, "chat", *arguments], stdin=terminal, **pipes)
        os.close(terminal)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
        os.close(self.keyboard)

    def wait_for(self, words):
        """Reads stderr up to these words, and gives what came on stdout meanwhile."""
        out, errors = self.process.stdout, self.process.stderr
        seen = {out: b"", errors: b""}
        while not seen[errors].endswith(words):
            ready, _, _ = select.select([out, errors], [], [], 60)
            piece = ready[0].read(65536 if ready[0] is out else 1)
            assert piece, seen[errors]
            seen[ready[0]] += piece
        return seen[out]

    def type(self, keys):
        os.write(self.keyboard, keys)


def test_on_a_terminal_a_refused_message_loses_nothing(program, model):
    with Terminal(program, model, "--json", "--max-tokens=5", "--ignore-eos") as terminal:
        terminal.type(b"a\n" + b"x" * CONTEXT + b"\nb\n\x04")
        output, notices = terminal.process.communicate(timeout=60)
        assert terminal.process.returncode == 0 and b"by itself" in notices
    first, second = map(json.loads, output.splitlines())
    assert second["prompt_tokens"] == prompt_of(model, "a", first["text"], "b")


def test_ctrl_c_stops_an_answer_and_not_the_chat(program, model):
    edit_json(model / "config.json", max_position_embeddings=1 << 20)
    with Terminal(program, model, "--max-tokens=200000", "--ignore-eos", "--threads=1") as terminal:
        for message in [b"a\n", b"b\n"]:
            terminal.wait_for(b"> ")
            terminal.type(message)
            assert terminal.process.stdout.read(1)
            terminal.process.send_signal(signal.SIGINT)
        assert terminal.wait_for(b"> ").endswith(b"\n")
        terminal.type(b"\x04")
        assert terminal.process.wait(60) == 0
