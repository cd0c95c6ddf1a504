"""Interleaved rounds, which every comparison is made in."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Entrant = TypeVar("Entrant")
Result = TypeVar("Result")


def interleave(
    entrants: Iterable[Entrant], measure: Callable[[Entrant], Result], rounds: int
) -> dict[Entrant, list[Result]]:
    """Each entrant's results, one from each round."""
    results: dict[Entrant, list[Result]] = {entrant: [] for entrant in entrants}
    order = list(results)
    for _ in range(rounds):
        for entrant in order:
            results[entrant].append(measure(entrant))
        order.reverse()  # so that a drift in the machine's speed favours no one
    return results
