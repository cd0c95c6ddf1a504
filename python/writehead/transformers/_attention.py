"""The two functions that transformers calls for an attn_implementation."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from writehead import attention
from writehead.transformers._latent import LATENTS, attend_to_latents
from writehead.transformers._layer import NewTokens
from writehead.transformers._unfit import needs_its_own_attention, refuse

# Models pass these to kernels that choose keys, and then leave the choice out of the mask.
UNSUPPORTED = ("indices", "block_indices")
LEAST_KEYS_TO_SKIP = 256  # With fewer, rewriting a mask costs more than it saves.


def make_mask(*, config: Any = None, **options: Any) -> Tensor | None:
    """sdpa's mask: booleans, or None where causality alone, from the top left, says the same."""
    if needs_its_own_attention(type(config).__module__):
        refuse(config.model_type)
    return sdpa_mask(**options)


def _skippable(mask: Tensor | None) -> Tensor | None:
    """transformers' own float masks hide with the lowest finite number, but the kernels skip only
    tiles of -inf. A row that holds nothing else stays, since it gives the mean of the values."""
    if mask is None or not mask.is_floating_point() or mask.shape[-1] < LEAST_KEYS_TO_SKIP:
        return mask
    lowest = torch.finfo(mask.dtype).min
    shows_a_key = mask.amax(-1, keepdim=True) > lowest / 2
    return torch.where(shows_a_key, torch.threshold(mask, lowest, -math.inf), mask)


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | NewTokens,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim] tensors, and gives [batch, tokens, heads, dim]."""
    if dropout:
        raise NotImplementedError(
            f"writehead has no attention dropout, and this model's is {dropout}: set it to 0 in "
            "the config, or call model.eval()"
        )
    for name in UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(f"writehead has no sparse attention, which `{name}` asks for")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    mask, sinks = _skippable(attention_mask), sinks if s_aux is None else s_aux
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap}
    if is_causal and mask is None and query.shape[2] > 1:
        options.update(causal=True, query_offsets=0)
    if sinks is not None:
        options["sinks"] = sinks.reshape(-1)
    options["mask"] = mask if position_bias is None else _with_bias(mask, position_bias)
    if isinstance(key, NewTokens):
        out = key.attend(query, options)
    elif LATENTS in others:
        out = attend_to_latents(others[LATENTS], module, query, key, value, options)
    else:
        out = attention(query, key, value, **options)
    return out.transpose(1, 2).contiguous(), None
