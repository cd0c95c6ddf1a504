"""The binding's GPU path, with CPU tensors for CUDA ones and the host model for the GPU."""

import gpu_checks
import pytest
import torch
from attention_oracle import random_qkv

import writehead
from bench import gpu as gpu_bench
from bench.cases import Case
from writehead import _cache, _gpu, _tensors

CPU = torch.device("cpu")


@pytest.fixture
def on_model(build, monkeypatch):
    library = build / "tests/cuda/libwritehead-cuda-model.so"
    if not library.exists():
        pytest.skip("the host model is built with the C tests")
    monkeypatch.setattr(_gpu, "CUDA_LIBRARY_PATH", library)
    monkeypatch.setattr(_gpu, "current_stream", lambda place: 0)
    monkeypatch.setattr(_tensors, "TORCH", _gpu.GpuArrays(CPU))
    monkeypatch.setattr(_cache, "_device", lambda name: name and _gpu.GpuArrays(CPU).device() or 0)


def test_the_short_checks_pass_on_the_model(on_model):
    gpu_checks.run(gpu_checks.SHORT, CPU)
    gpu_checks.check_shared_prefix(CPU)


def test_what_a_gpu_lacks_is_refused(on_model):
    q, k, v = (x.bfloat16() for x in random_qkv())
    with pytest.raises(NotImplementedError, match="a mask is not implemented on a GPU"):
        writehead.attention(q, k, v, mask=torch.ones(70, dtype=torch.bool))
    with pytest.raises(NotImplementedError, match="merge"):
        writehead.merge([writehead.attention(q, k, v, return_lse=True)])
    with pytest.raises(NotImplementedError, match="no backward pass"):
        writehead.attention(q.requires_grad_(), k, v).sum().backward()
    with pytest.raises(ValueError, match="give max_tokens"):
        writehead.KVCache(2, 16, dtype="bf16", device=CPU)
    with pytest.raises(ValueError, match="not on the cache's device"):
        writehead.KVCache(2, 16).append(k, v)


def test_a_build_without_cuda_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(_gpu, "CUDA_LIBRARY_PATH", tmp_path / "absent.so")
    with pytest.raises(RuntimeError, match="built without CUDA"):
        writehead.KVCache(1, 8, max_tokens=64, device="cuda:0")


def test_a_missing_driver_is_named():
    if not _gpu.CUDA_LIBRARY_PATH.exists() or torch.cuda.is_available():
        pytest.skip("it needs a build with CUDA=1, and no GPU")
    with pytest.raises(RuntimeError, match="no NVIDIA driver|failed to find a GPU"):
        writehead.KVCache(1, 8, max_tokens=64, device="cuda:0")


def test_the_benchmark_compares_with_the_fastest_peer(on_model, monkeypatch):
    seconds = {}

    def time(run):
        run()
        return seconds.setdefault(run, 1e-3 * (1 + len(seconds)))

    monkeypatch.setattr(gpu_bench, "replay_of", lambda run: lambda: None if seconds else run())
    monkeypatch.setattr(gpu_bench, "median_seconds", time)
    result = gpu_bench.measure(Case("tiny", 1, 4, 1, 16, 16, 1, 125, 2), "cpu")
    page = gpu_bench.report({case.name: result for case in gpu_bench.CASES}, 32e6, "NVIDIA H100 X")
    assert "| mla-8k | 500 | 1,000 | 1,500 | 2,000 |" in page
    assert "| 4.00x | 50% |" in page
    assert "| Attention on NVIDIA H100 X, against PyTorch | 4.00x to 4.00x |" in page
