"""One layer of a transformers cache, held in pages."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from writehead import KVCache
from writehead._tensors import TORCH

# Early releases of transformers give crop the length to keep, and later ones minus what to remove.
CROP_TAKES_A_LENGTH = "max_length" in inspect.signature(DynamicLayer.crop).parameters


class NewTokens:
    """What a layer's `update` gives the model for both keys and values.

    Pages are not tensors, so this goes through the model unopened, to the attention function. That
    stores the tokens, since only it is told which of them are padding.
    """

    def __init__(
        self, layer: "PagedLayer", keys: Tensor, values: Tensor, undo: Callable[[], None]
    ) -> None:
        self.layer, self._tensors, self._undo = layer, (keys, values), undo
        self.length = layer.length + keys.shape[2]  # the layer's, with these tokens
        self._is_stored = False

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        read = partial(self.layer.attend, query, options)
        return self.store_and_read(options["mask"], read, (query,))

    def store_and_read(
        self, mask: Tensor | None, read: Callable[[], Tensor], inputs: tuple[Tensor, ...]
    ) -> Tensor:
        """They are stored only once, as later layers may read these keys too."""

        def step() -> Tensor:
            try:
                if not self._is_stored:
                    self.layer.append(*self._tensors, mask)
                    self._is_stored = True
                return read()
            except BaseException:
                self._undo()
                raise

        return TORCH.run("a PagedCache", step, inputs + self._tensors)

    def to(self, *arguments: Any, **keywords: Any) -> "NewTokens":
        """Models move their keys to the device and the type that they already have."""
        keys = self._tensors[0]
        return self if keys.to(*arguments, **keywords) is keys else self._refuse()

    @staticmethod
    def _refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            'a PagedCache\'s keys and values can be read only by attn_implementation="writehead". '
            "If the cache's config has that, this model works on them itself, and needs its "
            "default cache"
        )

    __torch_function__ = __getitem__ = __getattr__ = _refuse


def _without_padding(keys: Tensor, mask: Tensor) -> Tensor:
    """A quantised page stores its keys as differences from its first, so an odd padding key there
    would cost them all precision. Each padding key is replaced by its sequence's first real one."""
    batch, heads, tokens, dim = keys.shape
    new = mask[..., -tokens:]
    visible = new if new.dtype == torch.bool else new > torch.finfo(new.dtype).min
    real = visible.any(2).any(1).expand(batch, tokens)
    first = real.int().argmax(1).view(batch, 1, 1, 1).expand(batch, heads, 1, dim)
    return torch.where(real[:, None, :, None], keys, keys.gather(2, first))


class PagedLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """All its sequences have the same length, padding included, as in transformers' own layers."""

    is_croppable = True

    def __init__(
        self, window: int | None, latent_dims: tuple[Any, Any], settings: dict[str, Any]
    ) -> None:
        """If the model gives one head of latent_dims, those are MLA's latent and its rotary key."""
        self.pages: KVCache | None = None
        super().__init__()  # type: ignore[no-untyped-call]
        self.window, self.latent_dims, self.settings = window, latent_dims, settings
        self.is_sliding, self.is_latent = window is not None, False
        self.length = 0

    def _refuse_unless_unused(self, assigned: Any = None) -> None:
        """An unused layer's keys and values are None, as in transformers' own layers."""
        if assigned is not None or self.pages is not None:
            raise NotImplementedError(
                "a PagedCache holds pages, so a layer's keys and values cannot be read or "
                "assigned: use crop to remove its last tokens, or else the default cache"
            )

    keys = values = property(_refuse_unless_unused, _refuse_unless_unused)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        (_, kv_heads, _, head_dim), value_dim = key_states.shape, value_states.shape[3]
        self.is_latent = kv_heads == 1 and (head_dim, value_dim) == self.latent_dims
        if self.is_latent:
            head_dim, value_dim = head_dim + value_dim, head_dim
        settings: dict[str, Any] = self.settings | {
            "dtype": self.settings["dtype"] or key_states.dtype,
            "device": key_states.device,
            "latent": self.is_latent,
            "window": self.window,
        }
        self.pages = KVCache(kv_heads, head_dim, value_dim=value_dim, **settings)
        self.is_initialized = True

    def update(
        self,
        key_states: Tensor,
        value_states: Tensor,
        *args: Any,
        undo: Callable[[], None] = lambda: None,
        **kwargs: Any,
    ) -> Any:
        """undo is called if the tokens cannot be stored or attended to."""
        if self.pages is None:
            self.lazy_initialization(key_states, value_states)
        new = NewTokens(self, key_states, value_states, undo)
        return new, new

    def append(self, keys: Tensor, values: Tensor, mask: Tensor | None) -> None:
        assert self.pages is not None
        if self.is_latent:
            keys = torch.cat([keys, values], 3)
        is_quantised = str(self.settings["dtype"]).endswith(("int8", "int4"))
        if is_quantised and mask is not None and keys.shape[2] > 1:
            keys = _without_padding(keys, mask)
        self.pages.append(keys, None if self.is_latent else values)
        self.length += keys.shape[2]

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        assert self.pages is not None
        if self.is_sliding:
            # In a first step no page is gone, so the mask alone decides, as in transformers.
            is_first = query.shape[2] == self.length
            options = options | {"tail_mask": True, "window": self.length if is_first else None}
        out: Tensor = self.pages.attend(query, **options)
        return out

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        if isinstance(query_length, Tensor):  # Early releases give the queries' positions.
            query_length = query_length.numel() if query_length.ndim else int(query_length)
        offset = 0 if self.window is None else max(self.length + 1 - self.window, 0)
        return self.length + query_length - offset, offset

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.window or -1

    get_max_cache_shape = get_max_length  # its name in early releases

    def reset(self) -> None:
        self.pages, self.length, self.is_initialized = None, 0, False

    def length_after_crop(self, tokens_to_remove: int) -> int:
        """transformers gives the count as a negative number."""
        if CROP_TAKES_A_LENGTH and tokens_to_remove >= 0:
            tokens_to_remove = min(tokens_to_remove - self.length, 0)
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the tokens to remove, not {tokens_to_remove}")
        length = max(self.length + int(tokens_to_remove), 0)
        if self.pages is not None and 0 < length < max(self.pages.min_lengths, default=0):
            raise ValueError(
                f"a windowed layer has given back the pages for a crop from {self.length} tokens "
                f"to {length}; give the PagedCache a larger max_rewind"
            )
        return length

    def crop(self, tokens_to_remove: int) -> None:
        self.truncate(self.length_after_crop(tokens_to_remove))

    def truncate(self, length: int) -> None:
        """An empty layer takes any batch again."""
        if not length:
            self.reset()
        elif self.pages is not None and length <= self.length:  # Ctrl-C may leave more in pages.
            self.pages.truncate(length)
            self.length = length

    def batch_select_indices(self, indices: Any) -> None:
        if self.pages is not None and self.length:
            self.pages.select(torch.arange(self.pages.batch)[indices])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.pages is not None:
            self.batch_select_indices(torch.arange(self.pages.batch).repeat_interleave(repeats))
