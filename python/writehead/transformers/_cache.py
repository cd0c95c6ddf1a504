"""A transformers Cache whose attention layers are held in pages."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from writehead import KeysRead, KVCache
from writehead.transformers._latent import send_latents
from writehead.transformers._layer import PagedLayer
from writehead.transformers._refusals import NAME


class PagedCache(Cache):
    """A cache for a model with attn_implementation="writehead".

    It grows without copying. Beams and deep copies share their pages, and windowed layers give
    theirs back. The recurrent layers of a hybrid model keep transformers' own state.

    Args:
        config: the model's.
        dtype: what is stored: "f32", "f16", "bf16", "int8" or "int4". By default the model's type.
        value_dtype, max_tokens, max_rewind, sparse: as in writehead.KVCache.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: Any = None,
        *,
        value_dtype: Any = None,
        max_tokens: int | None = None,
        max_rewind: int = 0,
        sparse: float = 0.0,
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config is a {type(config).__name__}; pass the model's .config")
        if config.is_encoder_decoder:
            raise ValueError("a PagedCache is for decoder-only models; use this one's default")
        settings: dict[str, Any] = {
            "dtype": dtype,
            "value_dtype": value_dtype,
            "max_tokens": max_tokens,
            "max_rewind": max_rewind,
            "sparse": sparse,
        }
        trial: dict[str, Any] = settings | {"dtype": dtype or "f32"}
        KVCache(1, 1, **trial).close()  # refuses a bad setting now, and not inside the model
        layers: list[Any] = DynamicCache(config=config).layers
        self._text_config = text = config.get_text_config(decoder=True)
        latent_dims = getattr(text, "kv_lora_rank", None), getattr(text, "qk_rope_head_dim", None)
        for index, layer in enumerate(layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                window = getattr(layer, "sliding_window", None)
                layers[index] = PagedLayer(window, latent_dims, settings)
        if not any(isinstance(layer, PagedLayer) for layer in layers):
            raise ValueError(f"{config.model_type} has no layer that a PagedCache can hold")
        super().__init__(layers=layers)
        self._latest_index = len(layers)  # of the paged layer that was last updated
        self._is_inconsistent = False
        self.was_updated = False  # by a model, which has therefore taken it as its cache

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a PagedCache has no `{name}`; a model that asks for it needs its default cache"
        )

    def _paged_layers(self) -> list[PagedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PagedLayer)]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        layer = self.layers[layer_idx]
        if not isinstance(layer, PagedLayer):
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        self.was_updated = True
        self._check_in_step(layer_idx, layer.length + key_states.shape[2])
        undo = partial(self._undo_step, layer.length)
        new, _ = layer.update(key_states, value_states, undo=undo)
        # Any other attention function would take the new latents for all that there are.
        if layer.is_latent and self._text_config._attn_implementation == NAME:
            return send_latents(new, key_states, kwargs.get("kwargs")), value_states
        return new, new

    def _check_in_step(self, index: int, length: int) -> None:
        """A step brings each layer to the length of the one before."""
        before, self._latest_index = self._latest_index, index
        if before < index and self.get_seq_length(before) != length:
            self._is_inconsistent = True
        if self._is_inconsistent:
            raise RuntimeError(
                "the PagedCache's layers hold different tokens: a step stopped half-way, or its "
                "update was called from outside the model; reset() it, or make a new one"
            )

    def _undo_step(self, length: int) -> None:
        paged = self._paged_layers()
        for layer in paged:
            layer.truncate(length)
        if len(paged) < len(self.layers):  # A recurrent state cannot go back.
            self._is_inconsistent = True

    def crop(self, tokens_to_remove: int) -> None:
        for layer in self._paged_layers():  # Any refusal comes before the first layer is cut.
            layer.length_after_crop(tokens_to_remove)
        super().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Any) -> None:
        self._change_every_layer(super().reorder_cache, beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_every_layer(super().batch_select_indices, indices)

    def _change_every_layer(self, change: Callable[[Any], None], indices: Any) -> None:
        """Layers whose sequences are in different orders have the same lengths, so no later step
        would notice that Ctrl-C had stopped the change half-way."""
        was_inconsistent, self._is_inconsistent = self._is_inconsistent, True
        try:
            change(indices)
        except IndexError:  # The first layer raises it, before any has changed.
            self._is_inconsistent = was_inconsistent
            raise
        self._is_inconsistent = was_inconsistent

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self._is_inconsistent = False

    @property
    def nbytes(self) -> int:
        """Of the pages in use, with those of any deep copies."""
        held = (layer.pages for layer in self._paged_layers())
        return sum(pages.usage.live_bytes for pages in held if pages is not None)

    @property
    def keys_read(self) -> KeysRead:
        """By sparse decoding, in all layers."""
        held = [layer.pages.keys_read for layer in self._paged_layers() if layer.pages is not None]
        return KeysRead(sum(keys.read for keys in held), sum(keys.seen for keys in held))
