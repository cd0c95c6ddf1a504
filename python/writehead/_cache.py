"""A batch of sequences in the C library's paged cache."""

from __future__ import annotations

import os
import weakref
from array import array
from collections.abc import Iterable, Sequence
from ctypes import byref, c_int32, c_void_p
from typing import Any, Literal, NamedTuple, NoReturn, Self, Unpack, overload

from writehead import _abi
from writehead._abi import check, library, packer
from writehead._arguments import (
    NO_TENSOR,
    Arguments,
    address_of,
    as_list,
    check_shape,
    for_each_sequence,
    integer,
    vector,
)
from writehead._arrays import Arrays, arrays_of
from writehead._attention import AnyArray, Array, Floats, Integers, QueryKeywords
from writehead._call import Call, Options, check_factors
from writehead._pool import Layer, Pool

_pack_new_tokens = packer(_abi.NewTokens).pack
_TYPES = {
    name: kind
    for kind, names in [
        (_abi.F32, "f32 float32"),
        (_abi.F16, "f16 float16"),
        (_abi.BF16, "bf16 bfloat16"),
        (_abi.INT8, "int8"),
        (_abi.INT4, "int4"),
    ]
    for name in names.split()
}


class CacheUsage(NamedTuple):
    """Of the pages that a cache and its forks have between them."""

    live_pages: int
    free_pages: int
    total_pages: int
    live_bytes: int
    total_bytes: int
    touched_bytes: int  # the part of total_bytes that may have become resident


def _stored_type(name: str, dtype: Any) -> int:
    spelling = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if spelling not in _TYPES:
        raise ValueError(f"{name} is {spelling}; it must be f32, f16, bf16, int8 or int4")
    return _TYPES[spelling]


def _layer(
    kv_heads: Any,
    head_dim: Any,
    value_dim: Any,
    dtype: Any,
    value_dtype: Any,
    latent: Any,
    window: Any,
) -> Layer:
    return Layer(
        integer("kv_heads", kv_heads, 1),
        integer("head_dim", head_dim, 1),
        integer("value_dim", head_dim if value_dim is None else value_dim, 1),
        _stored_type("dtype", dtype),
        _stored_type("value_dtype", dtype if value_dtype is None else value_dtype),
        bool(latent),
        0 if window is None else integer("window", window, 1),
    )


def _layers(count: int | None, **settings: Any) -> list[Layer]:
    """Each setting is one value, or a list with one for each layer."""
    lists = {name: value for name, value in settings.items() if isinstance(value, list | tuple)}
    if count is None:
        count = max(map(len, lists.values()), default=1)
    count = integer("layers", count, 1, 2**16)
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(f"{name} has {len(values)} entries for {count} layers")
    return [
        _layer(**settings | {name: values[index] for name, values in lists.items()})
        for index in range(count)
    ]


def _device(name: Any) -> int:
    if name is None or name == "cpu":
        return 0
    from writehead._gpu import device_named

    return device_named(name)


def _c_string(name: str, text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{name} holds a NUL character")
    return encoded


class KVCache:
    """The keys and values of a batch of sequences, for one layer or many, in pages of 64 tokens.

    Any thread may use it. Calls on a cache and on its forks take turns.

    Args:
        kv_heads, head_dim, value_dim: as in attention's k and v. value_dim defaults to head_dim.
        layers: by default 1. The arguments before `batch` may be lists, with an entry a layer.
        dtype: what is stored: "f32", "f16", "bf16", "int8", "int4", or a NumPy or PyTorch dtype.
        value_dtype: by default dtype.
        latent: MLA. A value is the first value_dim elements of its key, and is not stored again.
        window: as in attention. The layer gives back the pages that no query can see again.
        batch: the number of sequences. A cache that has none takes the batch of its next append.
        max_tokens: the room in each layer, for all sequences and forks together. By default, what
            the machine's memory can hold, up to 2^24. It takes memory only as it is used.
        max_rewind: windows keep enough to truncate the latest append, and this many more tokens.
        device: by default the CPU. On a CUDA GPU it needs max_tokens, and takes it all at once.
    """

    def __init__(
        self,
        kv_heads: int | Sequence[int],
        head_dim: int | Sequence[int],
        *,
        layers: int | None = None,
        value_dim: int | Sequence[int] | None = None,
        dtype: Any = "f32",
        value_dtype: Any = None,
        latent: bool | Sequence[bool] = False,
        window: int | Sequence[int | None] | None = None,
        batch: int = 0,
        max_tokens: int | None = None,
        max_rewind: int = 0,
        device: Any = None,
    ) -> None:
        shapes = _layers(
            layers,
            kv_heads=kv_heads,
            head_dim=head_dim,
            value_dim=value_dim,
            dtype=dtype,
            value_dtype=value_dtype,
            latent=latent,
            window=window,
        )
        room = None if max_tokens is None else integer("max_tokens", max_tokens, 1, 2**62)
        self._join(Pool(shapes, room, integer("max_rewind", max_rewind), _device(device)))
        self.select([None] * integer("batch", batch, 0, _abi.MAX_BATCH))

    def _join(self, pool: Pool) -> None:
        self._pool: Pool | None = pool
        self._sequences = array("Q")  # wh_sequence pointers, changed only in place
        self._lengths = [array("i") for _ in pool.layers]  # [layer][sequence]
        self._finalizer = weakref.finalize(self, pool.abandon, self._sequences)
        self._finalizer.atexit = False

    def _open_pool(self) -> Pool:
        if (pool := self._pool) is None:
            raise ValueError("the cache is closed")
        return pool

    @property
    def batch(self) -> int:
        return len(self._sequences)

    @property
    def layers(self) -> int:
        return len(self._lengths)

    @property
    def lengths(self) -> list[int]:
        """The tokens of each sequence that every layer has been given."""
        with self._open_pool().lock:
            return [library.wh_sequence_length(c_void_p(s)) for s in self._sequences]

    @property
    def min_lengths(self) -> list[int]:
        """The least that each sequence can be truncated to, other than 0. 0 without windows."""
        with self._open_pool().lock:
            return [library.wh_sequence_min_length(c_void_p(s)) for s in self._sequences]

    def layer_lengths(self, layer: int) -> list[int]:
        """In the middle of a step, the early layers have more than `lengths`."""
        return self._lengths[integer("layer", layer, 0, self.layers - 1)].tolist()

    def window(self, layer: int) -> int | None:
        layers = self._open_pool().layers
        return layers[integer("layer", layer, 0, len(layers) - 1)].window or None

    @property
    def usage(self) -> CacheUsage:
        pool = self._open_pool()
        with pool.lock:
            pool.collect()
            usage = library.wh_cache_get_usage(pool.handle)
        return CacheUsage(*(getattr(usage, name) for name in CacheUsage._fields))

    def append(
        self,
        k: AnyArray,
        v: AnyArray | None = None,
        *,
        layer: int = 0,
        counts: Integers | None = None,
        threads: int | None = None,
    ) -> None:
        """Adds [batch, kv_heads, tokens, dim] keys and values to a layer. A step gives every layer
        the same number. A latent layer takes no v. counts is like attention's key_counts."""
        arrays = arrays_of("k", k)
        arrays.run("KVCache.append", lambda: self._append(arrays, k, v, layer, counts, threads), ())

    def _append(
        self, arrays: Arrays, k: Any, v: Any, layer: int, counts: Any, threads: int | None
    ) -> None:
        pool = self._open_pool()
        layer = integer("layer", layer, 0, len(pool.layers) - 1)
        kv_heads, head_dim, value_dim, _, _, latent, _ = pool.layers[layer]
        if arrays.device() != pool.device:
            raise ValueError("k is not on the cache's device, which KVCache's `device` sets")
        if latent != (v is None):
            raise ValueError(f"layer {layer} is latent, and takes no v" if latent else "v is None")
        if counts is not None:
            counts = vector("counts", counts, "i")
        arguments = Arguments(arrays)
        k_shape, k_fields = arguments.tensor("k", k, counts)
        rows, _, tokens, _ = k_shape
        check_shape("k", k_shape, (rows, kv_heads, tokens, head_dim))
        v_fields: tuple[int, ...] = NO_TENSOR
        if not latent:
            v_shape, v_fields = arguments.tensor("v", v, counts)
            check_shape("v", v_shape, (rows, kv_heads, tokens, value_dim))
        batch = integer("k's batch", rows if counts is None else len(counts), 1, _abi.MAX_BATCH)
        threads = arrays.threads() if threads is None else integer("threads", threads, 1)
        new = _pack_new_tokens(batch, tokens, address_of(counts), *k_fields, *v_fields, threads)
        with pool.lock:
            self._store(arrays, pool, layer, new, counts or [tokens] * batch)

    def _store(
        self, arrays: Arrays, pool: Pool, layer: int, new_tokens: bytes, counts: Sequence[int]
    ) -> None:
        pool.collect()
        is_first = not self._sequences
        if is_first:
            self._select(pool, [None] * len(counts))
        if len(counts) != len(self._sequences):
            raise ValueError(
                f"k has a batch of {len(counts)}, but the cache has {self.batch} sequences"
            )
        status = arrays.execute(
            library.wh_cache_append, self._sequences.tobytes(), layer, new_tokens
        )
        if status and is_first:
            self._select(pool, [])
        check(status)
        lengths = self._lengths[layer]
        for index, count in enumerate(counts):
            lengths[index] += count

    @overload
    def attend(
        self,
        q: Array,
        *,
        layer: int = 0,
        return_lse: Literal[False] = False,
        **options: Unpack[QueryKeywords],
    ) -> Array: ...
    @overload
    def attend(
        self,
        q: Array,
        *,
        layer: int = 0,
        return_lse: Literal[True],
        **options: Unpack[QueryKeywords],
    ) -> tuple[Array, Array]: ...
    def attend(
        self,
        q: Any,
        *,
        layer: int = 0,
        causal: bool = False,
        scale: float | None = None,
        mask: AnyArray | None = None,
        window: int | None = None,
        softcap: float | None = None,
        return_lse: bool = False,
        alibi_slopes: Floats | None = None,
        sinks: Floats | None = None,
        tail_mask: bool = False,
        query_counts: Integers | None = None,
        query_offsets: int | Integers | None = None,
        out_dtype: Any = None,
        threads: int | None = None,
    ) -> Any:
        """writehead.attention over all that a layer holds, so append a step's tokens first.
        window defaults to the layer's."""
        pool, arrays = self._open_pool(), arrays_of("q", q)
        layer = integer("layer", layer, 0, len(pool.layers) - 1)
        shape = pool.layers[layer]
        q, scale, softcap = check_factors(q, scale, softcap)
        options = Options(
            mask,
            alibi_slopes,
            sinks,
            query_counts,
            None,
            query_offsets,
            causal,
            (shape.window or None) if window is None else window,
            scale,
            softcap,
            tail_mask,
            out_dtype,
            threads,
        )

        def attend() -> Any:
            call = Call(arrays, q, options)
            with pool.lock:
                call.read_sequences(self._sequences, layer, self._lengths[layer], shape)
                return call.forward(return_lse)

        return arrays.run("KVCache.attend", attend, (q, mask, alibi_slopes, sinks))

    def select(self, indices: Iterable[int | None] | AnyArray) -> None:
        """Makes the batch these sequences, in this order, and frees the others. One that is named
        twice is forked, and None is a new, empty one. No page is copied."""
        pool, chosen = self._open_pool(), list(as_list(indices))
        with pool.lock:
            self._select(pool, chosen)

    def _select(self, pool: Pool, indices: Sequence[Any]) -> None:
        unused = set(self._sequences)
        sequences, lengths = self._gather(pool, indices, unused)
        self._sequences[:], self._lengths = sequences, lengths
        pool.release(unused)

    def _gather(
        self, pool: Pool, indices: Sequence[Any], movable: set[int]
    ) -> tuple[array[int], list[array[int]]]:
        """Sequences and their lengths. Each is taken out of `movable`, or else forked."""
        rows = [None if index is None else self._row(index) for index in indices]
        sequences, made = array("Q"), []
        try:
            for row in rows:
                sequence = None if row is None else self._sequences[row]
                if sequence is not None and sequence in movable:
                    movable.remove(sequence)
                else:
                    made.append(sequence := pool.new_sequence(sequence))
                sequences.append(sequence)
        except BaseException:
            pool.release(made)
            raise
        lengths = [[0 if row is None else old[row] for row in rows] for old in self._lengths]
        return sequences, [array("i", layer) for layer in lengths]

    def _row(self, index: Any) -> int:
        if isinstance(index, bool):
            raise TypeError("a sequence is named by its index, not by a bool")
        row = integer("a sequence's index", index, -_abi.MAX_BATCH)
        if not -self.batch <= row < self.batch:
            raise IndexError(f"there is no sequence {row} in a batch of {self.batch}")
        return row

    def fork(self, indices: Iterable[int | None] | AnyArray | None = None) -> Self:
        """An independent cache with these sequences, by default all. The two share their pages
        and their room, and a page is copied only when one of them appends to it."""
        pool, chosen = self._open_pool(), None if indices is None else list(as_list(indices))
        child = object.__new__(type(self))
        child._join(pool)
        with pool.lock:
            rows = range(self.batch) if chosen is None else chosen
            child._sequences[:], child._lengths = self._gather(pool, rows, set())
        return child

    def truncate(self, lengths: int | Integers) -> None:
        """Keeps the first tokens of each sequence. This also undoes a step left half-way."""
        with self._open_pool().lock:
            kept = for_each_sequence("lengths", lengths, self.batch)
            sequences = [c_void_p(sequence) for sequence in self._sequences]
            for sequence, length in zip(sequences, kept, strict=True):
                least = library.wh_sequence_min_length(sequence)
                if length and not least <= length <= library.wh_sequence_length(sequence):
                    # C names the cause before any sequence has been cut.
                    check(library.wh_sequence_truncate(sequence, length))
            for sequence, length in zip(sequences, kept, strict=True):
                check(library.wh_sequence_truncate(sequence, length))
            self._lengths = [kept[:] for _ in self._lengths]

    def _only_row(self, index: int | None) -> int:
        if index is None and self.batch > 1:
            raise ValueError(f"a file holds one sequence of the {self.batch}: give its index")
        return self._row(0 if index is None else index)

    def save(
        self,
        path: str | os.PathLike[str],
        index: int | None = None,
        *,
        model: str = "",
        tokens: Integers | None = None,
    ) -> None:
        """Writes one sequence to a snapshot file, with its token ids if they are given. `model` is
        any text that changes with the model, and must be the same at a load."""
        with self._open_pool().lock:
            sequence = c_void_p(self._sequences[self._only_row(index)])
            length = library.wh_sequence_length(sequence)
            ids = None if tokens is None else vector("tokens", tokens, "i", length)
            desc = _abi.SnapshotDesc(_c_string("model", model), address_of(ids))
            check(library.wh_snapshot_save(sequence, byref(desc), _c_string("path", path)))

    def load(
        self,
        path: str | os.PathLike[str],
        index: int | None = None,
        *,
        model: str = "",
        length: int | None = None,
    ) -> list[int] | None:
        """Replaces one sequence with a snapshot, or with its first `length` tokens. A cache that
        has no sequence gains one. Returns the token ids, if they were saved."""
        pool, snapshot = self._open_pool(), c_void_p()
        check(library.wh_snapshot_open(_c_string("path", path), byref(snapshot)))
        try:
            info = library.wh_snapshot_get_info(snapshot).contents
            kept = info.length if length is None else integer("length", length)
            with pool.lock:
                self._load(pool, snapshot, index, _c_string("model", model), kept)
            return list((c_int32 * kept).from_address(info.tokens)) if info.tokens else None
        finally:
            library.wh_snapshot_destroy(snapshot)

    def _load(
        self, pool: Pool, snapshot: c_void_p, index: int | None, model: bytes, length: int
    ) -> None:
        row = self._only_row(index) if self._sequences or index else None
        pool.collect()
        made = c_void_p()
        check(library.wh_snapshot_load(snapshot, model, length, pool.handle, byref(made)))
        if row is None:
            self._sequences.append(made.value or 0)
            self._lengths = [array("i", [length]) for _ in self._lengths]
            return
        replaced, self._sequences[row] = self._sequences[row], made.value or 0
        for lengths in self._lengths:
            lengths[row] = length
        pool.release([replaced])

    def close(self) -> None:
        """Frees the sequences now, and the pages too unless a fork still has them."""
        if (pool := self._pool) is not None:
            with pool.lock:
                self._select(pool, [])
                self._pool = None
            self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KVCache cannot be pickled; use its save and load")

    def __repr__(self) -> str:
        state = "closed" if self._pool is None else f"lengths={self.lengths}"
        return f"<KVCache layers={self.layers} {state}>"
