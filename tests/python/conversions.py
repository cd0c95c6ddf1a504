"""Running writehead convert on tiny models, and making models whose right conversion is known."""

import json
import random

import torch
from model_binding import random_ids
from safetensors.torch import load_file
from tiny_models import edit_json, edit_tensors, load_reference, reference_logits

IDS = random_ids(100)


def prose(characters, seed=0):
    """Lines of random words; the tiny models have a token for each byte."""
    words = ["the", "key", "of", "a", "head", "is", "shared", "by", "näh", "値", "and", "so.\n"]
    return " ".join(random.Random(seed).choices(words, k=characters))[:characters]


def convert(program, source, out, kv_heads, *options):
    return program.json("convert", source, out, "--kv-heads", str(kv_heads), *options)


def read_tensors(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def logits_of(folder):
    return reference_logits(load_reference(folder), IDS)


def divergence(expected, actual):
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def orthogonal(heads, dim):
    return torch.linalg.qr(torch.randn(heads, dim, dim)).Q


def pair_rotations(heads, dim):
    """Each rotary pair turns by an angle of its own, which commutes with RoPE."""
    angles = 7 * torch.rand(heads, dim // 2)
    cos, sin = torch.diag_embed(angles.cos()), torch.diag_embed(angles.sin())
    return torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1)


def expand_layer(tensors, names, heads, kv_heads, rope, disguised):
    """Gives each head a copy of its key and value. names are those of Q, K, V and O."""
    dim = len(tensors[names[0] + "weight"]) // heads
    order = torch.randperm(heads) if disguised else torch.arange(heads)
    key_turns = value_turns = torch.eye(dim).expand(heads, dim, dim)
    if disguised:
        key_turns = (pair_rotations if rope else orthogonal)(heads, dim)
        value_turns = orthogonal(heads, dim)

    def rewrite(stored, sources, turns):
        by_head = stored.float().reshape(len(stored) // dim, dim, -1)[sources]
        return (turns @ by_head).reshape(-1, *stored.shape[1:]).to(stored.dtype)

    groups = order // (heads // kv_heads)
    changes = [(order, key_turns), (groups, key_turns), (groups, value_turns)]
    for name, change in zip(names, changes, strict=False):
        for part in {name + "weight", name + "bias"} & tensors.keys():
            tensors[part] = rewrite(tensors[part], *change)
    output = names[3] + "weight"
    tensors[output] = rewrite(tensors[output].T, order, value_turns).T.contiguous()


def expand_to_mha(folder, disguised):
    """Rewrites a GQA model as MHA with the same logits: if disguised, with its heads shuffled, and
    each one rotated."""
    config = json.loads((folder / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    torch.manual_seed(1)

    def expand(tensors):
        for layer in range(config["num_hidden_layers"]):
            names = [f"model.layers.{layer}.self_attn.{letter}_proj." for letter in "qkvo"]
            expand_layer(tensors, names, heads, kv_heads, True, disguised)
        return tensors

    edit_tensors(folder, expand)
    edit_json(folder / "config.json", num_key_value_heads=heads)


def disguise_as_gpt2(folder):
    """Rewrites an MQA gpt_bigcode model as gpt2 with the same logits, each head rotated."""
    config = json.loads((folder / "config.json").read_text())
    heads, hidden = config["n_head"], config["n_embd"]
    torch.manual_seed(1)

    def expand(tensors):
        for layer in range(config["n_layer"]):
            scope = f"transformer.h.{layer}.attn."
            for part in "weight", "bias":
                pieces = tensors[f"{scope}c_attn.{part}"].split([hidden, *[hidden // heads] * 2])
                tensors |= {name + part: piece for name, piece in zip("qkv", pieces, strict=True)}
            expand_layer(tensors, [*"qkv", scope + "c_proj."], heads, 1, False, True)
            tensors["kbias"] += torch.randn(hidden)  # which the softmax cancels
            for part in "weight", "bias":
                tensors[f"{scope}c_attn.{part}"] = torch.cat([tensors.pop(n + part) for n in "qkv"])
        return {name: (t.t() if ".h." in name else t).contiguous() for name, t in tensors.items()}

    edit_tensors(folder, expand)
    edit_json(
        folder / "config.json", remove=["multi_query", "num_key_value_heads"], model_type="gpt2"
    )
