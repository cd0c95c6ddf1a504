"""The ONNX project's node tests of Attention and RotaryEmbedding, through the C interface.

Python only describes the tensors: it neither computes nor copies their values."""

import json
from pathlib import Path

import core_binding as wh
import pytest
import torch
from safetensors.torch import load_file

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "onnx"
if not FOLDER.is_dir():
    pytest.skip(f"the ONNX cases are not in {FOLDER}", allow_module_level=True)
CASES = json.loads((FOLDER / "attributes.json").read_text())


def names_of(operator):
    return [name for name, attributes in CASES.items() if attributes["op"] == operator]


def by_token(x, heads):
    """A [batch][tokens][heads][dim] view of either of ONNX's layouts."""
    return x.transpose(1, 2) if x.dim() == 4 else x.unflatten(2, (heads, -1))


def assert_close(got, want):
    torch.testing.assert_close(got.double(), want.double(), rtol=1e-3, atol=1e-7)


def mask_of(mask, q):
    batch, queries, heads, _ = q.shape
    strides = mask.expand(batch, heads, queries, -1).stride()
    return wh.Mask(
        data=mask,
        type=wh.TYPES[mask.dtype],
        batch_stride=strides[0],
        head_stride=strides[1],
        query_stride=strides[2] or wh.BROADCAST,
    )


def cached(core, *pieces):
    """Sequences that have been given each pair of keys and values in turn."""
    k, v = pieces[0]
    batch, _, heads, dim = k.shape
    shape = wh.KvShape(kv_heads=heads, head_dim=dim, value_dim=v.shape[3], type=wh.TYPES[k.dtype])
    sequences = core.sequences(shape, batch)
    for k, v in pieces:
        new = wh.NewTokens(batch=batch, tokens=k.shape[1], k=wh.tensor_of(k), v=wh.tensor_of(v))
        core.call("wh_cache_append", sequences, 0, new)
    return wh.Kv(sequences=sequences)


def test_every_case_is_there():
    assert (len(names_of("Attention")), len(names_of("RotaryEmbedding"))) == (76, 8)


@pytest.mark.parametrize("name", names_of("Attention"))
def test_attention(engine, name):
    attributes, given = CASES[name], load_file(FOLDER / f"{name}.safetensors")
    y = torch.full_like(given["Y"], torch.nan)
    q, out = (by_token(x, attributes.get("q_num_heads")) for x in (given["Q"], y))
    k, v = (by_token(given[x], attributes.get("kv_num_heads")) for x in "KV")
    past = [given[x].transpose(1, 2) for x in ("past_key", "past_value") if x in given]
    past_length = past[0].shape[1] if past else 0
    if "nonpad_kv_seqlen" in given:  # The queries align with the last key, as by default.
        placing = {"key_counts": given["nonpad_kv_seqlen"].int()}
    else:
        offsets = torch.full([len(q)], past_length, dtype=torch.int32)
        placing = {"keys": past_length + k.shape[1], "query_offsets": offsets}
    desc = wh.AttentionDesc(
        batch=len(q),
        heads=q.shape[2],
        kv_heads=k.shape[2],
        head_dim=q.shape[3],
        value_dim=v.shape[3],
        queries=q.shape[1],
        causal=attributes.get("is_causal", 0),
        scale=attributes.get("scale", 0),
        softcap=attributes.get("softcap", 0),
        **placing,
    )
    extras = wh.Extras(mask=mask_of(given["attn_mask"], q)) if "attn_mask" in given else None
    with wh.Core(engine) as core:
        kv = cached(core, past, (k, v)) if past else wh.Kv(k=wh.tensor_of(k), v=wh.tensor_of(v))
        core.call("wh_attention", desc, wh.tensor_of(q), kv, wh.tensor_of(out), extras)
    assert_close(y, given["Y"])


@pytest.mark.parametrize("name", names_of("RotaryEmbedding"))
def test_rotary_embedding(engine, name):
    attributes, given = CASES[name], load_file(FOLDER / f"{name}.safetensors")
    y = torch.full_like(given["Y"], torch.nan)
    x, out = (by_token(t, attributes.get("num_heads")) for t in (given["X"], y))
    cosines, sines = (given[table].flatten(0, -2) for table in ("cos_cache", "sin_cache"))
    desc = wh.RopeDesc(
        batch=len(x),
        tokens=x.shape[1],
        heads=x.shape[2],
        head_dim=x.shape[3],
        rope=wh.Rope(
            style=wh.ROPE_INTERLEAVED if attributes.get("interleaved") else wh.ROPE_HALF,
            dims=attributes.get("rotary_embedding_dim", 0),
        ),
        tables=wh.RopeTables(cosines=cosines, sines=sines, positions=len(cosines)),
        # Without position_ids, the tables have a row for each token of the batch.
        positions=given.get("position_ids", torch.arange(len(cosines))).int(),
    )
    wh.Core(engine).call("wh_rope_apply", desc, wh.tensor_of(x), wh.tensor_of(out))
    assert_close(y, given["Y"])
