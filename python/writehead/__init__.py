"""Attention with shared keys and values, on NumPy arrays and PyTorch tensors.

Importing this package does not import PyTorch. writehead.torch, writehead.distributed and
writehead.transformers do.
"""

from writehead._abi import CacheFullError, isa, version
from writehead._attention import attention
from writehead._cache import CacheUsage, KeysRead, KVCache
from writehead._merge import merge
from writehead._selection import Selection

__version__ = version()
__all__ = [
    "CacheFullError",
    "CacheUsage",
    "KVCache",
    "KeysRead",
    "Selection",
    "attention",
    "isa",
    "merge",
]
