"""The peers' seeded inputs, the memory that holds them, and the output that they must give."""

import contextlib
import functools
import math
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bench.cases import Case

Array = NDArray[Any]

# Tensors repeat a random pattern, which is far quicker than drawing every value. Its length is
# prime, so that rows of any width differ from their neighbours.
PATTERN = 1_000_003


@dataclass(frozen=True)
class Inputs:
    """In float32. Each layer and sequence gets its own copy of k and v."""

    q: Array  # [batch][queries][heads][head_dim]
    k: Array  # [kv_heads][tokens][head_dim]
    v: Array  # [kv_heads][tokens][value_dim]; k itself in a latent case


def uniform(seed: int, *shape: int) -> Array:
    return np.resize(2 * np.random.default_rng(seed).random(PATTERN, np.float32) - 1, shape)


@functools.lru_cache(maxsize=1)
def make_inputs(case: Case) -> Inputs:
    k = uniform(2, case.kv_heads, case.tokens, case.head_dim)
    v = k if case.latent else uniform(3, case.kv_heads, case.tokens, case.value_dim)
    return Inputs(uniform(1, case.batch, case.queries, case.heads, case.head_dim), k, v)


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros, aligned and on huge pages, as writehead's own memory is."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a system without huge pages has none for anyone
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


def replicate(case: Case, block: Array) -> Array:
    """[layers][batch] copies of block."""
    copies = allocate((case.layers, case.batch, *block.shape), block.dtype)
    copies[:] = block
    return copies


def checked_queries(case: Case) -> list[int]:
    return sorted({0, case.queries // 3, case.queries - 1})


def checked_rows(case: Case, out: Array) -> Array:
    """The part of a [batch][queries][heads][value_dim or more] output that is compared."""
    return out[:, checked_queries(case), :, : case.value_dim]


@functools.cache
def expected_rows(case: Case) -> Array:
    """In float64. einsum starts no BLAS threads, which would spin while a contender is timed."""
    inputs = make_inputs(case)
    rows = []
    for query in checked_queries(case):
        seen = case.tokens - case.queries + query + 1
        q = inputs.q[:, query].reshape(case.batch, case.kv_heads, -1, case.head_dim)
        scores = np.einsum("bhgd,htd->bhgt", q, inputs.k[:, :seen], dtype=np.float64)
        weights = np.exp(scores / math.sqrt(case.head_dim))
        weights /= weights.sum(axis=-1, keepdims=True)
        out = np.einsum("bhgt,htd->bhgd", weights, inputs.v[:, :seen, : case.value_dim])
        rows.append(out.reshape(case.batch, case.heads, case.value_dim))
    return np.stack(rows, axis=1)


def relative_error(case: Case, rows: Array) -> float:
    """The L2 error of the worst query. The first one's large output would hide the others'."""
    expected = expected_rows(case)
    squares = ((rows - expected) ** 2).sum(axis=(2, 3)) / (expected**2).sum(axis=(2, 3))
    return float(np.sqrt(squares.max()))
