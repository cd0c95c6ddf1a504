"""Times opening a tokenizer.json and encoding with it, against `tokenizers`, on one thread."""

import ctypes
import itertools
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypeVar

import tokenizers
from huggingface_hub import hf_hub_download

from bench.command import BenchError, Parser, run_command
from bench.rounds import interleave
from bench.tables import figure, heading, paragraphs, table, times

OURS, PEER = "writehead", "`tokenizers`"
Result = TypeVar("Result")


def make_texts(size: int) -> dict[str, str]:
    """Each has about `size` bytes."""
    english = "".join(itertools.islice(itertools.cycle(" ".join(topics.values())), 2 * size))
    chinese = [chr(0x4E00 + number) for number in range(3000)]
    return {
        "English": english[:size],
        "English, letters only": "".join(filter(str.isalpha, english))[:size],
        "random Chinese": "".join(random.Random(1).choices(chinese, k=size // 3)),
        "one letter, repeated": "a" * size,
    }


def timed(work: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = work()
    return 1000 * (time.perf_counter() - start), result


class Contest:
    """Each method takes a contender's name, and gives its milliseconds."""

    def __init__(self, library: Path, path: Path) -> None:
        self.engine, self.path = ctypes.CDLL(str(library)), path
        self.engine.wh_last_error.restype = ctypes.c_char_p
        self.ours = ctypes.c_void_p()
        self.ids: dict[str, list[int]] = {}

    def call(self, name: str, *arguments: object) -> float:
        milliseconds, status = timed(partial(self.engine[name], *arguments))
        if status:
            raise BenchError(self.engine.wh_last_error().decode(errors="replace"))
        return milliseconds

    def open(self, name: str) -> float:
        if name == PEER:
            milliseconds, self.peer = timed(partial(tokenizers.Tokenizer.from_file, str(self.path)))
            return milliseconds
        self.engine.wh_tokenizer_destroy(self.ours)
        return self.call("wh_tokenizer_open", bytes(self.path), ctypes.byref(self.ours))

    def encode(self, text: str, name: str) -> float:
        if name == PEER:
            milliseconds, encodings = timed(partial(self.peer.encode_batch_fast, [text]))
            found = encodings[0].ids
        else:
            data, ids, count = text.encode(), ctypes.POINTER(ctypes.c_int32)(), ctypes.c_size_t()
            source = data, ctypes.c_size_t(len(data)), True
            outputs = ctypes.byref(ids), ctypes.byref(count)
            milliseconds = self.call("wh_tokenizer_encode", self.ours, *source, *outputs)
            found = ids[: count.value]
            self.engine.free(ids)
        if self.ids.setdefault(text, found) != found:
            raise BenchError(f"the two give different ids for {text[:20]!r}...")
        return milliseconds


def main() -> None:
    parser = Parser("bench.tokenizer", __doc__)
    parser.add_model()
    parser.add_program()
    parser.add_rounds()
    options = parser.parse_args()
    path = Path(options.model, "tokenizer.json")
    if not path.parent.is_dir():
        path = Path(hf_hub_download(options.model, path.name))
    contest = Contest(options.program.resolve().with_name("libwritehead-engine.so"), path)
    jobs: dict[str, Callable[[str], float]] = {"opening": contest.open}
    for kind, text in make_texts(400_000).items():
        jobs[f"400 kB of {kind}"] = partial(contest.encode, text)
    rows = []
    for job, measure in jobs.items():
        rounds = interleave([OURS, PEER], measure, options.rounds)
        ours, peer = (statistics.median(rounds[name]) for name in (OURS, PEER))
        rows.append([job, figure(ours), figure(peer), times(peer / ours)])
    conditions = options.model, f"tokenizers {tokenizers.__version__}", "1 thread"
    header = ["job", OURS, PEER, "speed-up"]
    print(paragraphs(heading("Milliseconds", options.rounds, *conditions), table(header, rows)))


if __name__ == "__main__":
    run_command(main)
