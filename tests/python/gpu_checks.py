"""Checks of the binding on a GPU. They need only PyTorch, so `make check-gpu` runs this file as a
program. test_gpu.py runs the short ones on the host model."""

import itertools
import sys

import torch
from attention_oracle import error, random_qkv, reference

import writehead

# batch, heads, kv_heads, queries, keys, dim, value_dim. Between them they reach every kernel.
SHORT = [
    (2, 6, 2, 1, 1100, 64, 64),
    (1, 71, 1, 1, 70, 64, 64),
    (1, 4, 2, 3, 600, 128, 128),
    (1, 3, 1, 50, 90, 80, 59),
    (1, 2, 1, 2, 70, 256, 256),
    (1, 16, 1, 1, 530, 576, 512),
]
LONG = [
    (1, 32, 1, 1, 20000, 128, 128),
    (1, 4, 2, 1, 300000, 64, 64),
    (1, 8, 2, 2300, 4500, 128, 128),
    (8, 28, 4, 1, 2049, 128, 128),
    (300, 8, 2, 1, 65, 64, 64),
    (4, 8, 2, 1100, 1100, 64, 64),
    (4, 8, 2, 1100, 1100, 128, 128),
    (1, 4, 1, 600, 1500, 192, 128),
    (2, 128, 1, 2, 3000, 576, 512),
]
OPTIONS = [{"causal": True}, {"window": 33, "softcap": 5.0, "query_offsets": 20}]


def inputs(shape, dtype, place):
    """On the CPU, and at `place`. A wide head is a latent."""
    q, k, v = (x.to(dtype) for x in random_qkv(*shape))
    there = [x.to(place) for x in (q, k, v)]
    if shape[5] > 256:
        v, there[2] = k[..., : shape[6]], there[1][..., : shape[6]]
    return (q, k, v), there


def cache_for(shape, dtype, place):
    batch, _, kv_heads, _, keys, dim, value_dim = shape
    settings = {"value_dim": value_dim, "dtype": dtype, "latent": dim > 256, "device": place}
    return writehead.KVCache(kv_heads, dim, max_tokens=2 * batch * (keys + 64), **settings)


def append(cache, k, v):
    cache.append(k, None if k.shape[3] > 256 else v)


def reference_by_head(q, k, v, **options):
    """All heads at once would take a copy of the keys for each, which is gigabytes."""
    group = q.shape[1] // k.shape[1]
    parts = [
        reference(head, k[:, h // group, None], v[:, h // group, None], **options)
        for h, head in enumerate(q.split(1, 1))
    ]
    return [torch.cat(results, 1) for results in zip(*parts, strict=True)]


def check_accuracy(shape, dtype, options, place):
    """Tensors meet the rule, pages give the same bits, and int8 pages meet their own rule."""
    here, (q, k, v) = inputs(shape, dtype, place)
    want, want_lse = reference_by_head(*(x.double() for x in here), **options)
    plain = error(reference_by_head(*here, **options)[0], want)
    out, lse = writehead.attention(q, k, v, return_lse=True, **options)
    assert error(out.cpu(), want) <= 2 * plain, (shape, dtype, options)
    assert error(lse.cpu(), want_lse) <= 1e-5, (shape, dtype, options)
    for stored in dtype, "int8":
        with cache_for(shape, stored, place) as cache:
            append(cache, k[:, :, :37], v[:, :, :37])
            with cache.fork() as fork:
                append(fork, k[:, :, 37:], v[:, :, 37:])
                append(cache, k[:, :, :9] * torch.nan, v[:, :, :9] * torch.nan)
                paged = fork.attend(q, **options)
        assert error(paged.cpu(), want) <= 2e-2, (shape, dtype, options, stored)
        assert stored == "int8" or torch.equal(paged, out), (shape, dtype, options)


def check_identical_bits(shape, place):
    _, (q, k, v) = inputs(shape, torch.bfloat16, place)
    whole = writehead.attention(q, k, v, causal=True)
    last = writehead.attention(q[-1:, :, -1:], k[-1:], v[-1:], causal=True)
    assert torch.equal(last, whole[-1:, :, -1:]), shape


def check_shared_prefix(place):
    """A ragged batch of forks, whose common pages are read once for all."""
    _, (q, k, v) = inputs((3, 8, 2, 1, 2200, 64, 64), torch.bfloat16, place)
    shared, counts = 2100, [100, 0, 7]
    k[1:, :, :shared], v[1:, :, :shared] = k[0, :, :shared], v[0, :, :shared]
    with writehead.KVCache(2, 64, dtype="bf16", max_tokens=4096, device=place) as cache:
        cache.append(k[:1, :, :shared], v[:1, :, :shared])
        cache.select([0, 0, 0])
        cache.append(k[:, :, shared:], v[:, :, shared:], counts=counts)
        want = writehead.attention(q, k, v, key_counts=[shared + count for count in counts])
        assert torch.equal(cache.attend(q), want)


def check_large_batch():
    """More sequences than a grid's second dimension could number, each with one key."""
    _, (q, k, v) = inputs((70000, 1, 1, 1, 1, 8, 8), torch.bfloat16, "cuda")
    assert torch.equal(writehead.attention(q, k, v), v)


def check_calls_in_a_chain():
    """Each call's queries and newest key are the last one's output, which it may not read early."""
    _, (q, k, v) = inputs((2, 8, 8, 1, 3000, 64, 64), torch.bfloat16, "cuda")

    def chain(pause):
        rows = q
        with writehead.KVCache(8, 64, dtype="bf16", max_tokens=8192, device="cuda") as cache:
            cache.append(k, v)
            torch.cuda._sleep(10**7)  # So that the calls are all queued before the first runs.
            for _ in range(20):
                cache.append(rows, rows)
                pause()
                rows = cache.attend(rows, scale=30.0)
                pause()
            return rows.cpu()

    assert torch.equal(chain(lambda: None), chain(torch.cuda.synchronize))


def check_graph_and_stream():
    _, (q, k, v) = inputs(LONG[0], torch.bfloat16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = writehead.attention(q, k, v)
    for _ in range(2):
        q.normal_()
        graph.replay()
        assert torch.equal(out, writehead.attention(q, k, v))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # Work on any other stream would come too early.
        assert torch.equal(writehead.attention(q + 0, k, v), out)


def run(shapes, place):
    kinds = itertools.cycle(itertools.product(OPTIONS, [torch.bfloat16, torch.float16]))
    for shape in shapes:
        for options, dtype in itertools.islice(kinds, 3):
            check_accuracy(shape, dtype, options, place)
        check_identical_bits(shape, place)
        print(shape, "passes", flush=True)


if __name__ == "__main__":
    run(SHORT, "cuda")
    check_shared_prefix("cuda")
    if "--short" not in sys.argv:
        run(LONG, "cuda")
        check_large_batch()
        check_calls_in_a_chain()
        check_graph_and_stream()
    print("The GPU's results are right.")
