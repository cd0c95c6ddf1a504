"""The part of sweep_transformers.py that takes about a minute: the text generators, and one other
architecture for each way of using a mask."""

import pytest
import sweep_transformers
import tiny_architectures
from transformers.models.auto import modeling_auto as auto

import writehead

pytestmark = pytest.mark.filterwarnings("ignore")

MATCHED = {
    "llama": "a plain decoder",
    "gemma3": "windows, and a vision tower",
    "gemma4": "slices its mask",
    "gemma3n_text": "a generator whose whole model needs timm",
    "doge": "adds to its mask",
    "pegasus_x": "leaves causality to its mask",
    "bigbird_pegasus": "has its own attention in the encoder",
    "nllb-moe": "has no sdpa support",
    "bart": "cross-attention",
    "t5": "a position bias",
    "modernbert": "a windowed encoder",
    "splinter": "an encoder with no is_causal",
    "clip": "pools over padding",
    "siglip2": "padded images",
    "qwen2_vl": "packed images",
    "whisper": "audio",
    "gpt_oss": "sinks",
    "minicpm3": "latents",
}
REFUSED = ["bloom", "gpt_neo", "deepseek_v32", "grounding-dino"]
GENERATORS = {
    *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
} & set(tiny_architectures.architectures())
LEFT_OUT = {"blt", "emu3", "gemma3n", "vibevoice_asr"}  # They are slow, or need timm.


@pytest.mark.parametrize("model_type", MATCHED)
def test_an_architecture_matches_eager_attention(model_type):
    verdict, remark = sweep_transformers.sweep(model_type)
    assert verdict == "matched" and "left padding" in remark, remark


@pytest.mark.parametrize("model_type", REFUSED)
def test_an_architecture_is_refused(model_type):
    assert sweep_transformers.sweep(model_type)[0] == "refused"


@pytest.mark.parametrize("model_type", sorted(GENERATORS - LEFT_OUT - {*MATCHED, *REFUSED}))
def test_a_text_generator_matches_unless_its_attention_is_not_ours_to_compute(model_type):
    verdict, remark = sweep_transformers.sweep(model_type)
    if verdict == "refused":
        assert "compute attention themselves" in remark or "no sparse attention" in remark
    else:
        assert verdict in ("matched", "unaffected"), remark


@pytest.mark.parametrize("dropped", ["causal", "mask"])
def test_the_sweep_notices_a_wrong_mask(dropped, monkeypatch):
    def attention(*tensors, **options):
        options.pop(dropped, None)
        return writehead.attention(*tensors, **options)

    monkeypatch.setattr("writehead.transformers._attention.attention", attention)
    verdict, remark = sweep_transformers.sweep("llama")
    assert verdict == "wrong" and "is off by" in remark
