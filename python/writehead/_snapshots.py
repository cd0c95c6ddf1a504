"""Saving and loading one sequence of a batch. The caller holds the pool's lock."""

import os
from ctypes import byref, c_int32, c_void_p
from typing import Any

from writehead import _abi
from writehead._abi import check, library
from writehead._arguments import address_of, integer, vector
from writehead._batch import Batch

Path = str | os.PathLike[str]


def _c_string(name: str, text: Path) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{name} holds a NUL character")
    return encoded


def _only_row(batch: Batch, index: int | None) -> int:
    if index is None and (size := len(batch.sequences)) > 1:
        raise ValueError(f"a file holds one sequence of the {size}: give its index")
    return batch.row(0 if index is None else index)


def save(batch: Batch, path: Path, index: int | None, model: str, tokens: Any) -> None:
    sequence = c_void_p(batch.sequences[_only_row(batch, index)])
    length = library.wh_sequence_length(sequence)
    ids = None if tokens is None else vector("tokens", tokens, "i", length)
    desc = _abi.SnapshotDesc(_c_string("model", model), address_of(ids))
    check(library.wh_snapshot_save(sequence, byref(desc), _c_string("path", path)))


def load(
    batch: Batch, path: Path, index: int | None, model: str, length: int | None
) -> list[int] | None:
    row = _only_row(batch, index) if batch.sequences or index else None
    identity, snapshot, made = _c_string("model", model), c_void_p(), c_void_p()
    check(library.wh_snapshot_open(_c_string("path", path), byref(snapshot)))
    try:
        info = library.wh_snapshot_get_info(snapshot).contents
        kept = info.length if length is None else integer("length", length)
        batch.pool.collect()
        check(library.wh_snapshot_load(snapshot, identity, kept, batch.pool.handle, byref(made)))
        batch.replace(row, made.value or 0, kept)
        return list((c_int32 * kept).from_address(info.tokens)) if info.tokens else None
    finally:
        library.wh_snapshot_destroy(snapshot)
