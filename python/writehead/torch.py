"""For PyTorch: our kernels behind its attention, a drop-in for that, and a trainable layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import writehead._operators  # noqa: F401 - A saved torch.export program needs them registered.
from writehead._abi import MAX_HEADS
from writehead._attention import Integers, attention
from writehead._cache import KVCache
from writehead._sdpa import Registration
from writehead._tensors import TORCH, is_recording

__all__ = ["MultiQueryAttention", "activate", "scaled_dot_product_attention"]


def activate() -> None:
    """Puts our kernels behind torch.nn.functional.scaled_dot_product_attention on the CPU.

    They become the process's flash attention implementation, named "writehead", until
    torch.nn.attention.restore_flash_attention_impl(). What they do not take stays with PyTorch.
    """
    nn.attention.register_flash_attention_impl("writehead", register_fn=Registration)
    nn.attention.activate_flash_attention_impl("writehead")


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional's, in which is_causal puts the first query on the first key.

    It refuses dropout, a mask that requires grad, float64, and on a GPU what its kernels lack.
    """
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but writehead has no dropout")
    offset = None  # With equal lengths that is the same as 0, and quicker.
    if is_causal and (is_recording() or query.shape[-2:-1] != key.shape[-2:-1]):
        offset = 0
    if type(attn_mask).__name__ == "CausalBias":  # It stands for a mask, and does not hold one.
        if is_causal:
            raise ValueError("is_causal cannot be combined with a CausalBias")
        bias: Any = attn_mask
        attn_mask, is_causal, offset = None, True, 0 if bias.variant.name == "UPPER_LEFT" else None

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return attention(q, k, v, mask=mask, causal=is_causal, query_offsets=offset, scale=scale)

    if _fits(query, key, value, enable_gqa):
        return attend(query, key, value, attn_mask)
    if query.ndim == 3 and (attn_mask is None or attn_mask.ndim <= 3):
        q, k, v = query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0)
        if _fits(q, k, v, enable_gqa):  # This is common, and much quicker than _to_4d.
            return attend(q, k, v, attn_mask).squeeze(0)
    leading, q, k, v, mask = _to_4d(query, key, value, attn_mask, enable_gqa)
    out = attend(q, k, v, mask)
    return out.reshape(*leading, *out.shape[-2:])


def _fits(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether attention can take them as they are."""
    q, k, v = query.shape, key.shape, value.shape
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and 0 < q[1] <= MAX_HEADS
        and (enable_gqa or k[1] == 1 or k[1] == q[1])
    )


def _to_4d(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[list[int], Tensor, Tensor, Tensor, Tensor | None]:
    """The result's leading sizes, and the arguments with those broadcast and folded into two."""
    inputs = [query, key, value]
    if min(x.ndim for x in inputs) < (3 if enable_gqa else 2):
        raise ValueError("query, key and value need 2 dimensions or more, and 3 with enable_gqa")
    shapes = [(*x.shape[:-3], 1) if enable_gqa else x.shape[:-2] for x in (key, value)]
    try:
        leading = list(torch.broadcast_shapes(query.shape[:-2], *shapes))  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        hint = "" if enable_gqa else " (fewer KV heads need enable_gqa=True)"
        raise ValueError(f"query, key and value do not broadcast{hint}: {error}") from None
    if mask is not None and mask.ndim > len(leading) + 2:
        raise ValueError(f"attn_mask has {mask.ndim} dimensions, more than the result has")
    if leading and (enable_gqa or 0 < leading[-1] <= MAX_HEADS):
        batch, heads = leading[:-1], leading[-1]
    else:  # The last leading size cannot be a count of heads, so it joins the batch.
        batch, heads = leading, 1
        inputs = [x.unsqueeze(-3) for x in inputs]
        mask = mask.unsqueeze(-3) if mask is not None and mask.ndim >= 2 else mask
    query, key, value = (_fold_batch(x, batch) for x in inputs)
    kv_heads = math.lcm(key.shape[1], value.shape[1])
    key, value = _with_heads(key, kv_heads), _with_heads(value, kv_heads)
    mask = None if mask is None else _fold_batch(mask, batch)
    return leading, query.expand(-1, heads, -1, -1), key, value, mask


def _fold_batch(x: Tensor, batch: list[int]) -> Tensor:
    last = (1, 1, 1, *x.shape)[-3:]
    return x.expand(*batch, *last).reshape(math.prod(batch), *last)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[1] in (1, heads):
        return x.expand(-1, heads, -1, -1)
    return x.repeat_interleave(heads // max(x.shape[1], 1), 1)


class MultiQueryAttention(nn.Module):
    """Self-attention whose num_q_heads query heads share kv_heads keys and values.

    kv_heads = 1 is MQA, num_q_heads is MHA, and any divisor between them is GQA. Its parameters
    are those of the Linear layers W_q, W_k, W_v and W_o.
    """

    def __init__(
        self,
        num_q_heads: int,
        d_model: int,
        kv_heads: int = 1,
        *,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if min(num_q_heads, d_model) < 1 or d_model % num_q_heads:
            raise ValueError(f"num_q_heads is {num_q_heads}; it must divide d_model, {d_model}")
        if kv_heads < 1 or num_q_heads % kv_heads:
            raise ValueError(f"kv_heads is {kv_heads}; it must divide num_q_heads, {num_q_heads}")
        self.num_q_heads, self.d_model, self.kv_heads = num_q_heads, d_model, kv_heads
        self.d_k = d_model // num_q_heads
        self.W_q = nn.Linear(d_model, d_model, bias, device, dtype)
        self.W_k = nn.Linear(d_model, kv_heads * self.d_k, bias, device, dtype)
        self.W_v = nn.Linear(d_model, kv_heads * self.d_k, bias, device, dtype)
        self.W_o = nn.Linear(d_model, d_model, bias, device, dtype)

    def new_cache(self, **settings: Any) -> KVCache:
        """A KVCache of this layer's shape, and by default of its weights' type and device."""
        settings.setdefault("dtype", self.W_k.weight.dtype)
        settings.setdefault("device", self.W_k.weight.device)
        return KVCache(self.kv_heads, self.d_k, **settings)

    def forward(
        self,
        x: Tensor,
        *,
        causal: bool | None = None,
        cache: KVCache | None = None,
        layer: int = 0,
        counts: Integers | None = None,
        return_lse: bool = False,
        out_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> Any:
        """Maps [batch, tokens, d_model] to the same.

        Args:
            causal: by default, only with a cache.
            cache: gains x's keys and values in `layer`. There are no gradients through it.
            counts: [batch] lengths, if x is padded on the right.
            return_lse: also return the attention's log-sum-exp, [batch, num_q_heads, tokens].
            out_dtype: of the result.
            options: others of writehead.attention, such as mask and window.
        """
        if x.ndim != 3:
            raise ValueError(f"x has shape {tuple(x.shape)}; it must be [batch, tokens, d_model]")
        if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
            raise TypeError(f"out_dtype is {out_dtype!r}; it must be a torch.dtype")
        q = self.W_q(x).unflatten(2, (self.num_q_heads, self.d_k)).transpose(1, 2)
        k = self.W_k(x).unflatten(2, (self.kv_heads, self.d_k)).transpose(1, 2)
        v = self.W_v(x).unflatten(2, (self.kv_heads, self.d_k)).transpose(1, 2)
        options["causal"] = cache is not None if causal is None else causal
        options["return_lse"] = return_lse
        options.setdefault("query_counts", counts)
        if cache is None:
            options.setdefault("key_counts", counts)
            result = attention(q, k, v, **options)
        else:
            counts = options.pop("key_counts", counts)
            result = TORCH.run(
                "attention through a KVCache",
                lambda: _step(cache, layer, q, k, v, counts, options),
                (q, k, v),
            )
        out = self.W_o((result[0] if return_lse else result).transpose(1, 2).flatten(2))
        out = out if out_dtype is None else out.to(dtype=out_dtype)
        return (out, result[1]) if return_lse else out

    def extra_repr(self) -> str:
        return f"num_q_heads={self.num_q_heads}, d_model={self.d_model}, kv_heads={self.kv_heads}"


def _step(
    cache: KVCache, layer: int, q: Tensor, k: Tensor, v: Tensor, counts: Any, options: Any
) -> Any:
    """Appends and attends. If either fails, every layer goes back to before the step."""
    before = cache.lengths
    try:
        cache.append(k, v, layer=layer, counts=counts, threads=options.get("threads"))
        return cache.attend(q, layer=layer, **options)
    except BaseException:
        cache.truncate(before or 0)
        raise
