"""Lists of the keys that a call reads."""

import sys
from typing import Any, NamedTuple

import numpy as np

from writehead import _abi
from writehead._arguments import integer

_pack_selection = _abi.packer(_abi.Selection)


class Selection(NamedTuple):
    """The only keys that queries see. Time follows these, and not the context.

    Args:
        indices: integers that broadcast to [batch, kv_heads or heads, blocks of queries, width],
            in any order. -1 is padding. One that is past the keys, or twice in a list, is refused.
        key_block: index i names the key_block keys from i * key_block on. In a KVCache, a multiple
            of 64 is much the fastest.
        query_block: the queries that share a list.
    """

    indices: Any
    key_block: int = 1
    query_block: int = 1


def _as_int32(indices: Any) -> Any:
    given = np.asarray(indices.cpu() if hasattr(indices, "cpu") else indices)
    if given.dtype.kind not in "iu" and given.size:
        raise TypeError(f"the selection's indices are {given.dtype}; they must be integers")
    copy = given.astype(np.int32, "C")  # C checks them and then reads them again
    if not np.can_cast(given.dtype, np.int32) and (changed := given != copy).any():
        raise ValueError(f"the selection names {given[changed][0]}, which is outside the keys")
    return copy


def _checked(given: Any, call: Any) -> Selection:
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    if flex is not None and isinstance(given, flex.BlockMask):
        from writehead._block_mask import blocks_of

        given = Selection(*blocks_of(given, call))
    indices, key_block, query_block = given if isinstance(given, Selection) else (given, 1, 1)
    blocks = integer("key_block", key_block, 1), integer("query_block", query_block, 1)
    return Selection(_as_int32(indices), *blocks)


def packed_selection(call: Any, kv_heads: int) -> tuple[bytes, Any]:
    """A Call's wh_selection, and the array that it points to."""
    indices, key_block, query_block = _checked(call.selection, call)
    batch, heads, queries, _ = call.scores_shape()
    blocks = -(-queries // query_block)
    rows, lists, own_blocks, width = (1, 1, 1, 1, *indices.shape)[-4:]
    fits = rows in (1, batch) and lists in (1, kv_heads, heads) and own_blocks in (1, blocks)
    if not fits or not 1 <= indices.ndim <= 4:
        raise ValueError(
            f"the selection has shape {indices.shape}, which does not broadcast to [batch, "
            f"kv_heads or heads, blocks of queries] = [{batch}, {kv_heads} or {heads}, {blocks}] "
            "before its lists' own axis"
        )
    group, per_query_head = 1, False
    if lists > kv_heads and lists % kv_heads == 0:  # Heads with equal lists can share a read.
        by_group = indices.reshape(rows, kv_heads, lists // kv_heads, own_blocks * width)
        per_query_head = bool((by_group != by_group[:, :, :1]).any())
        group = 1 if per_query_head else lists // kv_heads
    return _pack_selection(
        indices.ctypes.data,
        integer("the selection's width", width),
        key_block,
        query_block,
        per_query_head,
        lists * own_blocks * width if rows > 1 else 0,
        group * own_blocks * width if lists > 1 else 0,
        width if own_blocks > 1 else _abi.BROADCAST,
    ), indices
