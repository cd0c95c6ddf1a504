"""A real model's decode steps on a long text, with attention that can be swapped and replayed."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

from writehead import KeysRead, KVCache, _abi
from writehead._batch import BatchCall
from writehead._call import Options
from writehead._tensors import TORCH


@dataclass(frozen=True)
class Setting:
    pages: str
    sparse: float = 0

    def __str__(self) -> str:
        return f"{self.pages}, sparse {self.sparse}" if self.sparse else self.pages


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> Any:
    return options["attend"](module.layer_idx, q.bfloat16(), k, v).transpose(1, 2).float(), None


class Replay:
    """The weights are float32, so that only attention differs between settings. The prompt is
    computed once, densely and on bf16 pages."""

    def __init__(self, name: str, tokens: list[int], steps: int) -> None:
        AttentionInterface.register("replay", _attend)
        load = AutoModelForCausalLM.from_pretrained
        self.model = load(name, dtype=torch.float32, attn_implementation="replay")
        self.tokens, self.start = torch.tensor([tokens]), len(tokens) - steps
        self.prompt: dict[int, tuple[Tensor, Tensor]] = {}  # each layer's keys and values
        self.forward(0, self.start, self.attend_prompt, logits_to_keep=1)

    @torch.no_grad()
    def forward(
        self, begin: int, end: int, attend: Callable[..., Tensor], **options: Any
    ) -> Tensor:
        places = torch.arange(begin, end)[None]
        options |= {"position_ids": places, "use_cache": False, "attend": attend}
        logits: Tensor = self.model(self.tokens[:, begin:end], **options).logits
        return logits[0].double().log_softmax(-1)

    def attend_prompt(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.prompt[layer] = k.bfloat16(), v.bfloat16()
        cache = KVCache(k.shape[1], k.shape[3], dtype="bf16")
        cache.append(k, v)
        return cache.attend(q, causal=True)

    def decode(self, setting: Setting) -> "Decoded":
        """All steps at once: each is a fork of the cache with one query."""
        decoded = Decoded(setting, self.start)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache = KVCache(k.shape[1], k.shape[3], dtype=setting.pages, sparse=setting.sparse)
            cache.append(*self.prompt[layer])
            cache.append(k, v)
            steps = cache.fork([0] * q.shape[2])
            steps.truncate(range(self.start + 1, self.start + q.shape[2] + 1))
            decoded.layers.append((steps, q.transpose(0, 2).contiguous()))
            return steps.attend(q.transpose(0, 2)).transpose(0, 2)

        decoded.logprobs = self.forward(self.start, self.tokens.shape[1], attend)
        return decoded


class Decoded:
    """The steps after the prompt, under one setting."""

    logprobs: Tensor

    def __init__(self, setting: Setting, start: int) -> None:
        self.setting, self.start = setting, start
        self.layers: list[tuple[KVCache, Tensor]] = []  # a sequence and a query for each step

    def kl_from(self, dense: "Decoded") -> float:
        return float((dense.logprobs.exp() * (dense.logprobs - self.logprobs)).sum(-1).mean())

    def share_read(self) -> float:
        counts = [cache.keys_read for cache, _ in self.layers]
        return KeysRead(*map(sum, zip(*counts, strict=True))).share

    def calls(self, steps: int) -> list[Callable[[], object]]:
        """Calls of the C library for some evenly spread steps, layer after layer."""
        count = len(self.logprobs)
        return [
            self.call(cache.fork([step]), queries[step : step + 1])
            for step in (i * count // steps for i in range(min(steps, count)))
            for cache, queries in self.layers
        ]

    def call(self, cache: KVCache, q: Tensor) -> Callable[[], object]:
        """KVCache.attend with its arguments packed beforehand, to leave out Python's time."""
        batch, call = cache._open(), BatchCall(TORCH, q, Options())
        call.sparse = self.setting.sparse
        call.read_layer(batch, 0, batch.pool.layers[0])
        out, packed = call.output("out", q, q.shape, None, None)
        run = functools.partial(call.c_function, call.desc, call.q_tensor, call.kv, packed, None)
        run.kept = cache, call, out  # type: ignore[attr-defined]
        _abi.check(run())
        return run
