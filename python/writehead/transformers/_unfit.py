"""Finds the models that compute attention themselves, and refuses them by name."""

import functools
import sys
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

NAME = "writehead"


def refuse(model_type: str, *ignored: Any, **keywords: Any) -> NoReturn:
    raise ValueError(
        f"{model_type} models compute attention themselves, so they cannot take "
        f'attn_implementation="{NAME}"'
    )


def _globals_of(module_name: str) -> dict[str, Any]:
    return vars(sys.modules[module_name]) if module_name in sys.modules else {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_its_own_attention(config_module: str) -> bool:
    """Such a model would add our booleans to its scores, and its output would be wrong."""
    models = [
        model
        for model in _globals_of(config_module.replace(".configuration_", ".modeling_")).values()
        if isinstance(model, type) and issubclass(model, PreTrainedModel)
    ]
    takes_kernels = any(
        model._supports_sdpa or model._supports_flash_attn or model._supports_flex_attn
        for model in models
    )
    return bool(models) and not takes_kernels


def refuse_in_class_tables() -> None:
    """Some models, such as GPT-Neo, look the name up in a table of their own attention classes, and
    would fail with a bare KeyError. transformers has no hook for this, so the check that it makes
    before it builds a model is extended to put a refusal in that model's tables."""
    check = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def extended(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> str:
        chosen = check(model, *arguments, **keywords)
        if chosen == NAME:
            for name, table in _globals_of(type(model).__module__).items():
                if name.endswith("_ATTENTION_CLASSES") and isinstance(table, dict):
                    table.setdefault(NAME, functools.partial(refuse, model.config.model_type))
        return chosen

    PreTrainedModel.get_correct_attn_implementation = extended  # type: ignore[assignment]
