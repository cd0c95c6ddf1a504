"""The sequences of one KVCache, and each layer's count of their tokens."""

import weakref
from array import array
from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

from writehead import _abi
from writehead._abi import check, library
from writehead._arguments import for_each_sequence, integer
from writehead._arrays import Arrays
from writehead._pool import Pool


class Batch:
    """Owns its sequences. The caller holds the pool's lock."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.sequences = array("Q")  # wh_sequence pointers, changed only in place
        self.lengths = [array("i") for _ in pool.layers]  # [layer][sequence]
        weakref.finalize(self, pool.abandon, self.sequences).atexit = False

    def row(self, index: Any) -> int:
        if isinstance(index, bool):
            raise TypeError("a sequence is named by its index, not by a bool")
        row, size = integer("a sequence's index", index, -_abi.MAX_BATCH), len(self.sequences)
        if not -size <= row < size:
            raise IndexError(f"there is no sequence {row} in a batch of {size}")
        return row

    def append(self, arrays: Arrays, layer: int, new_tokens: bytes, counts: Sequence[int]) -> None:
        """new_tokens is a wh_new_tokens."""
        self.pool.collect()
        is_first = not self.sequences
        if is_first:
            self.select([None] * len(counts))
        if len(counts) != (size := len(self.sequences)):
            raise ValueError(f"k has a batch of {len(counts)}, but the cache has {size} sequences")
        sequences = self.sequences.tobytes()
        status = arrays.execute(library.wh_cache_append, sequences, layer, new_tokens)
        if status and is_first:
            self.select([])
        check(status)
        lengths = self.lengths[layer]
        for index, count in enumerate(counts):
            lengths[index] += count

    def select(self, indices: Sequence[Any]) -> None:
        unused = set(self.sequences)
        self.sequences[:], self.lengths = self.gather(indices, unused)
        self.pool.release(unused)

    def gather(
        self, indices: Sequence[Any], movable: set[int]
    ) -> "tuple[array[int], list[array[int]]]":
        """Sequences and their lengths. Each is taken out of `movable`, or else forked."""
        rows = [None if index is None else self.row(index) for index in indices]
        sequences, made = array("Q"), []
        try:
            for row in rows:
                sequence = None if row is None else self.sequences[row]
                if sequence is not None and sequence in movable:
                    movable.remove(sequence)
                else:
                    made.append(sequence := self.pool.new_sequence(sequence))
                sequences.append(sequence)
        except BaseException:
            self.pool.release(made)
            raise
        lengths = [[0 if row is None else old[row] for row in rows] for old in self.lengths]
        return sequences, [array("i", layer) for layer in lengths]

    def replace(self, row: int | None, sequence: int, length: int) -> None:
        """Takes over a sequence. With no row, it is the batch's first."""
        if row is None:
            self.sequences.append(sequence)
            self.lengths = [array("i", [length]) for _ in self.lengths]
            return
        replaced, self.sequences[row] = self.sequences[row], sequence
        for lengths in self.lengths:
            lengths[row] = length
        self.pool.release([replaced])

    def truncate(self, lengths: Any) -> None:
        kept = for_each_sequence("lengths", lengths, len(self.sequences))
        sequences = [c_void_p(sequence) for sequence in self.sequences]
        for sequence, length in zip(sequences, kept, strict=True):
            least = library.wh_sequence_min_length(sequence)
            if length and not least <= length <= library.wh_sequence_length(sequence):
                # C names the cause before any sequence has been cut.
                check(library.wh_sequence_truncate(sequence, length))
        for sequence, length in zip(sequences, kept, strict=True):
            check(library.wh_sequence_truncate(sequence, length))
        self.lengths = [kept[:] for _ in self.lengths]
