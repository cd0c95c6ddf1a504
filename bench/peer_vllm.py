"""vLLM's CPU attention operators, from the library that registers them with PyTorch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.cases import Case
from bench.command import BenchError
from bench.contenders import Library, Variant, Workload, package_version
from bench.data import make_inputs
from bench.peer_pytorch import DTYPES, as_tensor, replicate_tensor

BLOCK, LATENT_BLOCK = 128, 16  # tokens: vLLM's default on a CPU, and the only size of its MLA
NO_WINDOW = -1


def block_table(case: Case, block: int) -> tuple[Any, Any]:
    """Each sequence's blocks, which follow each other in memory, and its length."""
    import torch

    blocks = torch.arange(case.batch * case.tokens // block, dtype=torch.int32)
    return blocks.view(case.batch, -1), torch.full([case.batch], case.tokens, dtype=torch.int32)


def workload_of(case: Case, operator: Any, calls: list[tuple[Any, ...]], out: Any) -> Workload:
    def run() -> None:
        for arguments in calls:
            operator(*arguments)

    shape = (case.batch, case.queries, case.heads, case.value_dim)
    return Workload(run, lambda: np.asarray(out.float().view(shape)))


def latent_workload(case: Case, type_name: str) -> Workload:
    import torch

    inputs = make_inputs(case)
    q = as_tensor(inputs.q, type_name)[:, 0]
    out = q.new_zeros(case.batch, case.heads, case.value_dim)
    rest = case.head_dim**-0.5, *block_table(case, LATENT_BLOCK)
    calls = [
        (out, q, cache.view(-1, LATENT_BLOCK, case.head_dim), *rest)
        for cache in replicate_tensor(case, as_tensor(inputs.k, type_name))
    ]
    return workload_of(case, torch.ops._C.mla_decode_kvcache.default, calls, out)


def paged_workload(case: Case, type_name: str) -> Workload:
    import torch

    operators, inputs = torch.ops._C, make_inputs(case)
    wide, stored = (type_name, "auto") if type_name in DTYPES else ("bf16", type_name)
    q = as_tensor(inputs.q, wide).flatten(0, 1)
    k, v = (as_tensor(block, wide).transpose(0, 1) for block in (inputs.k, inputs.v))
    has_amx = (
        torch.cpu._is_amx_tile_supported() and torch.backends.cpu.get_cpu_capability() != "AVX2"
    )
    isa = "amx" if has_amx and wide == "bf16" else "vec"

    # As in the engine, a block holds each head's keys and then its values.
    shape = (case.tokens // BLOCK, case.kv_heads, 2 * BLOCK, case.head_dim)
    sequence = torch.zeros(shape, dtype=q.dtype if stored == "auto" else torch.uint8)
    slots = torch.arange(case.tokens)
    operators.cpu_attn_reshape_and_cache(k, v, *sequence.chunk(2, 2), slots, isa, 1, 1, stored)

    blocks, lengths = block_table(case, BLOCK)
    starts = case.queries * torch.arange(case.batch + 1, dtype=torch.int32)
    sizes = case.batch, case.heads, case.kv_heads, case.head_dim
    causal = split_keys = True
    plan = operators.get_scheduler_metadata(
        *sizes, lengths, q.dtype, starts, causal, NO_WINDOW, isa, split_keys, None, stored
    )
    out = torch.zeros_like(q)
    rest = out, starts, lengths, case.head_dim**-0.5, causal, None, NO_WINDOW, blocks, 0, plan
    calls = [
        (q, *cache.flatten(0, 1).chunk(2, 2), *rest, None, None, 1, 1, stored)
        for cache in replicate_tensor(case, sequence)
    ]
    return workload_of(case, operators.cpu_attention_with_kv_cache.default, calls, out)


@dataclass
class Vllm(Library):
    library: Path  # such as vllm/_C.abi3.so

    def load(self) -> None:
        package_version(self.name, "torch")
        import torch

        try:
            torch.ops.load_library(self.library)  # type: ignore[no-untyped-call]
        except OSError as error:
            raise BenchError(f"cannot load {self.library}: {error.__cause__ or error}") from None
        if not hasattr(torch.ops._C, "cpu_attention_with_kv_cache"):
            raise BenchError(f"{self.library} has no CPU attention; give a CPU build of vLLM")

    def version(self) -> str:
        self.load()
        file = self.library.with_name("_version.py")
        found = file.is_file() and re.search(r"__version__ = version = '(.+)'", file.read_text())
        return found[1] if found else "unknown"

    def variants(self, case: Case, threads: int) -> list[Variant]:
        return [
            v for v in super().variants(case, threads) if v["type"] in DTYPES or not case.latent
        ]

    def prepare(self, case: Case, variant: Variant, threads: int) -> Workload:
        import torch

        self.load()
        torch.set_num_threads(threads)
        return (latent_workload if case.latent else paged_workload)(case, variant["type"])
