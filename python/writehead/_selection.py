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


def selection_of(given: Any, queries: int, options: Any) -> Selection:
    """With a private int32 array of indices. options are the call's."""
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    if flex is not None and isinstance(given, flex.BlockMask):
        from writehead._block_mask import blocks_of

        given = Selection(*blocks_of(given, queries, options))
    indices, key_block, query_block = given if isinstance(given, Selection) else (given, 1, 1)
    return Selection(
        _as_int32(indices),
        integer("key_block", key_block, 1),
        integer("query_block", query_block, 1),
    )


def packed_selection(
    given: Selection, batch: int, heads: int, kv_heads: int, queries: int
) -> bytes:
    """The wh_selection of what selection_of gave."""
    indices, key_block, query_block = given
    blocks = -(-queries // query_block)
    rows, lists, own_blocks, width = (1, 1, 1, 1, *indices.shape)[-4:]
    if (
        not 1 <= indices.ndim <= 4
        or rows not in (1, batch)
        or lists not in (1, kv_heads, heads)
        or own_blocks not in (1, blocks)
    ):
        raise ValueError(
            f"the selection has shape {indices.shape}, which does not broadcast to [batch, kv_heads "
            f"or heads, blocks of queries, width] = [{batch}, {kv_heads} or {heads}, {blocks}, ...]"
        )
    return _pack_selection(
        indices.ctypes.data,
        integer("the selection's width", width),
        key_block,
        query_block,
        lists not in (1, kv_heads),
        lists * own_blocks * width if rows > 1 else 0,
        own_blocks * width if lists > 1 else 0,
        width if own_blocks > 1 else _abi.BROADCAST,
    )
