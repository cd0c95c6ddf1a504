"""One call of the C operation, from checked arguments."""

import struct
from array import array
from typing import Any, NamedTuple

import numpy as np

from writehead import _abi
from writehead._abi import ZEROS, check, library, packer
from writehead._arguments import (
    Arguments,
    address_of,
    check_shape,
    factor,
    for_each_sequence,
    integer,
    pack_tensor,
    vector,
)
from writehead._arrays import LARGE_BYTES, Arrays, Shape, ask_for_huge_pages
from writehead._selection import packed_selection

pack_desc = packer(_abi.AttentionDesc)
pack_kv = packer(_abi.Kv)
pack_extras = packer(_abi.Extras)
pack_gradients = packer(_abi.Gradients)
pack_row_pages = packer(_abi.RowPages)


class Options(NamedTuple):
    """Those of writehead.attention, in the order of the PyTorch operator's arguments."""

    mask: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    query_counts: Any = None
    key_counts: Any = None
    query_offsets: Any = None
    causal: bool = False
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    tail_mask: bool = False
    out_dtype: Any = None
    threads: int | None = None


def check_factors(q: Any, scale: Any, softcap: Any) -> tuple[Any, float | None, float | None]:
    """C takes only a positive scale. So a negative one negates q, and 0 makes q zero."""
    if scale is not None and (scale := factor("scale", scale)) <= 0:
        q, scale = (-q, -scale) if scale else (q - q, 1.0)
    return q, scale, None if softcap is None else factor("softcap", softcap)


def row_strides(arrays: Arrays, like: Any, shape: Shape) -> Shape:
    """Of a new [batch, heads, tokens, dim] array. Its heads and tokens are in the order of like's,
    so that a model's transpose back needs no copy."""
    _, heads, tokens, dim = shape
    if tokens > 1 and heads > 1:
        _, head_stride, token_stride, _ = arrays.strides(like)
        if 0 < head_stride < token_stride:
            return tokens * heads * dim, dim, heads * dim, 1
    return heads * tokens * dim, tokens * dim, dim, 1


def lse_strides(q_shape: Shape) -> Shape:
    """Of a [batch, heads, queries] array that is stored as C has it: [batch, queries, heads]."""
    return q_shape[2] * q_shape[1], 1, q_shape[1]


class Call(Arguments):
    """Made from the queries, then given its keys by one of the read_ methods, then run.

    Every line here is paid by every call, and a small one takes C only a few microseconds.
    """

    c_function = library.wh_attention  # what `forward` calls
    # Set before a read_ method: a selection or a sparse share, and the address of a wh_keys_read.
    selection: Any = None
    sparse, keys_read = 0.0, 0

    def __init__(self, arrays: Arrays, q: Any, options: Options) -> None:
        self.arrays, self.kept, self.options, self.q = arrays, [], options, q
        counts = options.query_counts
        self.query_counts = counts = None if counts is None else vector("query_counts", counts, "i")
        self.q_shape, self.q_tensor = self.tensor("q", q, counts)
        self.batch = self.q_shape[0] if counts is None else len(counts)

    def read_tensors(self, k: Any, v: Any) -> None:
        counts = self.options.key_counts
        if counts is not None:
            counts = vector("key_counts", counts, "i", self.batch)
        k_shape, k_tensor = self.tensor("k", k, counts)
        v_shape, v_tensor = self.tensor("v", v, counts)
        rows, kv_heads, keys, head_dim = k_shape
        if rows != self.batch:
            if counts is None:
                raise ValueError(f"q has a batch of {self.batch}, but k has one of {rows}")
            keys = max(counts, default=0)
        if k_shape != v_shape or head_dim != self.q_shape[3]:
            self.check_pair(k_shape, v_shape)
        self.kv = pack_kv(k_tensor, v_tensor, 0, 0, 0, 0)
        self.describe(kv_heads, v_shape[3], keys, counts)

    def read_pages(self, k: Any, v: Any, page_table: Any) -> None:
        if self.options.key_counts is None:
            raise ValueError("page_table needs key_counts, the length of each sequence")
        counts = vector("key_counts", self.options.key_counts, "i", self.batch)
        rows = self.page_tables(page_table)
        if len(rows) != self.batch:
            raise ValueError(f"q has a batch of {self.batch}, but page_table has {len(rows)} rows")
        k_shape, k_tensor = self.tensor("k", k)
        v_shape, v_tensor = self.tensor("v", v)
        self.check_pair(k_shape, v_shape)
        page_count, kv_heads, page_tokens, _ = k_shape
        tables = array("B", b"".join(rows))
        pages = pack_row_pages(k_tensor, v_tensor, page_tokens, page_count, self.keep(tables))
        self.kv = pack_kv(ZEROS, ZEROS, 0, 0, 0, self.keep(array("B", pages)))
        self.describe(kv_heads, v_shape[3], max(counts, default=0), counts)

    def check_pair(self, k: Shape, v: Shape) -> None:
        if k[0] != v[0] or k[1] != v[1] or k[2] != v[2]:
            raise ValueError(f"k has shape {tuple(k)} and v {tuple(v)}; only dim may differ")
        if k[3] != self.q_shape[3]:
            raise ValueError(f"q has a dim of {self.q_shape[3]}, but k has one of {k[3]}")

    def describe(
        self, kv_heads: int, value_dim: int, keys: int, key_counts: "array[int] | None"
    ) -> None:
        """Packs the wh_attention_desc. `keys` is the length of the longest sequence."""
        _, _, _, _, _, offsets, causal, window, scale, softcap, _, _, threads = self.options
        _, heads, queries, head_dim = self.q_shape
        self.value_dim, self.longest_keys, self.key_counts = value_dim, keys, key_counts
        if offsets is not None:
            offsets = for_each_sequence("query_offsets", offsets, self.batch)
        selection = 0 if self.selection is None else self.pack_selection(kv_heads)
        try:
            self.desc = pack_desc(
                self.batch,
                heads,
                kv_heads,
                head_dim,
                value_dim,
                queries,
                keys,
                0 if self.query_counts is None else address_of(self.query_counts),
                0 if key_counts is None else address_of(key_counts),
                0 if offsets is None else self.keep(offsets),
                causal,
                0 if window is None else integer("window", window, 1),
                scale or 0,
                softcap or 0,
                self.arrays.threads() if threads is None else integer("threads", threads, 1),
                self.arrays.device(),
                selection,
                self.sparse,
                0,
            )
        except (struct.error, OverflowError) as error:
            raise ValueError(f"a size, scale or softcap is out of C's range: {error}") from None

    def scores_shape(self) -> Shape:
        rows, heads, queries, _ = self.q_shape
        if rows != self.batch:
            queries = max(self.query_counts or [0])
        return self.batch, heads, queries, self.longest_keys

    def query_offsets(self) -> list[int]:
        """The position of each sequence's first query."""
        if self.options.query_offsets is not None:
            return list(for_each_sequence("query_offsets", self.options.query_offsets, self.batch))
        keys = self.key_counts or [self.longest_keys] * self.batch
        queries = self.query_counts or [self.q_shape[2]] * self.batch
        return [k - q for k, q in zip(keys, queries, strict=True)]

    def pack_selection(self, kv_heads: int) -> int:
        """The address of the wh_selection."""
        packed, lists = packed_selection(self, kv_heads)
        self.kept.append(lists)
        return self.keep(array("B", packed))

    def extras(self, lse: int) -> bytes | None:
        """The wh_extras, or None if the call has none. lse is an address, or 0."""
        options = self.options
        mask, slopes, sinks = options.mask, options.alibi_slopes, options.sinks
        if mask is None and slopes is None and sinks is None and not lse and not self.keys_read:
            return None
        heads = self.q_shape[1]
        return pack_extras(
            ZEROS if mask is None else self.mask(mask, self.scores_shape(), options.tail_mask),
            0 if slopes is None else self.keep(vector("alibi_slopes", slopes, "f", heads)),
            0 if sinks is None else self.keep(vector("sinks", sinks, "f", heads)),
            lse,
            0,
            False,
            self.keys_read,
        )

    def output(
        self, name: str, like: Any, shape: Shape, dtype: Any, counts: "array[int] | None"
    ) -> tuple[Any, bytes]:
        """A new array whose padding is 0, and its wh_tensor."""
        strides = batch, head, token, _ = row_strides(self.arrays, like, shape)
        made, address, type_code = self.arrays.allocate(name, like, shape, strides, dtype)
        if made.nbytes >= LARGE_BYTES and not self.arrays.device():
            ask_for_huge_pages(address, made.nbytes)
        if counts is not None:
            if len(counts) != shape[0]:  # It is packed.
                batch = 0
            elif sum(counts) != shape[0] * shape[2]:
                made[...] = 0
        return made, pack_tensor(address, type_code, batch, token, head)

    def real_queries(self) -> Any:
        """Which of [batch, queries] are not padding, or None if all. C's lse has only those."""
        counts = self.query_counts
        if counts is None or sum(counts) == self.q_shape[0] * self.q_shape[2]:
            return None
        return np.arange(self.q_shape[2]) < np.array(counts)[:, None]

    def lse_for_c(self, name: str, lse: Any) -> tuple[Any, int]:
        """[batch, heads, queries] as C has it, and its address. It is a copy only if need be."""
        check_shape(name, lse.shape, self.q_shape[:3])
        real = self.real_queries()
        by_token = lse.swapaxes(1, 2)
        dense = self.arrays.dense(by_token if real is None else by_token[real])
        packed, address, type_code, _, _ = self.arrays.borrow(name, dense)
        if type_code != _abi.F32:
            raise TypeError(f"{name} is {lse.dtype}; it must be float32")
        self.kept.append(packed)
        return packed, address

    def forward(self, with_lse: bool) -> Any:
        arrays, q = self.arrays, self.q
        rows, heads, queries, _ = self.q_shape
        shape = (rows, heads, queries, self.value_dim)
        out, out_tensor = self.output("out", q, shape, self.options.out_dtype, self.query_counts)
        lse_address, real = 0, None
        if with_lse:
            strides = lse_strides(shape)
            lse, lse_address, _ = arrays.allocate("lse", q, shape[:3], strides, arrays.float32)
            if (real := self.real_queries()) is not None:
                lse[...] = -np.inf
                packed, lse_address = self.lse_for_c("lse", lse)
        extras = self.extras(lse_address)
        if self.batch:  # C would read a batch of 0 as 1.
            function = self.c_function
            check(arrays.execute(function, self.desc, self.q_tensor, self.kv, out_tensor, extras))
        if real is not None:
            lse.swapaxes(1, 2)[real] = packed
        return (out, lse) if with_lse else out

    def like_out(self, name: str, x: Any) -> bytes:
        """The wh_tensor of an array that must have the output's shape."""
        shape, tensor = self.tensor(name, x, self.query_counts)
        check_shape(name, shape, (*self.q_shape[:3], self.value_dim))
        return tensor

    def backward(self, k: Any, v: Any, out: Any, lse: Any, d_out: Any, d_lse: Any) -> Any:
        """The gradients of q, k, v and any sinks, after read_tensors(k, v). d_lse may be None."""
        arrays, q = self.arrays, self.q
        d_q, q_tensor = self.output("d_q", q, self.q_shape, None, self.query_counts)
        d_k, k_tensor = self.output("d_k", k, k.shape, None, self.key_counts)
        d_v, v_tensor = self.output("d_v", v, v.shape, None, self.key_counts)
        d_sinks, sinks_address = None, 0
        if self.options.sinks is not None:
            heads = self.q_shape[1:2]
            d_sinks, sinks_address, _ = arrays.allocate("d_sinks", q, heads, (1,), arrays.float32)
        results = d_q, d_k, d_v, d_sinks
        gradients = pack_gradients(
            self.like_out("d_out", d_out),
            0 if d_lse is None else self.lse_for_c("d_lse", d_lse)[1],
            q_tensor,
            k_tensor,
            v_tensor,
            sinks_address,
        )
        out_tensor = self.like_out("out", out)
        packed, lse_address = self.lse_for_c("lse", lse)
        if 0 in packed.shape:  # There are no queries, and so no lse to give C.
            for result in results:
                if result is not None:
                    result[...] = 0
        else:
            extras, function = self.extras(lse_address), library.wh_attention_backward
            check(function(self.desc, self.q_tensor, self.kv, out_tensor, extras, gradients))
        return results
