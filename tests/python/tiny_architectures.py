"""A tiny random model of any architecture in transformers, shrunk from its default config."""

import copy
import functools
import importlib
import re
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel

HEADS = 4
# Configs tie their sizes together in many ways, so these head_dims and depths are tried in turn.
# None keeps the widths. The last number is the most parameters; a few models have large parts that
# no rule shrinks.
SHAPES = (16, 2, 4e8), (64, 2, 2e8), (128, 2, 7e7), (None, 2, 7e7), (16, 99, 7e7)

RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [16] * 4, "embedding_size": 16}
# Where a default config is incomplete, has no attention layer, or needs another package.
CHANGES = {
    "autoformer|informer|time_series_transformer": {
        "prediction_length": 16,
        "num_time_features": 1,
    },
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 99},
    "chameleon": {"vocabulary_map": {"<image>": 40}},
    "(conditional_|deformable_|dab-)?detr|table-transformer": {
        "backbone_config": RESNET | {"out_indices": [2, 3, 4]}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "d_model": 64},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense"] * 32}},
    "diffusion_gemma": {
        "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 40, "<|extra_200|>": 41}},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    "gemma4_(unified_)?assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1"},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lw_detr": {"projector_scale_factors": [1.0]},
    "moonshine_streaming|nemotron": {"num_key_value_heads": 8},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "(speech-|vision-)?encoder-decoder": {
        "decoder": {"model_type": "gpt2", "add_cross_attention": True}
    },
    "encoder-decoder": {"encoder": {"model_type": "bert"}},
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}},
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}},
    "vision-text-dual-encoder": {
        "vision_config": {"model_type": "vit"},
        "text_config": {"model_type": "bert"},
    },
    "musicgen(_melody)?": {
        "text_encoder": {"model_type": "t5"},
        "audio_encoder": {"model_type": "encodec"},
        "decoder": {"num_codebooks": 1},
    },
    "timm_backbone": {"backbone": "resnet18"},
    "xmod": {"default_language": "en_XX"},
}

CLASSES = {  # where _model_class would choose a part of the model
    "lw_detr_vit": "LwDetrViTBackbone",
    "omdet-turbo": "OmDetTurboForObjectDetection",
    "perceiver": "PerceiverForMaskedLM",
    "slanet": "SLANetForTableRecognition",
    "speecht5": "SpeechT5ForSpeechToText",
}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
MROPE = ROPE | {"mrope_section": [2, 2, 4]}
TIMM_VIT = {"architecture": "vit_tiny_patch16_224", "model_args": {"embed_dim": 48, "depth": 1}}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
# Where the rules of _small_size break a tie between sizes. These are for a head_dim of 16.
CORRECTIONS = {
    "apertus1p5": {
        "image_token_offset": 200,
        "audio_token_offset": 216,
        "vision_config": {"codebook_size": 16, "base_channels": 32},
        "audio_config": {"codebook_size": 16},
    },
    "autoformer": {"context_length": 16, "label_length": 8, "moving_average": 3},
    "bailing_hybrid|kimi_linear": {"num_experts_per_token": 2},
    "blt": {"decoder_config": {"hidden_size_global": 64}},
    "cohere_compass": {"text_config": {"rope_parameters": {"full_attention": MROPE}}},
    "data2vec-vision": {"out_indices": [1]},
    "dots3_note": {
        "text_config": {"head_dim": 32},
        "vision_config": {"adapter_out_dim": 64},
        "audio_config": {"adapter_out_dim": 64},
    },
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "glm5_next": {"text_config": {"qk_rope_head_dim": 0, "qk_head_dim": 16}},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_vl": {"text_config": {"rope_parameters": MROPE}},
    "inkling2_loop": {
        "text_config": {
            "loop_layer_index_start": 2,
            "loop_layer_index_end": 4,
            "n_layers_per_attn_res_block": 2,
        }
    },
    "kolibri1_1": {"index_layers": [4], "index_num_heads": 1},
    "liquid_codec": {"encoder_config": {"codebook_dim": 4}, "decoder_config": {"codebook_dim": 4}},
    "llama4": {"vision_config": {"intermediate_size": 256}},
    "lw_detr|rf_detr": {"num_queries": 4},
    "mamba2": {"num_heads": 8},
    "mllama": {"vision_config": {"intermediate_layers_indices": [0]}},
    "pe_video": {"video_config": {"vision_config": TIMM_VIT}},
    "pe_audio_video": {"audio_video_config": {"video_config": {"vision_config": TIMM_VIT}}},
    "neucodec|xcodec2": {"quantization_dim": 128},
    "perception_lm": {"vision_config": TIMM_VIT},
    "phi4_multimodal": {
        "audio_config": {"ext_pw_out_channel": 64, "depthwise_separable_out_channel": 64}
    },
    "pocket_tts_audio_tokenizer_decoder": {"latent_dim": 64},
    "qwen2_5_omni": {
        "thinker_config": {"text_config": {"rope_parameters": MROPE}},
        "talker_config": {"rope_parameters": MROPE},
    },
    "qwen3_omni_moe": {
        "talker_config": {
            "spatial_merge_size": 2,
            "text_config": {"shared_expert_intermediate_size": 32},
        }
    },
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen4_exp": {"text_config": {f"indexer_{name}": size for name, size in INDEXER.items()}},
    "sam|sam_hq": {
        "vision_config": {"output_channels": 64, "num_pos_feats": 32},
        "prompt_encoder_config": {"image_embedding_size": 8},
    },
    "speecht5": {"num_feat_extract_layers": 7},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "tvp": {"max_img_size": 64, "visual_prompt_size": 8},
    "zamba": {"tie_word_embeddings": False, "attention_hidden_size": 128},
    "zamba2": {"mamba_headdim": 32, "attention_hidden_size": 128, "attention_head_dim": 32},
}


def _small_size(name, value, head_dim, depth, settings):
    """For an integer in a config. The first rule that matches its name applies."""
    rules = {
        r".*(token_id|token_index|_token|pad_index)": value if value < 100 else 100 + value % 150,
        r"(.*_)?vocab_size(_.*)?": min(value, 256),
        r".*(intermediate|ffn|mlp_dim|d_ff|feedforward|n_inner).*": min(value, 32),
        r".*(sliding_window(_size)?|attention_chunk_size|local_attention)": min(value, 8),
        r".*(num|n)_(local_|routed_|moe_|zero_)?experts?(_num)?": min(value, 4),
        r".*(experts_per_tok(en)?|(?<!index_)top_?k|top_k_experts|moe_k)": min(value, 2),
        r"n_group|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers": min(
            value, 1
        ),
        r"num_kv_shared_layers|num_nextn_predict_layers": 0,
        r"(.*_)?(layers?|depths?|blocks|layers_per_stack)|num_layers_.*": min(value, depth),
        r"max_position_embeddings": min(value, 4096),
        r"max_source_positions": min(value, 100),
        r"frames_per_clip": min(value, 2),
        r"(mamba_)?chunk_size": min(value, 16),
    }
    if type(patch := settings.get("patch_size")) is int and head_dim:
        rules["image_size"] = min(value, max(8 * patch, 64))
    if head_dim:
        is_grouped = value < (settings.get("num_attention_heads") or 0)
        rules |= {
            r"(.*_)?(key_value|kv)_heads?": min(value, 2) if is_grouped else HEADS,
            r"(mamba_)?n_groups": 1,
            r"mamba_(d_head|head_dim)": head_dim * settings.get("mamba_expand", 2),
            r"mamba_d_ssm": HEADS * head_dim * 2,
            r"qk_head_dim": 2 * head_dim,
            r".*(head_dim|d_kv|head_size|kv_channels|lora_rank)": head_dim,
            r"rotary_dim": head_dim // 2,
            r"(.*_)?heads?": HEADS,
            r"(.*_)?(hidden_(size|dim)|emb(ed|edding)?_(dims?|size)|d_model|model_dim)|n_embd|dim"
            r"|(projection|output|codebook)_dim|upsample_groups|adapter_in(put_size|_dim)": HEADS
            * head_dim,
        }
    return next((small for rule, small in rules.items() if re.fullmatch(rule, name)), value)


def _shrink(settings, head_dim, depth):
    """With at least `depth` layers, and one of each kind."""
    layers = settings.get("num_hidden_layers")
    kinds = settings.get("layer_types") or settings.get("layers_block_type") or [None]
    depth = max(depth, *(kinds.index(kind) + 1 for kind in kinds))
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            value = {index: part for index, part in value.items() if int(index) < depth}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            if name != "backbone_config" or "depths" not in value:
                value = _shrink(value, head_dim, depth)
        elif type(value) is int:
            value = _small_size(name, value, head_dim, depth, settings)
        elif name == "head_dim" and value is None:
            value = head_dim
        elif isinstance(value, list | tuple):
            if name.endswith("token_id"):
                value = [_small_size(name, token, head_dim, depth, settings) for token in value]
            elif len(value) == layers:
                value = value[:depth]
            elif name.endswith("depths"):
                value = [min(count, 2) for count in value]
            elif name in ("out_features", "out_indices") and layers and "depths" not in settings:
                value = None
        if not name.startswith("_") and name != "stage_names":
            small[name] = value
    return small


def _module_of(model_type):
    return CONFIG_MAPPING[model_type].__module__.replace(".configuration_", ".modeling_")


def _path_of(model_type):
    return Path(transformers.__file__).parents[1] / f"{_module_of(model_type).replace('.', '/')}.py"


def architectures():
    """One model type for each model, without those that are only a part of one, such as a tower."""
    types = {CONFIG_MAPPING[name]: name for name in sorted(CONFIG_MAPPING.keys(), reverse=True)}
    parts = {
        part
        for whole in types
        for part in whole.sub_configs.values()
        if part.__module__ == whole.__module__ and part is not whole
    }
    folders = {config: config.__module__.rpartition(".configuration_")[2] for config in types}
    return sorted(
        name
        for config, name in types.items()
        if _path_of(name).exists() and (config not in parts or name == folders[config])
    )


def can_reach_writehead(model_type):
    """Whether its code reads attn_implementation, makes a mask, or holds another model."""
    signs = r"_attn_implementation|masking_utils|Auto(Model|Backbone)\w*\.from_config|load_backbone"
    signs += r"|from \.\.\w+\.modeling_"
    files = _path_of(model_type).parent.glob("modeling_*.py")
    return any(re.search(signs, path.read_text()) for path in files)


def _model_class(model_type):
    """The one that generates, or else the bare one."""
    if model_type in CLASSES:
        return getattr(transformers, CLASSES[model_type])
    classes = [
        member
        for member in vars(importlib.import_module(_module_of(model_type))).values()
        if isinstance(member, type)
        and issubclass(member, PreTrainedModel)
        and member.config_class is CONFIG_MAPPING[model_type]
        and "PreTrained" not in member.__name__
    ]
    endings = ["ForConditionalGeneration", "ForCausalLM", "LMHeadModel", "Model", ""]

    def rank(model_class):
        name = model_class.__name__
        return [name.endswith(ending) for ending in endings].index(True), len(name)

    return min(classes, key=rank)


def build(model_class, config, implementation):
    torch.manual_seed(0)
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=implementation)
    return model.float().eval()


def _randomise(model):
    """Weights that keep each layer's output near 1, so that a wrong mask shows."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel():
                continue
            if isinstance(module, torch.nn.Embedding):
                weight.data.normal_(0, 0.5)
            elif weight.squeeze().ndim > 1:
                weight.data.normal_(0, 0.7 * weight[0].numel() ** -0.5)
            elif not 0.1 < weight.abs().max() < 1e4:  # a bias, or a gate that shuts attention out
                weight.data.normal_(0, 0.3)
    return model


def _merged(settings, changes):
    if not isinstance(settings, dict) or not isinstance(changes, dict):
        return copy.deepcopy(changes)
    return settings | {name: _merged(settings.get(name), part) for name, part in changes.items()}


def _changed(settings, table, model_type):
    changes = [more for pattern, more in table.items() if re.fullmatch(pattern, model_type)]
    return functools.reduce(_merged, changes, settings)


def _eager(model_type, head_dim, depth, most_parameters):
    config_class, model_class = CONFIG_MAPPING[model_type], _model_class(model_type)
    default = config_class(**_changed({}, CHANGES, model_type))
    settings = _changed(_shrink(default.to_dict(), head_dim, depth), CORRECTIONS, model_type)
    del settings["model_type"]
    config = config_class(**settings)
    with torch.device("meta"):
        size = sum(weight.numel() for weight in build(model_class, config, "eager").parameters())
    if size > most_parameters:
        raise MemoryError(f"{size} parameters")
    return config, _randomise(build(model_class, config, "eager"))


def as_decoder(config, model):
    """The config and eager model of an encoder such as BERT, run as a decoder. Or None."""
    is_encoder = vars(config).get("is_decoder") is False and not config.is_encoder_decoder
    if not is_encoder or not model.can_generate():
        return None
    config = copy.deepcopy(config)
    config.is_decoder = True
    return config, _randomise(build(type(model), config, "eager"))


def candidates(model_type):
    """Functions that give a config and its eager model, or raise. The smallest is first."""
    return [functools.partial(_eager, model_type, *shape) for shape in SHAPES]
