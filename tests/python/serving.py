"""Running `writehead serve`, and talking to it below the level of a client library."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

MODEL = "tiny"
MODEL_CONTEXT = 16384
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}{% if m.name %} {{ m.name }}{% endif %}]"
    "{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant{{ mood }}]{% endif %}"
)

# Far more work than any test waits for.
ENDLESS = {"prompt": "x", "n": 128, "max_tokens": MODEL_CONTEXT - 1, "ignore_eos": True}
# Soon fills every buffer between the server and a client that does not read.
WORDY = ENDLESS | {"n": 1, "max_tokens": 1500, "logprobs": 20, "stream": True, "seed": 1}
# Over 100 MB of JSON, for one prefill's work.
HUGE_REPLY = {"prompt": "x" * 1500, "n": 128, "max_tokens": 1, "logprobs": 20, "echo": True}
# Valid, and nearly as long as a body may be by default.
HUGE_BODY = json.dumps({"prompt": "x", "max_tokens": 1, "user": "x" * 4_000_000}).encode()
# Parsed, it would take ninety times its length.
EMPTY_OBJECTS = b'{"prompt": "x", "max_tokens": 1, "metadata": [' + b"{}," * 1_000_000 + b"{}]}"


def save_served_model(folder):
    from tiny_models import save_model  # PyTorch is slow to import.

    save_model(folder, max_position_embeddings=MODEL_CONTEXT)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def read_reply(connection):
    """The status, the headers and the body."""
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.headers, reply.read()


def read_to_end(connection):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            data += piece
    return data


def parse_events(body):
    """The JSON of each server-sent event, and "[DONE]" for that one. A name must be its type."""
    unnamed = re.sub(r'(?m)^event: (.+)\n(?=data: \{"type":"\1")', "", body.decode())
    *events, rest = unnamed.split("\n\n")
    assert not rest and all(event.startswith("data: ") for event in events)
    return ["[DONE]" if event == "data: [DONE]" else json.loads(event[6:]) for event in events]


class Server:
    """Leaving the `with` block checks that it exits cleanly on SIGTERM, and logged no request.
    `cap` limits its address space, in bytes."""

    def __init__(self, program, folder, *options, key=None, environment=None, cap=None):
        self.key = key
        self.timeout = 60  # seconds, for each use of a connection
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        inherited = {name: v for name, v in os.environ.items() if name != "WRITEHEAD_API_KEY"}
        capped = ["prlimit", f"--as={cap}"] if cap else []
        self.process = subprocess.Popen(
            [*capped, program, "serve", folder, "--port=0", f"--model-name={MODEL}", *options],
            stdout=subprocess.PIPE,
            stderr=self.errors,
            env=inherited | (environment or {}),
        )
        line = self.process.stdout.readline().decode()
        assert line.startswith("listening on "), self.log()
        self.startup_log = self.log()
        self.url = line.split()[-1]
        self.address = urlsplit(self.url).hostname, urlsplit(self.url).port

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self.process, self.errors:
            try:
                if failure:
                    print(self.log(), file=sys.stderr)  # it may hold a sanitizer's report
                else:
                    self.process.send_signal(signal.SIGTERM)
                    assert self.process.wait(60) == 0, self.log()
                    assert self.log() == self.startup_log
            finally:
                self.process.kill()

    def log(self):
        return os.pread(self.errors.fileno(), 1 << 20, 0).decode(errors="replace")

    def memory_mib(self, kind="VmRSS"):
        """What is resident, or with "VmHWM" the most that ever was."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(kind + ":")[2].split()[0]) / 1024

    def client(self, **options):
        import openai

        defaults = {"base_url": self.url + "/v1", "api_key": self.key or "none", "max_retries": 0}
        return openai.OpenAI(**(defaults | options), timeout=60)

    def connect(self):
        connection = socket.socket(socket.AF_INET6 if ":" in self.address[0] else socket.AF_INET)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.settimeout(self.timeout)
        try:
            connection.connect(self.address)
        except OSError:
            connection.close()
            raise
        return connection

    def format(self, path, body=None, method=None, version="1.1", **headers):
        """A request's bytes. A body that is not bytes is sent as JSON."""
        content = b"" if body is None else body
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        usual = {"Host": urlsplit(self.url).netloc, "Content-Length": len(content)}
        if self.key:
            usual["Authorization"] = f"Bearer {self.key}"
        given = {name.replace("_", "-"): value for name, value in headers.items()}
        lines = [f"{method or ('GET' if body is None else 'POST')} {path} HTTP/{version}"]
        lines += [f"{name}: {v}" for name, v in (usual | given).items() if v is not None]
        return "\r\n".join([*lines, "", ""]).encode() + content

    def send(self, *request, **options):
        """A connection on which a request has been sent, and nothing read."""
        connection = self.connect()
        connection.sendall(self.format(*request, **options))
        return connection

    def fetch(self, *request, **options):
        with self.send(*request, **options) as connection:
            return read_reply(connection)

    def error(self, *request, **options):
        """The status and the error object of a refusal."""
        status, headers, body = self.fetch(*request, **options)
        assert headers["Content-Type"] == "application/json"
        error = json.loads(body)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return status, error

    def metrics(self):
        status, _, body = self.fetch("/metrics")
        assert status == 200
        samples = [line.split() for line in body.decode().splitlines() if line[0] != "#"]
        return {name.removeprefix("writehead_"): float(value) for name, value in samples}

    def wait_for(self, **gauges):
        return wait_until(lambda: (m := self.metrics()).items() >= gauges.items() and m)

    def wait_idle(self):
        m = self.wait_for(requests_held=0)
        assert m["pages_live"] == 0 and m["pages_cached"] + m["pages_free"] == m["pages"]
        return m
