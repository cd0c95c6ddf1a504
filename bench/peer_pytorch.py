"""PyTorch's scaled_dot_product_attention, and the tensors of all that are called through it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.cases import Case
from bench.contenders import (
    Library,
    Variant,
    Workload,
    combinations,
    package_version,
    time_passes,
)
from bench.data import Array, make_inputs, replicate

DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
HOPELESS = 3  # times as slow as the best form


def as_tensor(array: Array, type_name: str) -> Any:
    import torch

    return torch.from_numpy(array).to(getattr(torch, DTYPES[type_name]))


def replicate_tensor(case: Case, block: Any) -> list[Any]:
    """Each layer's [batch] copies of block."""
    import torch

    return list(
        torch.from_numpy(replicate(case, block.view(torch.uint8).numpy())).view(block.dtype)
    )


@functools.lru_cache(maxsize=len(DTYPES))
def make_tensors(case: Case, type_name: str) -> tuple[Any, list[Any], list[Any]]:
    """The queries, and each layer's keys and values, as [batch][heads][tokens][dim]."""
    inputs = make_inputs(case)
    keys = replicate_tensor(case, as_tensor(inputs.k, type_name))
    # The fused kernel needs values as wide as the keys, so a latent case passes the keys whole.
    values = keys if case.latent else replicate_tensor(case, as_tensor(inputs.v, type_name))
    return as_tensor(inputs.q, type_name).transpose(1, 2).contiguous(), keys, values


def tensor_workload(
    case: Case, attend: Callable[..., Any], layers: list[tuple[Any, Any, Any]], backward: bool
) -> Workload:
    """Calls attend on each layer's q, k and v."""
    import torch

    leaves = [[x.detach().requires_grad_(backward) for x in layer] for layer in layers]
    q, _, v = layers[0]
    d_out = torch.rand(*q.shape[:3], v.shape[3]).to(q.dtype) if backward else None
    out = torch.empty(0)

    def run() -> None:
        nonlocal out
        with torch.inference_mode(not backward):
            for inputs in leaves:
                out = attend(*inputs)
                if backward:
                    torch.autograd.grad(out, inputs, d_out)

    def output() -> Array:
        heads = out.detach().reshape(case.batch, case.heads, case.queries, -1)
        return np.asarray(heads.transpose(1, 2).float())

    return Workload(run, output)


@dataclass
class PyTorch(Library):
    backward: bool = False

    def version(self) -> str:
        return package_version(self.name, "torch")

    def variants(self, case: Case, threads: int) -> list[Variant]:
        # In prefill, a group as rows would need a full mask, under which no work is skipped.
        if case.queries > 1 or case.heads == case.kv_heads:
            return combinations(type=self.types, groups=("enable_gqa",))
        groups: tuple[str, ...] = ("enable_gqa", "group as rows")
        if case.batch * case.kv_heads == 1:  # one block of rows would keep one thread busy
            groups += ("rows for each thread",)
        variants = combinations(type=self.types, groups=groups)
        # A poor form takes seconds for a pass, and one layer shows that.
        seconds = [self.layer_seconds(case, variant, threads) for variant in variants]
        limit = max(HOPELESS * min(seconds), self.long_pass / case.layers)
        return [variant for variant, own in zip(variants, seconds, strict=True) if own <= limit]

    def layer_seconds(self, case: Case, variant: Variant, threads: int) -> float:
        run = self.prepare(case, variant, threads, layers=1).run
        return min(time_passes(run, 0)[0] for _ in range(2))

    def prepare(
        self, case: Case, variant: Variant, threads: int, layers: int | None = None
    ) -> Workload:
        import torch

        torch.set_num_threads(threads)
        q, keys, values = make_tensors(case, variant["type"])
        if variant["groups"] == "group as rows":
            q = q.reshape(case.batch, case.kv_heads, -1, case.head_dim)
        elif variant["groups"] == "rows for each thread":
            q = q.reshape(1, math.gcd(case.heads, threads), -1, case.head_dim)
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            is_causal=case.queries > 1,
            enable_gqa=q.shape[1] != case.kv_heads,
        )
        inputs = [(q, k, v) for k, v in zip(keys, values, strict=True)]
        return tensor_workload(case, attend, inputs[:layers], self.backward)
