"""The shapes of attention that are timed, which the program lists."""

from dataclasses import dataclass, fields

from bench.command import BenchError
from bench.program import Program

STANDARD_CASES = 10  # a summary needs all of them


@dataclass(frozen=True)
class Case:
    """Causal attention, in which queries is either 1 or tokens."""

    name: str
    batch: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    queries: int
    tokens: int
    layers: int
    latent: bool = False  # MLA, whose values are the front of its keys


def choose_cases(program: Program, cache_type: str, names: list[str]) -> list[Case]:
    """The named cases or else all, with layers enough for this type to leave the CPU's caches."""
    rows = program.json("bench", "attention", "--list", f"--kv={cache_type}")["cases"]
    known = {row["name"]: Case(**{f.name: row[f.name] for f in fields(Case)}) for row in rows}
    for name in names:
        if name not in known:
            raise BenchError(f"there is no case '{name}'; the cases are {', '.join(known)}")
    return [case for name, case in known.items() if name in names or not names]
