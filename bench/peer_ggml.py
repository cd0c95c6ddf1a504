"""ggml_flash_attn_ext in a build of ggml, llama.cpp or ik_llama.cpp, through ggml_driver.c."""

import ctypes
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.cases import Case
from bench.command import BenchError
from bench.contenders import IsolatedLibrary, Variant, Workload, combinations
from bench.data import Array, allocate, make_inputs, replicate
from bench.program import output_of

# The engines prefill in steps that see only the keys so far, padded to a multiple of this.
CHUNK = 256
MASK_ROWS = 64  # a multiple of every version's GGML_KQ_MASK_PAD


class View(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 3),
    ]


class Graph:
    """The driver's graph. It keeps alive the arrays that its nodes point into."""

    def __init__(self, driver: Path, threads: int) -> None:
        self.driver = ctypes.CDLL(str(driver))
        self.driver.driver_start.restype = self.driver.driver_run.restype = ctypes.c_bool
        self.borrowed: list[Array] = []
        if not self.driver.driver_start(threads):
            raise BenchError("ggml's CPU backend did not start")

    def type_number(self, name: str) -> int:
        number: int = self.driver.driver_type(name.encode())
        if number < 0:
            raise BenchError(f"this build has no type {name}")
        return number

    def convert(self, block: Array, type_name: str) -> Array:
        """Turns the last axis from float32 values into the bytes of a row of this type."""
        number, source = self.type_number(type_name), np.ascontiguousarray(block)
        row_bytes = self.driver.driver_row_bytes(number, block.shape[-1])
        rows = np.empty((*block.shape[:-1], row_bytes), np.uint8)
        self.driver.driver_convert(number, source.ctypes, rows.ctypes, source.size)
        return rows

    def view(self, array: Array, type_name: str, width: int) -> View:
        """The first `width` values in each row of an array with four axes."""
        self.borrowed.append(array)
        sizes, strides = (width, *array.shape[2::-1]), array.strides[2::-1]
        return View(array.ctypes.data, self.type_number(type_name), sizes, strides)

    def add(self, q: View, k: View, v: View, mask: View, out: Array) -> None:
        self.borrowed.append(out)
        self.driver.driver_add(*map(ctypes.byref, (q, k, v, mask)), out.ctypes)

    def run(self) -> None:
        if not self.driver.driver_run():
            raise BenchError("ggml could not compute the graph")


def causal_mask(queries: int, keys: int) -> Array:
    mask = allocate((1, 1, -(-queries // MASK_ROWS) * MASK_ROWS, keys), np.float16)
    mask[:] = -np.inf
    for query in range(queries):
        mask[..., query, : keys - queries + query + 1] = 0
    return mask


def make_cache(graph: Graph, case: Case, variant: Variant, block: Array) -> Array:
    """[layers][batch][kv_heads][tokens][row bytes], whichever of two axes is outer in memory."""
    rows = graph.convert(block, variant["type"])
    if variant["layout"] == "by head":
        return replicate(case, rows)
    return replicate(case, rows.swapaxes(0, 1)).swapaxes(2, 3)


def add_nodes(graph: Graph, case: Case, variant: Variant) -> Array:
    """Adds a node for each layer, group of sequences and chunk of queries. Gives the output."""
    inputs = make_inputs(case)
    keys = make_cache(graph, case, variant, inputs.k)
    values = keys if case.latent else make_cache(graph, case, variant, inputs.v)
    q = allocate(inputs.q.shape, np.float32)
    q[:] = inputs.q
    out = allocate((case.batch, case.queries, case.heads, case.value_dim), np.float32)
    out[:] = 0  # so that no pass waits for its pages
    together = 1 if variant["node"] == "sequence" else case.batch
    chunk = CHUNK if variant["node"] == "chunk" else case.queries
    for first in range(0, case.queries, chunk):
        queries, seen = slice(first, first + chunk), case.tokens - case.queries + first + chunk
        mask = graph.view(causal_mask(chunk, seen), "f16", seen)
        for k, v in zip(keys, values, strict=True):
            for batch in (slice(b, b + together) for b in range(0, case.batch, together)):
                graph.add(
                    graph.view(q[batch, queries].swapaxes(1, 2), "f32", case.head_dim),
                    graph.view(k[batch, :, :seen], variant["type"], case.head_dim),
                    graph.view(v[batch, :, :seen], variant["type"], case.value_dim),
                    mask,
                    out[batch, queries],
                )
    return out


def find_source(build: Path) -> Path:
    """The folder that holds the headers: a CMake build's source, or else the folder itself."""
    cache = build / "CMakeCache.txt"
    text = cache.read_text(errors="replace") if cache.is_file() else ""
    found = re.search(r"^CMAKE_HOME_DIRECTORY:INTERNAL=(.+)$", text, re.MULTILINE)
    return Path(found[1]) if found else build


def compile_driver(build: Path, driver: Path) -> None:
    source = find_source(build)
    headers = [f for f in (source / "ggml/include", source / "include") if (f / "ggml.h").is_file()]
    libraries = sorted(build.rglob("libggml*.so"))
    if not headers or not libraries:
        raise BenchError(
            f"{build} has no {'libggml*.so' if headers else 'ggml.h'}; give the source folder, "
            "the CMake build folder or the install prefix of a ggml with shared libraries"
        )
    if len({library.name for library in libraries}) < len(libraries):
        raise BenchError(f"{build} holds several builds of ggml; give the folder of one")
    command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-shared", "-fPIC"]
    command += [f"-I{headers[0]}", *(f"-Wl,-rpath,{library.parent}" for library in libraries)]
    output_of(*command, Path(__file__).with_name("ggml_driver.c"), *libraries, "-lm", "-o", driver)


def runnable_types(types: tuple[str, ...], isa: str) -> tuple[str, ...]:
    """Without bf16 instructions, ik_llama.cpp aborts on that type, and ggml is faster in f16."""
    return tuple(name for name in types if name != "bf16" or "bf16" in isa)


@dataclass
class Ggml(IsolatedLibrary):
    build: Path
    driver: Path  # from compile_driver

    def version(self) -> str:
        source = find_source(self.build)
        if (source / ".git").is_dir():  # In a source package, it is a file that leads nowhere.
            return output_of("git", "-C", source, "rev-parse", "--short", "HEAD")
        numbered = next(self.build.rglob("libggml.so.*.*"), None)
        return numbered.name.removeprefix("libggml.so.") if numbered else "unknown"

    def variants(self, case: Case, threads: int) -> list[Variant]:
        # The engines store by token, but the operator takes any strides.
        layouts = ("by token", "by head") if case.kv_heads > 1 else ("by token",)
        nodes: tuple[str, ...] = ("layer",)
        if case.batch > 1:  # the fastest decode paths take only one sequence
            nodes = ("layer", "sequence")
        elif case.queries > CHUNK:
            nodes = ("layer", "chunk")
        return combinations(type=self.types, layout=layouts, node=nodes)

    def tolerance(self, type_name: str) -> float:
        """ggml's error in f16 reaches 0.02 on long contexts, and is no reason to leave it out."""
        return super().tolerance("bf16" if type_name == "f16" else type_name)

    def prepare(self, case: Case, variant: Variant, threads: int) -> Workload:
        graph = Graph(self.driver, threads)
        out = add_nodes(graph, case, variant)
        return Workload(graph.run, lambda: out)
