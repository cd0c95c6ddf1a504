"""Joins results of attention that were taken over disjoint keys."""

import math
from collections.abc import Iterable, Sequence
from ctypes import c_int64
from typing import Any

from writehead import _abi
from writehead._abi import check, library, packer
from writehead._arguments import arrays_of, integer
from writehead._arrays import Arrays, row_major
from writehead._attention import Array

_pack_partial = packer(_abi.Partial)


def merge(parts: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Joins (out, lse) pairs, taken over disjoint keys, into the pair over all of them.

    Each out is [..., value_dim], and each lse is float32 [...]. Give sinks to only one part.
    """
    pairs = list(parts)
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError("merge takes a sequence of one or more (out, lse) pairs")
    arrays = arrays_of("a part's out", pairs[0][0])
    inputs = [x for pair in pairs for x in pair]
    return arrays.run("writehead.merge", lambda: _merge(arrays, pairs), inputs)


def _merge(arrays: Arrays, pairs: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
    if arrays.device():
        raise NotImplementedError("merge is not implemented on a GPU")
    first = pairs[0][0]
    shape = tuple(first.shape)
    kept = []

    def partial(name: str, out: Any, lse: Any) -> bytes:
        out, _, type_code, out_shape, _ = arrays.borrow(f"the out of {name}", out)
        lse, _, lse_type_code, lse_shape, _ = arrays.borrow(f"the lse of {name}", lse)
        if not shape or out_shape != shape or lse_shape != shape[:-1] or lse_type_code != _abi.F32:
            raise ValueError(
                f"{name} has an out of {tuple(out_shape)} and a {lse.dtype} lse of "
                f"{tuple(lse_shape)}; they must be {shape}, and float32 {shape[:-1]}"
            )
        out, lse = arrays.borrow(name, arrays.dense(out)), arrays.borrow(name, arrays.dense(lse))
        kept.append((out, lse))
        return _pack_partial(out[1], type_code, lse[1])

    parts = b"".join(partial(f"part {i}", *pair) for i, pair in enumerate(pairs))
    rows = shape[:-1]
    out, out_address, type_code = arrays.allocate("out", first, shape, row_major(shape), None)
    lse, lse_address, _ = arrays.allocate("lse", first, rows, row_major(rows), arrays.float32)
    count, value_dim = c_int64(math.prod(rows)), integer("value_dim", shape[-1])
    merged = _pack_partial(out_address, type_code, lse_address)
    check(library.wh_merge(parts, len(pairs), count, value_dim, merged))
    return out, lse
