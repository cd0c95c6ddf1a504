"""Times attention on a CUDA GPU, beside PyTorch's back ends and the card's copy bandwidth."""

import functools
import itertools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import writehead
from bench.cases import Case

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}

# Each decode case has layers enough to keep its keys out of the second-level cache.
CASES = {
    Case("gqa-b64", 64, 32, 8, 128, 128, 1, 4096, 2): "90% of the copy bandwidth",
    Case("gqa-b16", 16, 32, 8, 128, 128, 1, 2048, 4): "",
    Case("mqa-8k", 1, 32, 1, 128, 128, 1, 8192, 64): "2x",
    Case("falcon-b8", 8, 71, 1, 64, 64, 1, 2048, 64): "2x",
    Case("mla-8k", 1, 16, 1, 576, 512, 1, 8192, 32, latent=True): "2x",
    Case("mla-b8", 8, 128, 1, 576, 512, 1, 8192, 4, latent=True): "2x",
    Case("mqa-prefill", 1, 32, 1, 128, 128, 2048, 2048, 1): "0.77x",
    Case("gqa-prefill", 1, 32, 8, 128, 128, 8192, 8192, 1): "0.77x",
}


def median_seconds(run: Callable[[], object]) -> float:
    """The runs are queued back to back, so the GPU does not wait for their launches."""
    event: Any = torch.cuda.Event
    marks = [event(enable_timing=True) for _ in range(21)]
    for mark in marks:
        run()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(float(a.elapsed_time(b)) for a, b in itertools.pairwise(marks)) / 1000


def seconds_of(run: Callable[[], object]) -> float:
    """As a CUDA graph, which leaves Python's share out for everyone."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return median_seconds(graph.replay)


def time_pytorch(case: Case, q: torch.Tensor, layers: list[Any]) -> dict[str, float]:
    """Each back end that takes the case, in the faster of its forms."""
    forms = [q] if case.queries > 1 else [q, q.view(case.batch, case.kv_heads, -1, case.head_dim)]
    times: dict[str, float] = {}

    def run(rows: torch.Tensor) -> None:
        for k, v in layers:
            grouped = rows.shape[1] != case.kv_heads
            scaled_dot_product_attention(rows, k, v, is_causal=case.queries > 1, enable_gqa=grouped)

    for name, backend in BACKENDS.items():
        # The math back end would copy every key for each head, or hold every score.
        for rows in forms[1:] if name == "math" else forms:
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                try:
                    run(rows)
                except RuntimeError:  # It has no kernel for this shape.
                    continue
                seconds = seconds_of(functools.partial(run, rows))
            times[name] = min(seconds, times.get(name, seconds))
    return times


def measure(case: Case, place: str, bandwidth: float) -> list[str]:
    def tensor(heads: int, tokens: int, dim: int) -> torch.Tensor:
        return torch.randn(case.batch, heads, tokens, dim, dtype=torch.bfloat16, device=place)

    def layer() -> tuple[torch.Tensor, torch.Tensor]:
        k = tensor(case.kv_heads, case.tokens, case.head_dim)
        return k, k[..., : case.value_dim] if case.latent else torch.randn_like(k)

    q, layers = (
        tensor(case.heads, case.queries, case.head_dim),
        [layer() for _ in range(case.layers)],
    )
    ours = seconds_of(lambda: [writehead.attention(q, k, v, causal=True) for k, v in layers])
    theirs = time_pytorch(case, q, layers)
    read = sum(k.nbytes + (0 if case.latent else v.nbytes) for k, v in layers)
    times = [ours, *map(theirs.get, BACKENDS)]
    return [
        case.name,
        *("-" if t is None else f"{1e6 * t / case.layers:,.1f}" for t in times),
        f"{min(theirs.values()) / ours:.2f}x" if theirs else "-",
        f"{read / ours / bandwidth:.0%}",
    ]


def main() -> None:
    source = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    # Not in a graph, where the driver may copy by other means.
    bandwidth = 2 * source.nbytes / median_seconds(functools.partial(source.clone().copy_, source))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, bf16")
    print(f"A copy moves {bandwidth / 1e9:,.0f} GB/s, counting reads and writes.")
    print("Microseconds a layer:\n")
    columns = ["case", "writehead", *BACKENDS, "ratio", "of the copy bandwidth", "target"]
    print(f"| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")
    for case, target in CASES.items():
        print(f"| {' | '.join([*measure(case, 'cuda', bandwidth), target])} |", flush=True)


if __name__ == "__main__":
    main()
