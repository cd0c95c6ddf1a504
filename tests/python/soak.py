"""Keeps `writehead serve` under honest, rude and malformed load on loopback, then checks that every
answer was right, no page is in use, memory stayed flat and the exit was clean.

    python tests/python/soak.py build/writehead --seconds 600
"""

import argparse
import contextlib
import json
import random
import socket
import statistics
import struct
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import CHAT, COMPLETIONS, WORDY, Server, parse_events, read_reply, save_served_model

CLIENTS, MAX_BODY = 16, 100_000
OPTIONS = ["--kv-memory=1MiB", "--max-running=8", "--max-queue=2", "--max-connections=40"]
OPTIONS += ["--idle-timeout=3", f"--max-body={MAX_BODY}"]
BUSY = {429, 503}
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


def ordinary_request(number):
    rng = random.Random(number)
    text = f"Opening {number % 3}. " * 14 + "".join(rng.choices("abcdé ", k=rng.randrange(300)))
    body = {"seed": number, "max_tokens": rng.randrange(1, 500), "n": rng.choice([1, 1, 3])}
    body |= {"stop": ["zz"], "ignore_eos": number % 3 > 0, "cache_salt": rng.choice([None, "a"])}
    if number % 2:
        return COMPLETIONS, body | {"prompt": text, "logprobs": 1, "echo": number % 8 == 1}
    return CHAT, body | {"messages": [{"role": "user", "content": text}], "logprobs": True}


class Clients:
    """Each act is one client's visit, and gives what came of it."""

    def __init__(self, server):
        self.server = server
        self.known = [ordinary_request(number) for number in range(24)]
        self.expected = [json.loads(server.fetch(*each)[2])["choices"] for each in self.known]

    def ask(self, rng):
        number = rng.randrange(len(self.known))
        status, _, body = self.server.fetch(*self.known[number])
        assert status in BUSY or json.loads(body)["choices"] == self.expected[number], body
        return status

    def stream(self, rng):
        path, body = rng.choice(self.known)
        status, _, text = self.server.fetch(path, body | {"stream": True})
        assert status in BUSY or parse_events(text)[-1] == "[DONE]", text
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
        with self.server.send(COMPLETIONS, WORDY | {"n": 4}):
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
        length = rng.choice([MAX_BODY - 100, 3 * MAX_BODY])
        status = self.server.error(COMPLETIONS, {"prompt": "x" * length})[0]
        assert status in BUSY | {400, 413}
        return status

    def crowd(self, _):
        with contextlib.ExitStack() as held:
            crowd = [held.enter_context(self.server.send("/health")) for _ in range(30)]
            return max(read_reply(connection)[0] for connection in crowd)

    def run(self, seed, end):
        weights = {self.ask: 40, self.stream: 20, self.leave: 20, self.send_odd_field: 10}
        weights |= {self.send_garbled: 10, self.send_huge: 3, self.stop_reading: 1, self.crowd: 1}
        rng, outcomes = random.Random(seed), Counter()
        while time.monotonic() < end:
            act = rng.choices(list(weights), list(weights.values()))[0]
            try:
                outcome = act(rng)
            except ConnectionError:  # past twice the limit, a connection is closed without a word
                outcome = "reset"
            outcomes[f"{act.__name__} {outcome or ''}".strip()] += 1
            if outcome in BUSY:
                time.sleep(0.02)
        return outcomes


def resident_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def open_files(server):
    return len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))


def soak(server, seconds):
    """Gives the memory in use, ten times a second."""
    clients, memory, end = Clients(server), [], time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as threads:
        runs = [threads.submit(clients.run, seed, end) for seed in range(CLIENTS)]
        while time.monotonic() < end:
            assert server.process.poll() is None, server.log()
            memory.append(resident_mib(server))
            time.sleep(0.1)
    outcomes = sum((run.result() for run in runs), Counter())
    print(*(f"{count:8} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    assert outcomes["ask 200"] and outcomes["ask 429"], "the load was too light to prove anything"
    return memory


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("program", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(options.program.resolve(), save_served_model(Path(folder)), *OPTIONS) as server,
    ):
        files = open_files(server)
        memory = soak(server, options.seconds)
        totals = server.wait_idle()
        server.wait_for(connections=1)
        assert open_files(server) <= files + 1, "a socket was left open"
        assert totals['replies_total{status="500",code="internal_error"}'] == 0

    for name in ["generated_tokens", "prefix_hit_tokens", "preemptions", "disconnects"]:
        print(f"{totals[name + '_total']:8.0f} {name}")
    quarter = len(memory) // 4
    early, late = (
        statistics.median(memory[quarter : 2 * quarter]),
        statistics.median(memory[-quarter:]),
    )
    print(f"resident: {early:.1f} MiB in the second quarter, {late:.1f} MiB in the last")
    # AddressSanitizer holds freed memory back, and finds leaks by itself at the exit.
    assert b"__asan_init" in options.program.read_bytes() or late < early + 4, "memory grew"
    print("passed: no page in use, and a clean exit")


if __name__ == "__main__":
    main()
