"""One call of the C operation, from checked arguments."""

import struct
from array import array
from typing import Any, NamedTuple

import numpy as np

from writehead import _abi
from writehead._abi import check, library, packer
from writehead._arguments import (
    NO_MASK,
    NO_TENSOR,
    Arguments,
    Fields,
    address_of,
    as_list,
    check_shape,
    factor,
    for_each_sequence,
    integer,
    vector,
)
from writehead._arrays import LARGE_BYTES, Arrays, Shape, ask_for_huge_pages

pack_desc = packer(_abi.AttentionDesc).pack
pack_tensor = packer(_abi.Tensor).pack
pack_kv = packer(_abi.Kv).pack
pack_extras = packer(_abi.Extras).pack
pack_gradients = packer(_abi.Gradients).pack
pack_page_table = packer(_abi.PageTable).pack
pack_row_pages = packer(_abi.RowPages).pack


class Options(NamedTuple):
    """Those of writehead.attention, in the order of the PyTorch operator's arguments."""

    mask: Any
    alibi_slopes: Any
    sinks: Any
    query_counts: Any
    key_counts: Any
    query_offsets: Any
    causal: bool
    window: int | None
    scale: float | None
    softcap: float | None
    tail_mask: bool
    out_dtype: Any
    threads: int | None


def check_factors(q: Any, scale: Any, softcap: Any) -> tuple[Any, float | None, float | None]:
    """C takes only a positive scale, so q takes its sign."""
    if scale is not None and (scale := factor("scale", scale)) <= 0:
        q, scale = (-q, -scale) if scale else (q - q, 1.0)
    return q, scale, None if softcap is None else factor("softcap", softcap)


def empty_rows(arrays: Arrays, like: Any, shape: Shape, dtype: Any) -> Any:
    """A [batch, heads, tokens, dim] array with its heads and tokens in the order of like's, so that
    a model's transpose back needs no copy."""
    if shape[2] > 1 and shape[1] > 1:
        _, head_stride, token_stride, _ = arrays.strides(like)
        if 0 < head_stride < token_stride:
            return arrays.empty_by_token(like, shape, dtype)
    return arrays.empty(like, shape, dtype)


def empty_lse(arrays: Arrays, q: Any) -> Any:
    return arrays.empty_by_token(q, q.shape[:3], arrays.float32)


def empty_sink_gradients(arrays: Arrays, q: Any, sinks: Any) -> Any:
    return arrays.empty(q, (0 if sinks is None else q.shape[1],), arrays.float32)


class Call(Arguments):
    """Made from the queries, then given one source of keys, then run."""

    def __init__(self, arrays: Arrays, q: Any, options: Options) -> None:
        self.arrays, self.kept, self.options, self.q = arrays, [], options, q
        counts = options.query_counts
        self.query_counts = counts = None if counts is None else vector("query_counts", counts, "i")
        self.q_shape, self.q_fields = self.tensor("q", q, counts)
        self.batch = self.q_shape[0] if counts is None else len(counts)

    def read_tensors(self, k: Any, v: Any) -> None:
        counts = self.options.key_counts
        if counts is not None:
            counts = vector("key_counts", counts, "i", self.batch)
        k_shape, k_fields = self.tensor("k", k, counts)
        v_shape, v_fields = self.tensor("v", v, counts)
        rows, kv_heads, keys, _ = k_shape
        if counts is None and rows != self.batch:
            raise ValueError(f"q has a batch of {self.batch}, but k has one of {rows}")
        self.check_pair(k_shape, v_shape)
        self.kv = pack_kv(*k_fields, *v_fields, 0, 0, 0, 0)
        if counts is not None and rows != self.batch:
            keys = max(counts, default=0)
        self.describe(kv_heads, v_shape[3], keys, counts)

    def read_pages(self, k: Any, v: Any, page_table: Any) -> None:
        if self.options.key_counts is None:
            raise ValueError("page_table needs key_counts, the length of each sequence")
        counts = vector("key_counts", self.options.key_counts, "i", self.batch)
        rows = [vector("a row of page_table", row, "i") for row in as_list(page_table)]
        if len(rows) != self.batch:
            raise ValueError(f"q has a batch of {self.batch}, but page_table has {len(rows)} rows")
        k_shape, k_fields = self.tensor("k", k)
        v_shape, v_fields = self.tensor("v", v)
        self.check_pair(k_shape, v_shape)
        page_count, kv_heads, page_tokens, _ = k_shape
        tables = array("B", b"".join(pack_page_table(self.keep(row), len(row)) for row in rows))
        pages = pack_row_pages(*k_fields, *v_fields, page_tokens, page_count, self.keep(tables))
        self.kv = pack_kv(*NO_TENSOR, *NO_TENSOR, 0, 0, 0, self.keep(array("B", pages)))
        self.describe(kv_heads, v_shape[3], max(counts, default=0), counts)

    def read_sequences(
        self, sequences: "array[int]", layer: int, lengths: "array[int]", shape: Any
    ) -> None:
        """C compares the widths of q with the cache's."""
        if not len(sequences) == len(lengths) == self.batch:
            raise ValueError(
                f"q has a batch of {self.batch}, but the cache has {len(sequences)} sequences"
            )
        self.kv = pack_kv(*NO_TENSOR, *NO_TENSOR, address_of(sequences), layer, 0, 0)
        self.describe(shape.kv_heads, shape.value_dim, max(lengths, default=0), lengths)

    def check_pair(self, k: Shape, v: Shape) -> None:
        if k[0] != v[0] or k[1] != v[1] or k[2] != v[2]:
            raise ValueError(f"k has shape {tuple(k)} and v {tuple(v)}; only dim may differ")
        if k[3] != self.q_shape[3]:
            raise ValueError(f"q has a dim of {self.q_shape[3]}, but k has one of {k[3]}")

    def describe(
        self, kv_heads: int, value_dim: int, keys: int, key_counts: "array[int] | None"
    ) -> None:
        _, _, _, _, _, offsets, causal, window, scale, softcap, _, _, threads = self.options
        _, heads, queries, head_dim = self.q_shape
        self.value_dim, self.longest_keys, self.key_counts = value_dim, keys, key_counts
        if offsets is not None:
            offsets = for_each_sequence("query_offsets", offsets, self.batch)
        try:
            self.desc = pack_desc(
                self.batch,
                heads,
                kv_heads,
                head_dim,
                value_dim,
                queries,
                keys,
                address_of(self.query_counts),
                address_of(key_counts),
                0 if offsets is None else self.keep(offsets),
                causal,
                0 if window is None else integer("window", window, 1),
                scale or 0,
                softcap or 0,
                self.arrays.threads() if threads is None else integer("threads", threads, 1),
                self.arrays.device(),
            )
        except (struct.error, OverflowError) as error:
            raise ValueError(f"a size, scale or softcap is out of C's range: {error}") from None

    def extras(self, lse: int) -> bytes | None:
        mask, slopes, sinks = self.options[:3]
        if mask is None and slopes is None and sinks is None and not lse:
            return None
        rows, heads, queries, _ = self.q_shape
        if rows != self.batch:
            queries = max(self.query_counts or [0])
        scores = (self.batch, heads, queries, self.longest_keys)
        return pack_extras(
            *(NO_MASK if mask is None else self.mask(mask, scores, self.options.tail_mask)),
            0 if slopes is None else self.keep(vector("alibi_slopes", slopes, "f", heads)),
            0 if sinks is None else self.keep(vector("sinks", sinks, "f", heads)),
            lse,
        )

    def output(
        self, name: str, like: Any, shape: Shape, dtype: Any, counts: "array[int] | None"
    ) -> tuple[Any, Fields]:
        """A new array whose padding is 0, and its wh_tensor."""
        made = empty_rows(self.arrays, like, shape, dtype)
        if counts is not None and sum(counts) != shape[0] * shape[2]:
            made[...] = 0
        fields = self.tensor(name, made, counts)[1]
        if made.nbytes >= LARGE_BYTES and not self.arrays.device():
            ask_for_huge_pages(fields[0], made.nbytes)
        return made, (*fields[:2], 0, 0, 0) if 0 in shape else fields  # Its strides may be 0.

    def real_queries(self) -> Any:
        """Which of [batch, queries] are not padding, or None if all. C's lse has only those."""
        counts = self.query_counts
        if counts is None or sum(counts) == self.q_shape[0] * self.q_shape[2]:
            return None
        return np.arange(self.q_shape[2]) < np.array(counts)[:, None]

    def pack_lse(self, name: str, lse: Any) -> tuple[Any, int]:
        """[batch, heads, queries] as C has it, and its address. It is a copy only if need be."""
        check_shape(name, lse.shape, self.q_shape[:3])
        real, by_token = self.real_queries(), lse.swapaxes(1, 2)
        dense = self.arrays.dense(by_token if real is None else by_token[real])
        packed, address, kind, _, _ = self.arrays.borrow(name, dense)
        if kind != _abi.F32:
            raise TypeError(f"{name} is {lse.dtype}; it must be float32")
        self.kept.append(packed)
        return packed, address

    def forward(self, with_lse: bool) -> Any:
        rows, heads, queries, _ = self.q_shape
        shape = (rows, heads, queries, self.value_dim)
        out, fields = self.output("out", self.q, shape, self.options.out_dtype, self.query_counts)
        lse_address = 0
        if with_lse:
            lse = empty_lse(self.arrays, self.q)
            packed, lse_address = self.pack_lse("lse", lse)
        extras = self.extras(lse_address)
        if self.batch:  # C takes 0 for 1.
            q, result = pack_tensor(*self.q_fields), pack_tensor(*fields)
            check(self.arrays.execute(library.wh_attention, self.desc, q, self.kv, result, extras))
        if not with_lse:
            return out
        if (real := self.real_queries()) is not None:
            lse[...] = -np.inf
            lse.swapaxes(1, 2)[real] = packed
        return out, lse

    def like_out(self, name: str, x: Any) -> Fields:
        shape, fields = self.tensor(name, x, self.query_counts)
        check_shape(name, shape, (*self.q_shape[:3], self.value_dim))
        return fields

    def backward(self, k: Any, v: Any, out: Any, lse: Any, d_out: Any, d_lse: Any) -> list[Any]:
        """The gradients of q, k, v and the sinks, after read_tensors(k, v). d_lse may be None."""
        d_q, q_fields = self.output("d_q", self.q, self.q_shape, None, self.query_counts)
        d_k, k_fields = self.output("d_k", k, k.shape, None, self.key_counts)
        d_v, v_fields = self.output("d_v", v, v.shape, None, self.key_counts)
        d_sinks = empty_sink_gradients(self.arrays, self.q, self.options.sinks)
        results = [d_q, d_k, d_v, d_sinks]
        gradients = pack_gradients(
            *self.like_out("d_out", d_out),
            0 if d_lse is None else self.pack_lse("d_lse", d_lse)[1],
            *q_fields,
            *k_fields,
            *v_fields,
            0 if self.options.sinks is None else self.arrays.borrow("d_sinks", d_sinks)[1],
        )
        q, out = pack_tensor(*self.q_fields), pack_tensor(*self.like_out("out", out))
        packed, lse_address = self.pack_lse("lse", lse)
        if 0 in packed.shape:  # There are no queries, and so no lse to give C.
            for result in results:
                result[...] = 0
        else:
            extras = self.extras(lse_address)
            check(library.wh_attention_backward(self.desc, q, self.kv, out, extras, gradients))
        return results
