"""vLLM's attention back end for MLA.

vLLM's layer gives a batch's first tokens to forward_mqa, with the key projection absorbed into
their queries, and the rest to forward_mha. Here forward_mha takes only new prompts, whose latents
are expanded to narrower heads. Whatever reads the cache reads its latents in place.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl

from writehead._attention import attention
from writehead.vllm._backend import Backend, Builder, PagedLayer
from writehead.vllm._paged import Batch, Layer, runs_of, split_new_prompts


class MlaBackend(Backend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type:
        return MlaBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


@dataclass
class MlaMetadata:
    """All but prompt_lengths have the names that vLLM's layer reads."""

    decode: Batch  # the sequences for forward_mqa
    prompt_lengths: list[int]  # those for forward_mha
    num_decodes: int
    num_prefills: int
    num_decode_tokens: int
    num_actual_tokens: int


class MlaBuilder(Builder):
    reorder_batch_threshold = 1  # vLLM then puts new prompts last.

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        starts, lengths = (
            common.query_start_loc.numpy()[: count + 1],
            common.seq_lens.numpy()[:count],
        )
        first = split_new_prompts(starts, lengths) if common.causal is True else count
        batch, prompts = self.batch_of(common, first), lengths[first:].tolist()
        return MlaMetadata(batch, prompts, first, len(prompts), batch.tokens, int(starts[-1]))


class MlaImpl(PagedLayer, MLAAttentionImpl):
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        sliding_window: int | None,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        kv_b_proj: Any,
        **others: Any,
    ) -> None:
        unsupported = "alibi_slopes", "logits_soft_cap", "kv_sharing_target_layer_name", "sinks"
        if given := [name for name in unsupported if others.get(name) is not None]:
            raise NotImplementedError(f"writehead does not support MLA with {', '.join(given)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, 1, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.qk_nope_head_dim, self.kv_b_proj = qk_nope_head_dim, kv_b_proj
        sizes = num_heads, 1, head_size, kv_lora_rank
        self.layer = Layer(*sizes, self.scale, sliding_window or 0, latent=True)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,  # [tokens, kv_lora_rank]
        k_pe: Tensor,  # [tokens, 1, qk_rope_head_dim]
        kv_cache: Tensor,
        slot_mapping: Tensor,
        *fp8_settings: Any,
    ) -> None:
        if kv_cache.numel():  # It is empty while vLLM compiles, or measures its memory.
            latents = torch.cat([kv_c_normed.unsqueeze(1), k_pe], -1)
            self.pages_in(kv_cache).write(runs_of(slot_mapping), latents)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MlaMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        out = q.new_empty(len(q), self.num_heads, self.layer.value_dim)
        attn_metadata.decode.attend(self.pages_in(kv_c_and_k_pe_cache), q, out)
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MlaMetadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        expanded = self.kv_b_proj(kv_c_normed)[0].view(len(q), self.num_heads, -1)
        k_nope, v = expanded.tensor_split([self.qk_nope_head_dim], -1)
        k = torch.cat([k_nope, k_pe.expand(-1, self.num_heads, -1)], -1)
        out = attention(
            q.transpose(0, 1)[None],
            k.transpose(0, 1)[None],
            v.transpose(0, 1)[None],
            query_counts=attn_metadata.prompt_lengths,
            key_counts=attn_metadata.prompt_lengths,
            causal=True,
            window=self.layer.window or None,
            scale=self.scale,
        )
        output.view(v.shape).copy_(out[0].transpose(0, 1))
