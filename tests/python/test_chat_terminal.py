"""writehead chat on a pseudo-terminal that controls it, as a user's does."""

import fcntl
import json
import os
import pty
import select
import signal
import subprocess
import termios

import pytest
from tiny_models import END, edit_json, load_tokenizer

UP, DOWN, RIGHT, LEFT = "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D"
HOME, END_KEY, DELETE = "\x1b[H", "\x1b[F", "\x1b[3~"
PASTES_ON, PASTES_OFF = b"\x1b[?2004h", b"\x1b[?2004l"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.fixture
def model(llama):
    """Its prompt is the latest message alone, and a window keeps a long one quick."""
    settings = {
        "chat_template": "{{ messages[-1].content }}{{ eos_token }}",
        "eos_token": "<|end|>",
    }
    (llama / "tokenizer_config.json").write_text(json.dumps(settings))
    changes = {"model_type": "mistral", "sliding_window": 8, "max_position_embeddings": 1 << 20}
    edit_json(llama / "config.json", **changes)
    return llama


def as_after_a_login():
    fcntl.ioctl(0, termios.TIOCSCTTY)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup


class Terminal:
    """Runs a command whose stdin and stderr are the terminal, and whose stdout is a pipe."""

    def __init__(self, command, **variables):
        self.master, self.slave = pty.openpty()
        self.modes = termios.tcgetattr(self.slave)
        self.process = subprocess.Popen(
            command,
            stdin=self.slave,
            stdout=subprocess.PIPE,
            stderr=self.slave,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C"} | variables,
            start_new_session=True,
            preexec_fn=as_after_a_login,
        )
        os.set_blocking(self.master, False)
        self.screen, self.output, self.unsent = b"", b"", b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.master)
        os.close(self.slave)
        with self.process:
            self.process.kill()

    def run_until(self, condition):
        out = self.process.stdout.fileno()
        while not condition():
            writing = [self.master] if self.unsent else []
            readable, writable, _ = select.select([self.master, out], writing, [], 30)
            assert readable or writable, self.screen[-500:]
            if writable:
                self.unsent = self.unsent[os.write(self.master, self.unsent) :]
            if self.master in readable:
                self.screen += os.read(self.master, 65536)
            elif out in readable:
                assert (piece := os.read(out, 65536)), self.screen[-500:]
                self.output += piece

    def type(self, keys):
        self.unsent += keys.encode(errors="surrogateescape")
        self.run_until(lambda: not self.unsent)

    def wait_for(self, words):
        """Gives the screen up to them, and forgets that."""
        self.run_until(lambda: words in self.screen)
        before, _, self.screen = self.screen.partition(words)
        return before

    def has_its_modes_back(self):
        return termios.tcgetattr(self.slave) == self.modes


class Chat(Terminal):
    def __init__(self, program, model, *options, **variables):
        options = options or ("--json", "--max-tokens=1")
        command = [program.path, "chat", model, "--threads=1", "--ignore-eos", *options]
        super().__init__(command, **variables)
        self.tokenizer = load_tokenizer(model)
        self.wait_for(b"> ")

    def message(self, keys):
        """What reaches the model next. It returns at the prompt after the answer."""
        self.type(keys)
        self.run_until(lambda: b"\n" in self.output)
        line, _, self.output = self.output.partition(b"\n")
        self.wait_for(b"--max-tokens)")
        self.wait_for(b"> ")
        *ids, last = json.loads(line)["prompt_tokens"]
        assert last == END
        return self.tokenizer.decode(ids)


OTHER_KEYS = "OP [15~ [24;2~ [[A [5~ [2~ [2$ [3^ [Z [1;2A O2Q [I [12;40R x ]11;rgb:0/0/0\a (B"
EDITS = [
    (f"ac{LEFT}b{RIGHT}d", "abcd"),
    ("ac\x1bODb\x1bOCd", "abcd"),
    (f"bc{HOME}a{END_KEY}d", "abcd"),
    ("bc\x1b[1~a\x1b[4~d", "abcd"),
    (f"xab{HOME}{DELETE}{END_KEY}{DELETE}", "ab"),
    ("one three\x1b[1;5Dtwo \x1b[1;5C!", "one two three!"),
    ("one two\x1bb\x1bdx y\x1b\x7fz", "one x z"),
    ("gone\x15abx\x7f\x01\x04", "b"),
    (f"é日本😀{LEFT}\x7fñ\xa0", "é日ñ\xa0😀"),
    ("a\tb\x00\x16\x18\x1f\x85c", "a\tbc"),
    ("".join(f"\x1b{key}." for key in OTHER_KEYS.split()), "." * len(OTHER_KEYS.split())),
    (f"a\x1b{LEFT}b", "ba"),
]


@pytest.mark.parametrize("term", ["xterm", "dumb", "emacs"])
def test_keys_edit_the_line_and_none_reaches_the_model(program, model, term):
    with Chat(program, model, TERM=term) as chat:
        assert [chat.message(keys + "\r") for keys, _ in EDITS] == [text for _, text in EDITS]


def test_history_recalls_and_searches_and_writes_no_file(program, model, tmp_path):
    (home := tmp_path / "home").mkdir()
    with Chat(program, model, HOME=str(home)) as chat:
        for text in "first", "sécond\nline", "third":
            chat.message(pasted(text) + "\r")
        assert chat.message(f"{UP}{UP}!\r") == "sécond\nline!"
        assert chat.message(f"draft{UP}{DOWN}\r") == "draft"
        assert chat.message("\x12irs\r") == "first"
        assert chat.message(f"\x12thi{DELETE}\r") == "hird"
        assert chat.message(f"{'long ' * 300}.{UP}{UP}{DOWN}\r") == "long " * 300 + "."
        chat.type("\x04")
        assert chat.process.wait(30) == 0 and not list(home.iterdir())


def test_a_paste_is_one_message(program, model):
    text = "one\n\n\tindented \\\n/exit\nlast é"
    with Chat(program, model) as chat:
        for ending in "\r", "\n", "\r\n":
            sent = text.replace("\n", ending)
            assert chat.message(f"<{pasted(sent + ending)}>\r") == f"<{text}\n>"
            assert chat.message(sent + ending) == text
        assert chat.message(pasted("\x1b[31mred\x1b[0m\x04\x7f\x15") + "\r") == "red"
        chat.type(pasted("waits for Enter\r"))
        chat.wait_for(b"Enter")
        assert chat.message("and more\r") == "waits for Enter\nand more"


def test_a_line_may_be_longer_than_the_terminals_own_limit_and_its_screen(program, model):
    text = "".join(f"{i}é\t" for i in range(3000))
    with Chat(program, model) as chat:
        assert chat.message(text + "\r") == text
        more = "".join(f"x{LEFT}{RIGHT}" for _ in range(90))
        assert chat.message(f"{UP}{HOME}<{END_KEY}{more}\r") == f"<{text}{'x' * 90}"


def test_a_backslash_continues_and_ctrl_c_discards(program, model):
    with Chat(program, model) as chat:
        chat.type("one\\")
        chat.wait_for(b"\\")
        chat.type("\r")
        chat.wait_for(b"\n")
        assert chat.message("two\r") == "one\ntwo"
        chat.type("discarded")
        chat.wait_for(b"discarded")
        chat.type("\x03")
        chat.wait_for(b"Ctrl-D ends")
        assert chat.message("kept\r") == "kept"


def test_help_and_a_message_that_is_not_utf8_start_no_turn(program, model):
    with Chat(program, model) as chat:
        chat.type("/help\r")
        assert b"/clear" in chat.wait_for(b"/exit")
        chat.type("caf\udce9\r")
        chat.wait_for(b"not UTF-8")
        assert chat.message(f"{UP}\x7fé\r") == "café"


def test_what_is_typed_during_an_answer_waits_for_the_prompt(program, model):
    with Chat(program, model, "--json", "--max-tokens=1") as chat:
        chat.type("long" * 10000 + "\r")
        chat.run_until(lambda: chat.output)  # The chat now waits for us to read the rest.
        chat.type(f"ac{LEFT}b\x1bOP\rsecond\r{pasted('x' * 5000)}\r\x04")
        chat.run_until(lambda: chat.output.count(b"\n") == 4)
        prompts = [json.loads(line)["prompt_tokens"] for line in chat.output.splitlines()]
        assert chat.tokenizer.decode_batch(prompts[1:]) == ["abc", "second", "x" * 5000]
        assert chat.process.wait(30) == 0


def test_ctrl_c_stops_an_answer_and_drops_what_was_typed_during_it(program, model):
    with Chat(program, model, "--max-tokens=1000000") as chat:
        chat.type("a\r")
        chat.run_until(lambda: chat.output)
        chat.type("unwanted\r\x03")
        chat.wait_for(b"> ")
        chat.type("/exit\r")
        assert chat.process.wait(30) == 0


@pytest.mark.parametrize("answering", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE])
def test_a_signal_that_ends_the_chat_restores_the_terminal(program, model, number, answering):
    with Chat(program, model, "--max-tokens=1000000") as chat:
        if answering:
            chat.type("a\r")
            chat.run_until(lambda: chat.output)
        assert not chat.has_its_modes_back()
        chat.process.send_signal(number)
        assert chat.process.wait(30) == -number and chat.has_its_modes_back()
        chat.wait_for(PASTES_OFF)


@pytest.mark.parametrize("keys", ["\x04", "/exit\r", None])
def test_an_exit_restores_the_terminal(program, model, tmp_path, keys):
    with Terminal([program.path, "chat", model if keys else tmp_path]) as terminal:
        if keys:
            assert PASTES_ON in terminal.wait_for(b"> ")
            terminal.type(keys)
        assert terminal.process.wait(30) == (0 if keys else 1) and terminal.has_its_modes_back()
        terminal.wait_for(PASTES_OFF)


def test_ctrl_z_restores_the_terminal_and_fg_brings_the_line_back(program, model):
    script = '"$0" chat "$1" --json --max-tokens=1;'
    script += "for _ in 1 2; do echo stopped >&2; read x; fg >&2; done"
    with Terminal(["sh", "-mc", script, program.path, model]) as terminal:
        terminal.wait_for(b"> ")
        terminal.type("half")
        for _ in range(2):
            terminal.wait_for(b"half")
            terminal.type("\x1a")
            assert PASTES_OFF in terminal.wait_for(b"stopped") and terminal.has_its_modes_back()
            terminal.type("\r")
            terminal.wait_for(PASTES_ON)
        terminal.type(f"{HOME}a \r")
        terminal.run_until(lambda: b"\n" in terminal.output)
        assert (
            load_tokenizer(model).decode(json.loads(terminal.output)["prompt_tokens"]) == "a half"
        )
