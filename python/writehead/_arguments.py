"""Checks Python's arguments, and turns them into C's fields.

C trusts the sizes that it is told, and reads a zero as a default. These checks are what keeps it
within each array, and what keeps an empty axis from becoming a default.
"""

import operator
from array import array
from typing import Any

from writehead._abi import BROADCAST
from writehead._arrays import Arrays, Shape

Fields = tuple[int, ...]  # of a struct, in order
NO_TENSOR = (0, 0, 0, 0, 0)
NO_MASK = (0, 0, 0, 0, 0, 0)
INT_MAX = 2**31 - 1


def integer(name: str, value: Any, least: int = 0, most: int = INT_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    if not least <= number <= most:
        raise ValueError(f"{name} is {number}; it must be from {least} to {most}")
    return number


def factor(name: str, value: Any) -> float:
    """A scale or a softcap."""
    if not isinstance(value, float):
        if getattr(value, "requires_grad", False):
            raise NotImplementedError(f"{name} requires grad, but attention has none for it")
        if not hasattr(value, "__float__"):
            raise TypeError(f"{name} is {value!r}; it must be a number")
    # One that is too small for a C float must not become 0, which C takes for the default.
    return 1e-30 if 0 < abs(value) < 1e-30 else float(value)


def as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def vector(name: str, values: Any, code: str, count: int | None = None) -> "array[Any]":
    """A private copy, as C ints ("i") or floats ("f"), of a list, an array or a tensor."""
    try:
        copy = array(code, list(as_list(values)))
    except (TypeError, OverflowError) as error:
        kind = "32-bit integers" if code == "i" else "numbers"
        raise TypeError(f"{name} must be a flat sequence of {kind}: {error}") from None
    if count is not None and len(copy) != count:
        raise ValueError(f"{name} has {len(copy)} entries; it must have {count}")
    return copy


def for_each_sequence(name: str, values: Any, batch: int) -> "array[int]":
    values = as_list(values)
    return vector(name, [values] * batch if isinstance(values, int) else values, "i", batch)


def address_of(values: "array[Any] | None") -> int:
    return 0 if values is None else values.buffer_info()[0]


def check_shape(name: str, shape: Shape, wanted: Shape) -> None:
    if shape != wanted:
        raise ValueError(f"{name} has shape {tuple(shape)}; it must have {tuple(wanted)}")


def is_packed(name: str, shape: Shape, counts: "array[int]") -> bool:
    """Whether a ragged batch lies end to end in one row of a tensor, and not padded."""
    rows, tokens = shape[0], shape[2]
    if min(counts, default=0) >= 0:
        if rows == len(counts) and max(counts, default=0) <= tokens:
            return False
        if rows == 1 and sum(counts) == tokens:
            return True
    raise ValueError(
        f"{name} has shape {tuple(shape)}, which does not hold {len(counts)} sequences of "
        f"{counts.tolist()} tokens, either padded or packed into a batch of 1"
    )


class Arguments:
    """Keeps alive whatever the fields that it has made point to."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.kept: list[Any] = []

    def keep(self, values: "array[Any]") -> int:
        self.kept.append(values)
        return address_of(values)

    def tensor(self, name: str, x: Any, counts: "array[int] | None" = None) -> tuple[Shape, Fields]:
        """The shape and the wh_tensor of a [batch, heads, tokens, dim] array."""
        x, address, kind, shape, strides = self.arrays.borrow(name, x)
        self.kept.append(x)
        if len(shape) != 4 or not shape[1] or not shape[3] or shape[0] | shape[2] > INT_MAX:
            raise ValueError(
                f"{name} has shape {tuple(shape)}; it must be [batch, heads, tokens, dim], with "
                "heads and dim above 0 and fewer than 2^31 tokens"
            )
        batch, head, token, _ = strides
        batch = 0 if counts is not None and is_packed(name, shape, counts) else batch or BROADCAST
        return shape, (address, kind, batch, token or BROADCAST, head or BROADCAST)

    def mask(self, x: Any, scores: Shape, is_tail: bool) -> Fields:
        """The wh_mask of an array that broadcasts to the scores' [batch, heads, queries, keys]."""
        x, address, kind, given, strides = self.arrays.borrow("mask", x)
        shape = (1,) * (4 - len(given)) + tuple(given)
        width = shape[-1] if is_tail else scores[3]
        wanted = (*scores[:3], width)
        if len(shape) > 4 or any(n != 1 and n != m for n, m in zip(shape, wanted, strict=True)):
            raise ValueError(
                f"mask has shape {tuple(given)}, which does not broadcast to "
                f"[batch, heads, queries, keys] = {wanted}"
            )
        if not width:
            return NO_MASK
        if shape[3] != width:
            wide = self.arrays.broadcast(x, (*shape[:3], width))
            x, address, kind, _, strides = self.arrays.borrow("mask", wide)
        self.kept.append(x)
        batch, head, query, _ = (0,) * (4 - len(strides)) + strides
        return (
            address,
            kind,
            integer("the mask's width", width) if is_tail else 0,
            batch if shape[0] > 1 else 0,
            head if shape[1] > 1 else 0,
            query if shape[2] > 1 and query else BROADCAST,
        )
