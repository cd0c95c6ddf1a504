"""Importing this gives transformers attn_implementation="writehead", and a cache in our pages."""

from transformers import AttentionInterface, AttentionMaskInterface

from writehead.transformers._attention import attention_forward, make_mask
from writehead.transformers._cache import PagedCache
from writehead.transformers._unfit import NAME, refuse_in_class_tables

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
refuse_in_class_tables()

__all__ = ["PagedCache"]
