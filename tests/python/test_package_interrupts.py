"""A KeyboardInterrupt at each instruction of each KVCache call, as a signal handler can raise."""

import copy
import itertools
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import writehead
from writehead import KVCache

PACKAGE = str(Path(writehead.__file__).parent)
Q, K, V = np.random.default_rng(0).standard_normal((3, 2, 1, 70, 8), np.float32)


def run_until(instruction, call):
    """Whether the call ended before that many of the package's instructions."""
    counter = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == instruction:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return False
    finally:
        sys.settrace(before)
    assert next(counter) <= instruction, "the KeyboardInterrupt was swallowed"
    return True


def state_of(cache, observer):
    """All that can be seen of it, from another thread, which a lock left held would stop."""
    seen = []

    def look():
        seen.extend([repr(cache), cache.batch, observer.usage.live_pages])
        for layer in range(0 if "closed" in repr(cache) else 2):
            out = cache.attend(Q[[0] * cache.batch, :, :1], layer=layer, threads=1)
            seen.extend([cache.layer_lengths(layer), out.tobytes()])
        seen.append("end")

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(60)
    assert seen[-1:] == ["end"]
    return seen


def make(batch):
    cache = KVCache(1, 8, layers=2, max_tokens=1024)
    for layer in range(2 if batch else 0):
        cache.append(K, V, layer=layer, counts=[70, 20])
    return cache, cache.fork([])


def leave(cache):
    with cache:
        pass


CALLS = {
    "append": (2, lambda cache: cache.append(K, V)),
    "first append": (0, lambda cache: cache.append(K, V, counts=[3, 70])),
    "attend": (2, lambda cache: cache.attend(Q, mask=np.ones(70, bool), threads=1)),
    "select": (2, lambda cache: cache.select([1, None, 1])),
    "fork": (2, lambda cache: cache.fork([0, 0])),
    "copy": (2, copy.deepcopy),
    "truncate": (2, lambda cache: cache.truncate([5, 0])),
    "empty": (2, lambda cache: cache.truncate(0)),
    "save": (2, lambda cache: cache.save("other.kv", 0)),
    "load": (2, lambda cache: cache.load("saved.kv", 1)),
    "first load": (0, lambda cache: cache.load("saved.kv")),
    "look": (2, lambda cache: (cache.lengths, cache.min_lengths, cache.usage)),
    "close": (2, KVCache.close),
    "with": (2, leave),
}


@pytest.mark.parametrize(("batch", "call"), CALLS.values(), ids=CALLS)
def test_an_interrupted_call_is_done_or_not_done(batch, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make(2)[0].save("saved.kv", 0, tokens=range(70))
    cache, observer = make(batch)
    before = state_of(cache, observer)
    call(cache)
    after = state_of(cache, observer)
    files = len(os.listdir("/proc/self/fd"))
    for instruction in itertools.count():
        cache, observer = make(batch)
        ended = run_until(instruction, lambda cache=cache: call(cache))
        assert state_of(cache, observer) in ([after] if ended else [before, after]), instruction
        cache.close()
        assert observer.usage.live_pages == 0, instruction
        if ended:
            break
    assert instruction > 10 and len(os.listdir("/proc/self/fd")) <= files


def test_an_interrupted_construction_leaves_no_room_reserved():
    def reserved_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")

    def construct_and_drop():
        KVCache(8, 128, batch=2, max_tokens=2**18)  # 2 GiB

    before = reserved_bytes()
    for instruction in itertools.count():
        if run_until(instruction, construct_and_drop):
            break
    assert instruction > 100 and reserved_bytes() - before < 2**30
