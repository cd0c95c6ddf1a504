"""Small random checkpoints saved by transformers, and what transformers makes of a checkpoint."""

import json
import struct

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

END = 256  # Ids below this are bytes, and those above it have no token.
VOCABULARY = 300
CONTEXT = 256

SIZES = {
    "llama": {
        "hidden_size": 96,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
    },
    "gpt2": {"n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": CONTEXT},
}


def save_byte_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def save_model(folder, family="llama", dtype=torch.float32, shard="1GB", **settings):
    """Every parameter is random, norms and biases too, and large enough to show in the logits."""
    common = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END}
    config = AutoConfig.for_model(family, **(common | SIZES[family] | settings))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and name.endswith("weight")
            parameter.normal_(float(is_gain), 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_byte_tokenizer(folder)
    return folder


def edit_json(path, remove=(), **changes):
    content = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in remove
    }
    path.write_text(json.dumps(content | changes))


def edit_tensors(folder, edit):
    """Replaces the dict of tensors by edit(dict)."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors), path, metadata={"format": "pt"})


def misalign(path):
    """Moves every tensor of a safetensors file to an odd address."""
    content = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", content)[0]
    path.write_bytes(struct.pack("<Q", end - 7) + content[8:end] + b" " + content[end:])


def load_reference(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def load_tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@torch.no_grad()
def reference_logits(reference, ids):
    return reference(torch.tensor([ids])).logits[0].float()
