"""ChatGLM2, ChatGLM3 and GLM-4 in their own layout, which transformers does not hold.

The equations are those of the modeling_chatglm.py that is published with the checkpoints."""

import json

import torch
from safetensors.torch import load_file, save_file
from tiny_models import CONTEXT, END, VOCABULARY, save_byte_tokenizer
from torch.nn import functional

CONFIG = {
    "model_type": "chatglm",
    "num_layers": 2,
    "hidden_size": 96,
    "ffn_hidden_size": 100,
    "kv_channels": 24,
    "num_attention_heads": 6,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "padded_vocab_size": VOCABULARY,
    "seq_length": CONTEXT,
    "layernorm_epsilon": 1e-3,
    "rmsnorm": True,
    "add_bias_linear": False,
    "add_qkv_bias": True,
    "apply_query_key_layer_scaling": True,
    "eos_token_id": END,
}


def head_counts(config):
    heads = config["num_attention_heads"]
    return heads, config["multi_query_group_num"] if config["multi_query_attention"] else heads


def modules(config):
    """Each one's name, the shape of its weight, and whether it has a bias."""
    hidden, width, dim = config["hidden_size"], config["ffn_hidden_size"], config["kv_channels"]
    heads, groups = head_counts(config)
    biased, centered = config["add_bias_linear"], not config["rmsnorm"]
    yield "embedding.word_embeddings", (VOCABULARY, hidden), False
    yield "output_layer", (VOCABULARY, hidden), False
    yield "encoder.final_layernorm", (hidden,), centered
    for layer in range(config["num_layers"]):
        at, fused = f"encoder.layers.{layer}.", ((heads + 2 * groups) * dim, hidden)
        yield at + "input_layernorm", (hidden,), centered
        yield at + "post_attention_layernorm", (hidden,), centered
        yield at + "self_attention.query_key_value", fused, biased or config["add_qkv_bias"]
        yield at + "self_attention.dense", (hidden, heads * dim), biased
        yield at + "mlp.dense_h_to_4h", (2 * width, hidden), biased
        yield at + "mlp.dense_4h_to_h", (hidden, width), biased


def save_chatglm(folder, **settings):
    config = CONFIG | settings
    torch.manual_seed(0)
    tensors = {"transformer.rotary_pos_emb.inv_freq": torch.ones(config["kv_channels"] // 4)}
    for name, shape, biased in modules(config):
        tensors[f"transformer.{name}.weight"] = 0.15 * torch.randn(shape) + (len(shape) == 1)
        if biased:
            tensors[f"transformer.{name}.bias"] = 0.15 * torch.randn(shape[0])
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    save_byte_tokenizer(folder)
    return folder


class ChatGLM:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors")
        self.tensors = {name.removeprefix("transformer."): x for name, x in stored.items()}

    def linear(self, name, x):
        return functional.linear(
            x, self.tensors[name + ".weight"], self.tensors.get(name + ".bias")
        )

    def norm(self, name, x):
        if not self.config["rmsnorm"]:
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + self.config["layernorm_epsilon"]).sqrt()
        return x * self.tensors[name + ".weight"] + self.tensors.get(name + ".bias", 0)

    def rotate(self, x):
        """x is [tokens][heads][dim]. Neighbours in the first half of dim turn together."""
        half = x.shape[-1] // 2
        base = 10000 * self.config.get("rope_ratio", 1)
        speeds = 1 / base ** (torch.arange(0, half, 2) / half)
        angles = torch.arange(len(x))[:, None, None] * speeds
        pairs = torch.complex(x[..., 0:half:2], x[..., 1:half:2]) * torch.exp(1j * angles)
        return torch.cat([torch.view_as_real(pairs).flatten(-2), x[..., half:]], -1)

    def attend(self, name, x):
        heads, groups = head_counts(self.config)
        fused = self.linear(name + ".query_key_value", x).unflatten(1, (heads + 2 * groups, -1))
        if self.config["multi_query_attention"]:
            q, k, v = fused.split([heads, groups, groups], 1)
        else:
            q, k, v = fused[:, 0::3], fused[:, 1::3], fused[:, 2::3]
        q, k, v = (t.transpose(0, 1)[None] for t in (self.rotate(q), self.rotate(k), v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.linear(name + ".dense", mixed[0].transpose(0, 1).flatten(1))

    def logits(self, ids):
        x = self.tensors["embedding.word_embeddings.weight"][ids]
        for layer in range(self.config["num_layers"]):
            at = f"encoder.layers.{layer}."
            x = x + self.attend(at + "self_attention", self.norm(at + "input_layernorm", x))
            normed = self.norm(at + "post_attention_layernorm", x)
            gate, up = self.linear(at + "mlp.dense_h_to_4h", normed).chunk(2, -1)
            x = x + self.linear(at + "mlp.dense_4h_to_h", functional.silu(gate) * up)
        return self.linear("output_layer", self.norm("encoder.final_layernorm", x))
