"""PyTorch's scaled_dot_product_attention."""

import math
import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bench.cases import Case, Precision
from bench.contenders import Peer, Variant, Workload, combinations, package_version
from bench.data import Array, make_inputs, replicate


class PyTorch(Peer):
    name = "PyTorch"

    # Importing torch takes seconds. A server that has imported it, and run nothing, forks quickly.
    start_method = "forkserver"

    def __init__(self) -> None:
        multiprocessing.set_forkserver_preload(["torch"])

    def version(self) -> str:
        return package_version(self.name, "torch")

    def variants(self, case: Case, precision: Precision) -> list[Variant]:
        groups: tuple[str, ...] = ("enable_gqa",)
        # In prefill, a group as rows would need a full mask, under which no work is skipped.
        if case.queries == 1 and case.heads > case.kv_heads:
            groups += ("group as rows",)
            if case.batch * case.kv_heads == 1:  # one block of rows would keep one thread busy
                groups += ("rows for each thread",)
        return combinations(type=precision.pytorch, groups=groups)

    def prepare(self, case: Case, variant: Variant, threads: int) -> Workload:
        import torch

        torch.set_num_threads(threads)
        q, keys, values = make_tensors(case, variant["type"])
        q, attend = sdpa_form(case, variant, threads, q)
        out = torch.empty(0)

        def run() -> None:
            nonlocal out
            with torch.inference_mode():
                for k, v in zip(keys, values, strict=True):
                    out = attend(q, k, v)

        return Workload(run, lambda: as_rows(case, out))


def make_tensors(case: Case, type_name: str) -> tuple[Any, list[Any], list[Any]]:
    """The queries, and each layer's keys and values, as [batch][heads][tokens][dim]."""
    import torch

    dtype = getattr(torch, type_name)

    def cache(block: Array) -> list[Any]:
        stored = torch.from_numpy(block).to(dtype).view(torch.uint8).numpy()
        return list(torch.from_numpy(replicate(case, stored)).view(dtype))

    inputs = make_inputs(case)
    keys = cache(inputs.k)
    # The fused kernel needs values as wide as the keys, so a latent case passes the keys whole.
    values = keys if case.latent else cache(inputs.v)
    return torch.from_numpy(inputs.q).to(dtype).transpose(1, 2).contiguous(), keys, values


def sdpa_form(case: Case, variant: Variant, threads: int, q: Any) -> tuple[Any, Callable[..., Any]]:
    """The queries in the variant's shape, and the function of them, k and v."""
    from torch.nn.functional import scaled_dot_product_attention

    if variant["groups"] == "group as rows":
        q = q.reshape(case.batch, case.kv_heads, -1, case.head_dim)
    elif variant["groups"] == "rows for each thread":
        q = q.reshape(1, math.gcd(case.heads, threads), -1, case.head_dim)
    grouped = q.shape[1] != case.kv_heads
    return q, partial(scaled_dot_product_attention, is_causal=case.queries > 1, enable_gqa=grouped)


def as_rows(case: Case, out: Any) -> Array:
    heads = out.detach().reshape(case.batch, case.heads, case.queries, -1)
    return np.asarray(heads.transpose(1, 2).float())
