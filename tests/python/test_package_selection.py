"""Selections and sparse decoding, through the package."""

import numpy as np
import pytest
import torch
from attention_oracle import reference
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import writehead
from writehead import KVCache, Selection


def inputs(batch=2, heads=4, queries=5, keys=300, dim=32):
    torch.manual_seed(0)
    return torch.randn(batch, heads, queries, dim), *torch.randn(2, batch, 2, keys, dim)


def assert_equals_masked(out, q, k, v, mask, **options):
    want = reference(q.double(), k.double(), v.double(), mask=mask, **options)[0]
    torch.testing.assert_close(out.double(), want, rtol=0, atol=1e-5)


@pytest.mark.parametrize("lists", [(2, 2, 3), (2, 4, 3), (1, 2, 1), (2, 1, 3), (3,), ()])
@pytest.mark.parametrize("key_block", [1, 64])
def test_a_selection_equals_its_mask_on_tensors_arrays_and_a_cache(lists, key_block):
    q, k, v = inputs()
    blocks = -(-300 // key_block)
    indices = torch.rand(*lists, blocks).argsort()[..., : blocks // 2 + 1]
    indices[..., 1] = -1
    whole = indices[(None,) * (4 - indices.ndim)]
    mask = (whole[..., None] == torch.arange(300) // key_block).any(3)
    mask = mask.repeat_interleave(4 // mask.shape[1], 1).expand(2, 4, 3, 300)
    selection = Selection(indices, key_block, query_block=2)
    out = writehead.attention(q, k, v, selection=selection, causal=True)
    assert_equals_masked(out, q, k, v, mask.repeat_interleave(2, 2)[:, :, :5], causal=True)
    arrays = writehead.attention(q.numpy(), k.numpy(), v.numpy(), selection=selection, causal=True)
    assert np.array_equal(arrays, out.numpy())
    with KVCache(2, 32) as cache:
        cache.append(k, v)
        assert torch.equal(cache.attend(q, selection=selection, causal=True), out)
        assert 0 < cache.keys_read.share < 0.6


def test_indices_alone_are_single_keys_and_equal_lists_may_be_given_for_every_head():
    q, k, v = inputs()
    indices = torch.rand(2, 2, 5, 300).argsort()[..., :9]
    want = writehead.attention(q, k, v, selection=Selection(indices))
    assert torch.equal(writehead.attention(q, k, v, selection=indices.tolist()), want)
    repeated = indices.repeat_interleave(2, 1)
    assert torch.equal(writehead.attention(q, k, v, selection=repeated), want)
    assert not writehead.attention(q, k, v, selection=[]).any()


def striped(b, h, query, key):
    return (query // 64 + key // 64 + h + b) % 3 != 0


def causal_stripes(b, h, query, key):
    return (key <= query) & (query - key < 150) & (key // 64 != 1)


@pytest.mark.parametrize(
    ("mask_mod", "sizes", "options"),
    [(striped, (2, 4), {}), (causal_stripes, (None, None), {"causal": True, "window": 150})],
)
def test_a_block_mask_of_whole_blocks_is_taken(mask_mod, sizes, options):
    q, k, v = inputs(queries=300)
    blocks = create_block_mask(mask_mod, *sizes, 300, 300, "cpu", BLOCK_SIZE=64)
    out = writehead.attention(q, k, v, selection=blocks, **options)
    assert_equals_masked(out, q, k, v, create_mask(mask_mod, 2, 4, 300, 300, "cpu"))


def test_a_block_mask_is_checked_at_each_sequences_own_positions():
    q, k, v = inputs(queries=70)

    def window_from(*offsets):
        def shown(b, h, query, key):
            distance = torch.tensor(offsets)[b] + query - key
            return (distance >= 0) & (distance < 100)

        sizes = 2, None, 70, 300, "cpu"
        return create_block_mask(shown, *sizes, BLOCK_SIZE=64), create_mask(shown, *sizes)

    blocks, mask = window_from(230, 190)
    options = {"causal": True, "window": 100}
    for ragged in {"key_counts": [300, 260]}, {"query_offsets": [230, 190]}:
        out = writehead.attention(q, k, v, selection=blocks, **options, **ragged)
        assert_equals_masked(out, q, k, v, mask)
    with KVCache(2, 32) as cache:
        cache.append(k, v, counts=[300, 260])
        assert_equals_masked(cache.attend(q, selection=blocks, **options), q, k, v, mask)
        with pytest.raises(ValueError, match="part of a block"):
            cache.attend(q, selection=window_from(230, 230)[0], **options)
        with pytest.raises(ValueError, match="batch"):
            cache.attend(q[:1], selection=[0])


def test_a_block_mask_may_be_made_from_lists():
    q, k, v = inputs(queries=256, keys=256)
    counts, lists = torch.tensor([[[1, 2]]]), torch.tensor([[[[1, 0], [1, 0]]]])
    out = writehead.attention(
        q, k, v, selection=BlockMask.from_kv_blocks(counts.int(), lists.int())
    )
    places = torch.arange(256)
    assert_equals_masked(out, q, k, v, (places[:, None] >= 128) | (places >= 128))


def test_what_a_selection_cannot_be_is_refused_by_name():
    q, k, v = inputs(queries=300)

    def blocks(mask_mod, keys=300):
        return create_block_mask(mask_mod, None, None, 300, keys, "cpu", BLOCK_SIZE=64)

    for selection, error, words in [
        ([0, 300], ValueError, "key 300 past the keys"),
        (Selection([2, 1, 2], 64), ValueError, "block 2 twice"),
        ([2**32], ValueError, "4294967296"),
        ([0.5], TypeError, "integers"),
        (np.ones(300, bool), TypeError, "integers"),
        (np.zeros((3, 1, 1), int), ValueError, "does not broadcast"),
        (Selection([0], 0), ValueError, "key_block"),
        (blocks(causal_stripes), ValueError, "part of a block"),
        (blocks(lambda b, h, query, key: (key < 299) | (h < 3)), ValueError, "part of a block"),
        (blocks(striped, 256), ValueError, r"for \(300, 256\) queries and keys"),
    ]:
        with pytest.raises(error, match=words):
            writehead.attention(q, k, v, selection=selection)
    with pytest.raises(NotImplementedError, match="selection"):
        writehead.attention(q.requires_grad_(), k, v, selection=[0]).sum().backward()


def test_a_sparse_cache_decodes_from_part_of_its_keys_and_prefills_from_all(tmp_path):
    q, k, v = inputs(batch=1, keys=2048)
    k += 2 * torch.randn(1, 2, 32, 32).repeat_interleave(64, 2)
    cache, plain = KVCache(2, 32, sparse=0.02), KVCache(2, 32)
    cache.append(k, v)
    plain.append(k, v)
    assert torch.equal(cache.attend(q, causal=True), plain.attend(q, causal=True))
    assert cache.keys_read == (0, 0)
    q = 2 * q[:, :, :1]
    out, dense = cache.attend(q), plain.attend(q)
    assert 0 < (out - dense).norm() / dense.norm() < 0.05
    assert cache.keys_read.seen == 4 * 2048 and cache.keys_read.share < 0.5
    assert torch.equal(cache.attend(q, sparse=0), dense)
    assert torch.equal(cache.fork().attend(q), out)
    plain.save(tmp_path / "plain.whkv")
    cache.load(tmp_path / "plain.whkv")
    assert torch.equal(cache.attend(q), out)
    with pytest.raises(ValueError, match="no sketch"):
        plain.attend(q, sparse=0.02)
    with pytest.raises(ValueError, match="not both"):
        cache.attend(q, sparse=0.02, selection=[0])


@pytest.mark.parametrize("share", [1, -0.1, True, float("nan")])
def test_a_share_is_from_0_to_below_1(share):
    with pytest.raises(ValueError, match="sparse is"):
        KVCache(1, 8, sparse=share)
