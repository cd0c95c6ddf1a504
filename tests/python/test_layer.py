"""The public layer against transformers' DeepSeek-V3 attention."""

import core_binding as wh
import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

TOKENS, HIDDEN = 150, 96
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def weight_of(linear):
    return wh.Weight(data=linear.weight, bias=linear.bias)


def low_rank_of(linear, norm):
    return wh.LowRank(
        rank=len(norm.weight),
        down=weight_of(linear),
        norm=norm.weight,
        epsilon=norm.variance_epsilon,
    )


def layer_desc_of(module, frequencies):
    config = module.config
    has_bottleneck = config.q_lora_rank is not None
    return wh.LayerDesc(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        head_dim=config.qk_nope_head_dim + config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        q=weight_of(module.q_b_proj if has_bottleneck else module.q_proj),
        o=weight_of(module.o_proj),
        latent=wh.Latent(
            kv=low_rank_of(module.kv_a_proj_with_mqa, module.kv_a_layernorm),
            kv_up=weight_of(module.kv_b_proj),
            q=low_rank_of(module.q_a_proj, module.q_a_layernorm)
            if has_bottleneck
            else wh.LowRank(),
        ),
        rope=wh.Rope(
            style=wh.ROPE_INTERLEAVED if config.rope_interleave else wh.ROPE_HALF,
            dims=config.qk_rope_head_dim,
            frequencies=frequencies,
        ),
        scale=module.scaling,
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"q_lora_rank": 40, "rope_parameters": YARN},
        {"q_lora_rank": None, "attention_bias": True},
        {"q_lora_rank": 40, "attention_bias": True, "rope_interleave": False},
    ],
)
@torch.no_grad()
def test_prefill_and_decode_give_deepseeks_attention(engine, settings):
    config = DeepseekV3Config(
        hidden_size=HIDDEN,
        num_attention_heads=4,
        num_key_value_heads=4,
        kv_lora_rank=72,
        qk_nope_head_dim=24,
        qk_rope_head_dim=16,
        v_head_dim=20,
        max_position_embeddings=2560,
        attn_implementation="eager",
        **settings,
    )
    torch.manual_seed(0)
    module = deepseek.DeepseekV3Attention(config, 0)
    for name, parameter in module.named_parameters():
        parameter.normal_(float("layernorm" in name), 0.15)
    rotary = deepseek.DeepseekV3RotaryEmbedding(config)
    x = torch.randn(1, TOKENS, HIDDEN)
    mask = torch.full([TOKENS, TOKENS], -torch.inf).triu(1)[None, None]
    want = module(x, rotary(x, torch.arange(TOKENS)[None]), mask)[0]

    engine.wh_layer_kv_shape.restype = wh.KvShape
    with wh.Core(engine) as core:
        layer = core.create("layer", layer_desc_of(module, rotary.inv_freq))
        sequences = core.sequences(engine.wh_layer_kv_shape(layer), 1)
        step = core.create("step")
        for chunk in x[0].split([TOKENS - 2, 1, 1]):
            desc = wh.StepDesc(tokens=len(chunk), sequences=sequences, causal=True)
            core.call("wh_step_prepare", step, layer, desc)
            core.call("wh_layer_forward", layer, step, 0, chunk, chunk)
    assert (x - want).norm() < 1e-5 * want.norm()
