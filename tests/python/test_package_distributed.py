"""Keys sharded across gloo ranks on loopback. Run as a script, this file is those ranks."""

import datetime
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo  # A dispatch mode would import it in each rank.
import torch.distributed as dist
from attention_oracle import assert_attention, random_qkv
from torch.utils._python_dispatch import TorchDispatchMode

import writehead
import writehead.distributed

OPTIONS = {"causal": True, "window": 120, "alibi_slopes": [0.01] * 6, "sinks": [1.0] * 6}


class Collectives(TorchDispatchMode):
    """Records the bytes of the tensors that each collective is given."""

    def __init__(self):
        super().__init__()
        self.bytes = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "c10d":
            leaves = torch.utils._pytree.tree_leaves(arguments)
            self.bytes.append(sum(x.nbytes for x in leaves if isinstance(x, torch.Tensor)))
        return function(*arguments, **keywords or {})


def check_prefill(group, cuts):
    q, k, v = random_qkv(queries=200, keys=200)
    begin, end = cuts[dist.get_rank(group) :][:2]
    own = k[:, :, begin:end], v[:, :, begin:end]
    positions = {"query_offsets": 0, "key_offsets": [begin] * 2, "group": group}
    result = writehead.distributed.attention(q, *own, return_lse=True, **positions, **OPTIONS)
    assert_attention(result, q, k, v, **OPTIONS)
    everyones = [torch.empty_like(result[0]) for _ in cuts[1:]]
    dist.all_gather(everyones, result[0], group)
    assert all(torch.equal(other, result[0]) for other in everyones)
    assert writehead.distributed.attention(q.half(), *own, group=group).dtype == torch.float16
    with pytest.raises(ValueError, match="need query_offsets and key_offsets"):
        writehead.distributed.attention(q, *own, causal=True, group=group)


def check_decode(group, cuts):
    """The last rank takes the new tokens, so the context grows from 201 keys to 900."""
    q, k, v = random_qkv(queries=1, keys=900)
    rank, ranks = dist.get_rank(group), len(cuts) - 1
    cache = writehead.KVCache(2, 16, batch=2)
    if cuts[rank] < cuts[rank + 1]:
        cache.append(k[:, :, cuts[rank] : cuts[rank + 1]], v[:, :, cuts[rank] : cuts[rank + 1]])
    for before, length in itertools.pairwise([200, 201, 900]):
        if rank == ranks - 1:
            cache.append(k[:, :, before:length], v[:, :, before:length])
        positions = {"query_offsets": length - 1, "key_offsets": cuts[rank], "group": group}
        with Collectives() as sent:
            out = writehead.distributed.attend(q, cache, **positions, **OPTIONS)
        assert_attention(out, q, k[:, :, :length], v[:, :, :length], **OPTIONS)
        assert sent.bytes == [(1 + ranks) * 2 * 6 * (16 + 1) * 4]


def run_rank(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=3, rank=rank)
    pair = dist.new_group([1, 2], timeout)
    for group, cuts in (None, [0, 90, 90, 200]), (pair, [0, 0, 200]), (pair, [0, 130, 200]):
        if rank or group is None:
            check_prefill(group, cuts)
            check_decode(group, cuts)
    dist.barrier()
    dist.destroy_process_group()


def test_two_and_three_ranks_with_an_empty_one_give_attention_over_all_the_keys(tmp_path):
    package = Path(writehead.__file__).parents[1]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(package)}
    subprocess.run([sys.executable, __file__, tmp_path], env=environment, check=True, timeout=120)


if __name__ == "__main__":  # The ranks are forked, so that PyTorch is imported once.
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), 3, start_method="fork")
