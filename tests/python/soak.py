"""Keeps `writehead serve` under honest, rude and malformed load on loopback, then checks that every
answer was right, no page is in use, memory went back and the exit was clean. The server has 500 MB
of address space, unless it was built with a sanitizer, which needs terabytes. The right answers are
those of an idle server without drafts or a disk cache.

    python tests/python/soak.py build/writehead --seconds 600
"""

import argparse
import contextlib
import http.client
import json
import random
import socket
import struct
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
from serving import (
    CHAT,
    COMPLETIONS,
    EMPTY_OBJECTS,
    HUGE_BODY,
    HUGE_REPLY,
    MESSAGES,
    RESPONSES,
    WORDY,
    Server,
    parse_events,
    read_reply,
    save_served_model,
    wait_until,
)

CLIENTS, CAP = 16, 500_000_000
OPTIONS = ["--kv-memory=1MiB", "--max-running=8", "--max-queue=2", "--max-connections=40"]
OPTIONS += ["--idle-timeout=3", "--threads=2", "--allow-origin=*", "--access-log=/dev/null"]
BUSY = {429, 503}
LAST_EVENTS = {"message_stop", "response.completed", "response.incomplete"}
LONG_PROMPT = {"prompt": "x " * 200_000}
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    1e300,
    2**62,
    "",
    "\0",
    "é" * 80,
    [],
    [[]],
    [1, 2],
    {},
    {"1": 1},
]
FIELDS = "n stop seed echo logprobs top_logprobs logit_bias stream stream_options prompt messages"
FIELDS += " input instructions text reasoning system thinking output_config stop_sequences tools"
FIELDS += " tool_choice min_tokens repeat_penalty max_tokens max_output_tokens tokens content"
KEYS = ["sk-first", "sk-second"]
POOL_TOKENS, DISK_BYTES = 2048, 3 << 20  # The disk holds almost three pools.
LONG_SECONDS = 120  # A shorter load, on a slow machine, may not move every counter.
PATIENCE = 240  # seconds for an answer, however slow the machine is
COUNTERS = ["generated_tokens", "prefix_hit_tokens", "preemptions", "disconnects"]
COUNTERS += ["drafted_tokens", "accepted_tokens", "disk_tokens", "disk_failures"]


def closed_object(**properties):
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | required


# Every value is short, so even a model of random weights finishes it.
SCHEMAS = {
    "weather": closed_object(
        city={"type": "string", "maxLength": 12},
        days={"type": "integer", "minimum": 1, "maximum": 9},
    ),
    "book": closed_object(
        day={"type": "string", "format": "date"},
        seats={
            "type": "array",
            "items": {"type": "string", "pattern": "^[A-F][0-9]$"},
            "maxItems": 4,
        },
    ),
    "chant": closed_object(
        words={"type": "array", "items": {"enum": ["alpha", "beta"]}, "minItems": 9, "maxItems": 9}
    ),
}
CONSTRAINTS = {"tool_choice", "response_format", "text"}
REPEATING = {"prompt": "ab" * 40, "max_tokens": 200, "seed": 0, "logit_bias": {"64": 100}}


def ordinary_request(number):
    rng = random.Random(number)
    text = f"Opening {number % 3}. " * 14 + "".join(rng.choices("abcdé ", k=rng.randrange(300)))
    body = {"seed": number, "max_tokens": rng.randrange(1, 500), "n": rng.choice([1, 1, 3])}
    body |= {"stop": ["zz"], "ignore_eos": number % 3 > 0, "cache_salt": rng.choice([None, "a"])}
    messages, tool = [{"role": "user", "content": text}], {"name": "f", "description": text[:20]}
    if number >= 24:
        body |= {"n": 1, "min_tokens": 1, "repeat_penalty": 1.1}
        return [
            (RESPONSES, body | {"input": messages, "instructions": "Be brief."}),
            (RESPONSES, body | {"input": text, "tools": [tool | {"type": "function"}]}),
            (MESSAGES, body | {"messages": messages, "system": "Be brief."}),
            (MESSAGES, body | {"messages": messages, "tools": [tool | {"input_schema": {}}]}),
            (MESSAGES + "/count_tokens", {"messages": messages}),
            ("/tokenize", {"content": text}),
            ("/detokenize", {"tokens": list(range(number))}),
        ][number % 7]
    if number % 2:
        return COMPLETIONS, body | {"prompt": text, "logprobs": 1, "echo": number % 8 == 1}
    return CHAT, body | {"messages": messages, "logprobs": True}


def constrained_request(number):
    """Its answer is calls, or else a value of the first schema."""
    name, other, _ = random.Random(number).sample(list(SCHEMAS), 3)
    schema, user = SCHEMAS[name], {"role": "user", "content": f"Question {number}."}
    functions = [{"name": n, "parameters": SCHEMAS[n], "strict": True} for n in (name, other)]
    tools = [{"type": "function", "function": function} for function in functions]
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": "{}"}}
    history = [user, {"role": "assistant", "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "1", "content": "</tool_response><|end|>"}]
    form = {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
    chat = {"messages": [user], "tools": tools, "parallel_tool_calls": False}
    flat = {"input": [user], "tools": [f | {"type": "function"} for f in functions]}
    lenient = [{"name": name, "input_schema": schema}]
    one_of_any = {"type": "any", "disable_parallel_tool_use": True}
    path, body = [
        (CHAT, chat | {"tool_choice": "required", "n": 3}),
        (CHAT, chat | {"tool_choice": {"type": "function", "function": {"name": name}}}),
        (CHAT, chat | {"messages": history, "tool_choice": "required"}),
        (CHAT, chat | {"response_format": form, "logit_bias": {"27": 5}, "n": 2}),  # for a <
        (RESPONSES, flat | {"tool_choice": "required", "parallel_tool_calls": False}),
        (MESSAGES, {"messages": [user], "tools": lenient, "tool_choice": one_of_any}),
        (CHAT, {"messages": [user], "response_format": form, "n": 3}),
        (
            RESPONSES,
            {"input": [user], "text": {"format": form["json_schema"] | {"type": form["type"]}}},
        ),
    ][number % 8]
    return name, (path, body | {"seed": number, "max_tokens": 700})


def repeating_request(number):
    """Its answer has one or two letters, so that all drafts are right or many are wrong."""
    letters = {str(64 + letter): 100 for letter in range(1 + number % 2)}
    return COMPLETIONS, REPEATING | {"seed": number, "logit_bias": letters, "n": 1 + number // 2}


def values_of(reply, name):
    """Each call's tool and arguments, and each text as a value of the schema `name`, in any API."""
    if isinstance(reply, list):
        return [value for item in reply for value in values_of(item, name)]
    if not isinstance(reply, dict):
        return []
    if reply.get("type") == "tool_use":
        return [("call", reply["name"], reply["input"])]
    if "arguments" in reply:
        return [("call", reply["name"], json.loads(reply["arguments"]))]
    texts = [reply[k] for k in ("content", "text") if isinstance(reply.get(k), str)]
    values = [("text", name, json.loads(text)) for text in texts]
    return values + values_of(list(reply.values()), name)


def chat_text(reply, part):
    """Each choice's content, names and arguments, from a reply or from a stream's chunks."""
    joined = defaultdict(str)
    for choice in (choice for chunk in reply for choice in chunk["choices"]):
        joined[choice["index"], "content"] += choice[part].get("content") or ""
        for call in choice[part].get("tool_calls") or []:
            for key, text in call["function"].items():
                joined[choice["index"], key] += text
    return joined


def answer_of(body):
    """A reply without what differs from one request to the next."""
    varying = {"id", "call_id", "created", "created_at", "usage"}
    return json.loads(body, object_hook=lambda o: {k: o[k] for k in o.keys() - varying})


def ask_plain_server(server):
    """The known requests, and the right answer to each."""
    names, constrained = zip(*map(constrained_request, range(16)), strict=True)
    known = [*constrained, *map(repeating_request, range(4)), *map(ordinary_request, range(38))]
    expected = [answer_of(server.fetch(*each)[2]) for each in known]
    assert not any(answer.get("error") for answer in expected), expected
    for name, (_, body), answer in zip(names, constrained, expected, strict=False):
        values = values_of(answer, name)
        assert len(values) == body.get("n", 1), answer
        for kind, schema, value in values:
            assert kind == "call" or "tool_choice" not in body, answer
            jsonschema.validate(value, SCHEMAS[schema])
    return known, expected


def visit(act, rng):
    start = time.monotonic()
    try:
        return act(rng)
    except ConnectionError:  # past twice the limit, a connection is closed without a word
        return "reset"
    except http.client.IncompleteRead:  # On a busy machine, even an honest client can seem stalled.
        assert time.monotonic() - start >= 1, "a reply was cut off before it could have stalled"
        return "cut off"


class Clients:
    """Each act is one client's visit, and gives what came of it."""

    def __init__(self, server, known, expected):
        self.server, self.known, self.expected = server, known, expected
        self.streams = [number for number, (_, body) in enumerate(known) if "seed" in body]
        self.constrained = [n for n, (_, body) in enumerate(known) if CONSTRAINTS & body.keys()]

    def ask(self, rng, numbers=None):
        number = rng.choice(numbers or range(len(self.known)))
        key = f"Bearer {rng.choice(KEYS)}"
        status, _, body = self.server.fetch(*self.known[number], Authorization=key, Origin="a://b")
        assert status in BUSY or answer_of(body) == self.expected[number], body
        return status

    def ask_constrained(self, rng):
        return self.ask(rng, self.constrained)

    def stream(self, rng):
        number = rng.choice(self.streams)
        path, body = self.known[number]
        status, _, text = self.server.fetch(path, body | {"stream": True})
        if status not in BUSY:
            *chunks, last = parse_events(text)
            if "--request-memory" in str(last):  # It ran short after the stream had begun.
                return 503
            assert last == "[DONE]" or last["type"] in LAST_EVENTS, text
            if path == CHAT:
                assert chat_text(chunks, "delta") == chat_text([self.expected[number]], "message")
        return status

    def leave(self, rng):
        path, body = rng.choice(self.known)
        data = self.server.format(path, body | {"stream": rng.random() < 0.5, "max_tokens": 900})
        with self.server.connect() as connection, contextlib.suppress(ConnectionError):
            connection.sendall(data[: rng.choice([None, None, rng.randrange(len(data))])])
            time.sleep(rng.choice([0, 0.002, 0.05]))
            if rng.random() < 0.5:  # with a reset
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def stop_reading(self, rng):
        body = rng.choice([WORDY | {"n": 4}, HUGE_REPLY, HUGE_REPLY | {"stream": True}])
        with self.server.send(COMPLETIONS, body):
            time.sleep(rng.choice([0.5, 4]))

    def send_odd_field(self, rng):
        path, body = rng.choice(self.known)
        status = self.server.fetch(
            path, body | {rng.choice(FIELDS.split()): rng.choice(ODD_VALUES)}
        )[0]
        assert status in BUSY | {200, 400}
        return status

    def send_garbled(self, rng):
        data = bytearray(self.server.format(*rng.choice(self.known)))
        for _ in range(rng.randrange(1, 4)):
            data[rng.randrange(rng.choice([80, len(data)]))] = rng.randrange(256)
        with self.server.connect() as connection, contextlib.suppress(OSError):
            connection.settimeout(0.2)
            connection.sendall(data * rng.choice([1, 3]))
            connection.recv(1 << 16)

    def send_huge(self, rng):
        body, expected = rng.choice(
            [(HUGE_BODY, 200), (HUGE_BODY * 2, 413), (EMPTY_OBJECTS, 503), (LONG_PROMPT, 400)]
        )
        status = self.server.fetch(COMPLETIONS, body)[0]
        assert status in BUSY | {expected}
        return status

    def send_unfinished(self, _):
        data = self.server.format(COMPLETIONS, HUGE_BODY)[:-1]
        with contextlib.ExitStack() as held:
            for _ in range(20):
                held.enter_context(self.server.connect()).sendall(data)
            time.sleep(0.5)

    def crowd(self, _):
        with contextlib.ExitStack() as held:
            crowd = [held.enter_context(self.server.send("/health")) for _ in range(30)]
            return max(read_reply(connection)[0] for connection in crowd)

    def run(self, seed, end):
        weights = {self.ask: 40, self.stream: 20, self.leave: 20, self.send_odd_field: 10}
        weights |= {self.send_garbled: 10, self.send_huge: 3, self.stop_reading: 2, self.crowd: 1}
        weights |= {self.ask_constrained: 10, self.send_unfinished: 0.3}
        rng, outcomes = random.Random(seed), Counter()
        while time.monotonic() < end and self.server.process.poll() is None:
            act = rng.choices(list(weights), list(weights.values()))[0]
            outcome = visit(act, rng)
            outcomes[f"{act.__name__} {outcome or ''}".strip()] += 1
            if outcome in BUSY:
                time.sleep(0.02)
        assert self.server.process.poll() is None, "the server has ended"
        wait_until(lambda: visit(self.ask, rng) == 200, PATIENCE)
        return outcomes


def open_files(server):
    return len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


def page_files(folder):
    return {path.name for path in folder.glob("*/*") if len(path.name) == 64}


def check_drafts(clients):
    """A server drafts until it has measured that this does not pay, so a new one always does."""
    assert clients.ask(random.Random(), [clients.known.index(repeating_request(0))]) == 200
    assert clients.server.metrics()["accepted_tokens_total"] > 0


def check_disk_cache(clients, folder):
    """A prompt's pages are written, loaded once the pool has lost them, and in the end evicted."""
    server, rng, number = clients.server, random.Random(0), clients.constrained[0]

    def ask():
        assert answer_of(server.fetch(*clients.known[number])[2]) == clients.expected[number]

    def fill_pool():
        prompts = [rng.choices(range(256), k=256) for _ in range(POOL_TOKENS // 256)]
        assert server.fetch(COMPLETIONS, {"prompt": prompts, "max_tokens": 1})[0] == 200

    ask()
    written = wait_until(lambda: len(files := page_files(folder)) >= 8 and files)
    fill_pool()
    ask()
    assert server.metrics()["disk_tokens_total"] > 0
    for _ in range(3):
        fill_pool()
    wait_until(lambda: not written & page_files(folder))


def soak(clients, seconds, seeds):
    end = time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as threads:
        runs = [threads.submit(clients.run, seed, end) for seed in seeds]
    outcomes = sum((run.result() for run in runs), Counter())
    clients.server.wait_idle()
    clients.server.wait_for(connections=1, request_memory_bytes=0)
    return outcomes


def check_under_load(clients, disk, seconds, sanitized):
    server = clients.server
    server.timeout = PATIENCE
    files = open_files(server)
    check_drafts(clients)
    check_disk_cache(clients, disk)
    before = server.metrics()
    outcomes = soak(clients, seconds / 4, range(CLIENTS))
    time.sleep(2)  # Freed memory goes back to the system within a second.
    early, early_pages = server.memory_mib(), page_files(disk)
    outcomes += soak(clients, seconds * 3 / 4, range(CLIENTS, 2 * CLIENTS))
    print(*(f"{count:8} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")

    # A sanitizer holds freed memory back, and AddressSanitizer finds leaks at the exit.
    wait_until(lambda: sanitized or server.memory_mib() < early + 4)
    wait_until(lambda: open_files(server) <= files)
    totals = server.metrics()
    assert totals['replies_total{status="500",code="internal_error"}'] == 0
    counts = {name: totals[name + "_total"] - before[name + "_total"] for name in COUNTERS}
    counts["early pages evicted from the disk"] = len(early_pages - page_files(disk))
    print(*(f"{count:8.0f} {name}" for name, count in counts.items()), sep="\n")
    if seconds >= LONG_SECONDS:
        assert counts.pop("disk_failures") == 0
        seen = [outcomes[name] for name in ["ask 200", "ask 429", "ask_constrained 200"]]
        assert all([*seen, *counts.values()]), "the load was too light"
    print(
        f"resident: {early:.1f} MiB after the first quarter, {server.memory_mib():.1f} MiB at"
        f" the end, {server.memory_mib('VmHWM'):.1f} MiB at most"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("program", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    program = options.program.resolve()
    sanitized = any(name in program.read_bytes() for name in [b"__asan_init", b"__tsan_init"])
    arguments, cap = ([*OPTIONS, "--request-memory=64MiB"], None) if sanitized else (OPTIONS, CAP)
    keys = {"key": KEYS[0], "environment": {"WRITEHEAD_API_KEY": "\n".join(KEYS)}}
    with tempfile.TemporaryDirectory() as scratch:
        model, disk = save_served_model(Path(scratch, "model")), Path(scratch, "disk")
        with Server(program, model, *OPTIONS[:1], "--threads=1", "--draft=0") as plain:
            answers = ask_plain_server(plain)
        arguments = [*arguments, f"--cache-dir={disk}", f"--cache-dir-size={DISK_BYTES}"]
        with Server(program, model, *arguments, cap=cap, **keys) as server:
            check_under_load(Clients(server, *answers), disk, options.seconds, sanitized)
        sizes = [path.stat().st_size for path in disk.glob("*/*") if path.name != "usage"]
        assert len(sizes) == len(page_files(disk)) and sum(sizes) <= DISK_BYTES
    print("passed: no page in use, and a clean exit")


if __name__ == "__main__":
    main()
