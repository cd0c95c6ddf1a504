"""Importing this gives transformers attn_implementation="writehead", and a cache in our pages."""

from transformers import AttentionInterface, AttentionMaskInterface

from writehead.transformers._attention import attention_forward
from writehead.transformers._cache import PagedCache
from writehead.transformers._mask import make_mask
from writehead.transformers._refusals import NAME, install_refusals

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
install_refusals()

__all__ = ["PagedCache"]
