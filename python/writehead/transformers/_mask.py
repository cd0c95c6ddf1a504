"""The mask that a model gets: eager attention's, which is written out only if the model reads it.

Models slice, extend and add to their masks, and only eager's float mask means the same to all of
them. Most just hand it to the attention function, which needs only booleans, or no mask at all.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import eager_mask, sdpa_mask

from writehead._tensors import DIRECT, choose_route, is_recording
from writehead.transformers._refusals import needs_its_own_attention, refuse

MIN_KEYS_TO_SKIP = 256  # With fewer, rewriting a mask costs more than it saves.
_ATTRIBUTES = "shape", "ndim", "dtype", "device", "requires_grad"
_READS_NO_VALUES = [Tensor.size, Tensor.dim, Tensor.is_floating_point]
_READS_NO_VALUES += [getattr(Tensor, name).__get__ for name in _ATTRIBUTES]


class LazyMask(Tensor):
    """Behaves as a [batch, 1, queries, keys] mask that adds 0 or the lowest finite number."""

    # Booleans. None is causal: the first query stands on the first key, or a lone one sees all.
    visible: Tensor | None
    is_empty: Tensor | None  # [batch, 1, queries, 1]: the rows that show no key, if there are any
    written: Tensor | None  # Once this exists it is the mask, as the model may have edited it.

    def write(self) -> Tensor:
        if self.written is None:
            visible, (_, _, queries, keys) = self.visible, self.shape
            if visible is None:
                visible = torch.ones(queries, keys, dtype=torch.bool, device=self.device)
                visible = visible.tril() if queries > 1 else visible
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.written = zeros.masked_fill(~visible, torch.finfo(self.dtype).min)
        return self.written

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _READS_NO_VALUES:
                return func(*args, **kwargs)
            # accelerate moves each layer's arguments, mostly to where they already are.
            if func is Tensor.to and func(*args, **kwargs) is args[0]:
                return args[0]
        args, kwargs = tree_map_only(cls, cls.write, (args, kwargs))
        return func(*args, **kwargs)


def make_mask(*, config: Any = None, **options: Any) -> Tensor | None:
    """The function that transformers calls for a mask. None, as under eager, shows every key."""
    if needs_its_own_attention(type(config).__module__):
        refuse(config.model_type)
    # Early releases give cache_position in place of q_length and device.
    device = (
        options["cache_position"].device if "cache_position" in options else options.get("device")
    )
    # Code that reads a tensor's memory behind PyTorch's back gets NaN, and not a wrong mask.
    blank = torch.full((), math.nan, dtype=options.get("dtype"), device=device)
    is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced or type(blank) is not Tensor:  # It is a fake tensor under torch.export.
        return eager_mask(**options)
    visible, is_empty = sdpa_mask(**options), None
    if visible is None and options.get("allow_is_bidirectional_skip"):
        return None
    shape: tuple[int, ...]
    if visible is None:
        queries = options["q_length"] if "q_length" in options else len(options["cache_position"])
        shape = options["batch_size"], 1, queries, options["kv_length"]
    else:
        shape, is_empty = visible.shape, ~visible.any(-1, keepdim=True)
        if choose_route([is_empty]) == DIRECT and not is_empty.any():
            is_empty = None
    mask = blank.expand(shape).as_subclass(LazyMask)
    mask.visible, mask.is_empty, mask.written = visible, is_empty, None
    return mask


def for_kernels(mask: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The cheapest form of a mask, which is None for a causal one, and its is_empty."""
    if isinstance(mask, LazyMask):
        if mask.written is None:
            return mask.visible, mask.is_empty
        mask = mask.written
    return _skippable(mask), None


def written_if_padded(mask: Tensor | None) -> Tensor | None:
    return mask.write() if isinstance(mask, LazyMask) and mask.is_empty is not None else mask


def _skippable(mask: Tensor | None) -> Tensor | None:
    """transformers' own float masks hide with the lowest finite number, but the kernels skip only
    tiles of -inf. A row that holds nothing else stays, since it gives the mean of the values."""
    if mask is None or not mask.is_floating_point():
        return mask
    if not is_recording() and mask.shape[-1] < MIN_KEYS_TO_SKIP:
        return mask
    lowest = torch.finfo(mask.dtype).min
    shows_a_key = mask.amax(-1, keepdim=True) > lowest / 2
    return torch.where(shows_a_key, torch.threshold(mask, lowest, -math.inf), mask)
