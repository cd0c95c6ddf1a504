"""Importing this gives transformers attn_implementation="writehead", and a cache in our pages."""

from transformers import AttentionInterface, AttentionMaskInterface

from writehead.transformers._attention import NAME, attention_forward, make_mask
from writehead.transformers._cache import PagedCache

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)

__all__ = ["PagedCache"]
