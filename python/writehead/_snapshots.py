"""Saving and loading one sequence of a batch."""

import os
from ctypes import byref, c_int32
from typing import Any

from writehead import _abi
from writehead._abi import Owner, check, library
from writehead._arguments import address_of, integer, vector
from writehead._batch import Batch, row_of

Path = str | os.PathLike[str]


def _c_string(name: str, text: Path) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{name} holds a NUL character")
    return encoded


def _only_row(size: int, index: int | None) -> int:
    if index is None and size > 1:
        raise ValueError(f"a file holds one sequence of the {size}: give its index")
    return row_of(0 if index is None else index, size)


def save(batch: Batch, path: Path, index: int | None, model: str, tokens: Any) -> None:
    row = _only_row(batch.size(), index)
    ids = None if tokens is None else vector("tokens", tokens, "i")
    desc = byref(_abi.SnapshotDesc(_c_string("model", model), address_of(ids)))
    count = -1 if ids is None else len(ids)
    check(library.wh_kvcache_save(batch.handle, row, desc, count, _c_string("path", path)))


def load(
    batch: Batch, path: Path, index: int | None, model: str, length: int | None
) -> list[int] | None:
    row = _only_row(size, index) if (size := batch.size()) or index else 0
    kept = -1 if length is None else integer("length", length)
    file, identity = _c_string("path", path), _c_string("model", model)
    snapshot = Owner(library.wh_snapshot_destroy, by_reference=False)
    check(library.wh_kvcache_load(batch.handle, row, file, identity, kept, byref(snapshot.handle)))
    info = library.wh_snapshot_get_info(snapshot.handle).contents
    count = info.length if kept < 0 else kept
    return list((c_int32 * count).from_address(info.tokens)) if info.tokens else None
