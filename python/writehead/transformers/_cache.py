"""A transformers Cache whose attention layers are held in pages."""

from typing import Any

from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from writehead import KVCache
from writehead.transformers._layer import PagedLayer


class PagedCache(Cache):
    """A cache for a model with attn_implementation="writehead".

    It grows without copying. Beams and deep copies share their pages, and windowed layers give
    theirs back. The recurrent layers of a hybrid model keep transformers' own state.

    Args:
        config: the model's.
        dtype: what is stored: "f32", "f16", "bf16", "int8" or "int4". By default the model's type.
        value_dtype, max_tokens, max_rewind: as in writehead.KVCache.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: Any = None,
        *,
        value_dtype: Any = None,
        max_tokens: int | None = None,
        max_rewind: int = 0,
    ) -> None:
        if config.is_encoder_decoder:
            raise ValueError("a PagedCache is for decoder-only models; use this one's default")
        settings: dict[str, Any] = {
            "dtype": dtype,
            "value_dtype": value_dtype,
            "max_tokens": max_tokens,
            "max_rewind": max_rewind,
        }
        KVCache(1, 1, dtype=dtype or "f32", value_dtype=value_dtype).close()  # refuses a bad type
        layers: list[Any] = DynamicCache(config=config).layers
        for index, layer in enumerate(layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                layers[index] = PagedLayer(getattr(layer, "sliding_window", None), settings)
        if not any(isinstance(layer, PagedLayer) for layer in layers):
            raise ValueError(f"{config.model_type} has no layer that a PagedCache can hold")
        super().__init__(layers=layers)

    @property
    def nbytes(self) -> int:
        """Of the pages in use, with those of any deep copies."""
        held = (layer.pages for layer in self.layers if isinstance(layer, PagedLayer))
        return sum(pages.usage.live_bytes for pages in held if pages is not None)
