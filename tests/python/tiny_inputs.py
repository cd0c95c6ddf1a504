"""Inputs that a model of transformers may take, guessed from its config and its arguments."""

import inspect
import re

import torch
from transformers import PreTrainedConfig

BATCH, TOKENS = 2, 12


def _setting(config, *names, default=None):
    """From the config, or else one of its parts."""
    parts = [x for x in vars(config).values() if isinstance(x, PreTrainedConfig)]
    for part in config, *sorted(parts, key=lambda part: "text" in part.model_type):
        for name in names:
            value = vars(part).get(name)
            value = value[0] if value and isinstance(value, list | tuple) else value
            if value and isinstance(value, int):
                return value
    return default


def _ids(*shape):
    return torch.randint(3, 30, shape)


def _images(config, takes):
    size = _setting(config, "image_size", "img_size", default=64)
    patch = _setting(config, "patch_size", default=16)
    channels = _setting(config, "num_channels", "in_channels", default=3)
    frames = _setting(config, "num_frames", "frames_per_clip", default=2)
    name = next((x for x in ("pixel_values", "pixel_values_videos") if x in takes), takes[0])
    square = channels, patch, patch
    flat = channels * patch**2
    for grid in {"grid_thw", "image_grid_thw"} & set(takes):
        depth = _setting(config, "temporal_patch_size", "patch_temporal", default=1)
        for shape in (32, flat * depth), (32, flat), (32, *square), (1, 32, *square):
            yield {name: torch.randn(shape), grid: torch.tensor([[1, 4, 4]] * 2)}
    if "spatial_shapes" in takes:
        shown = torch.arange(16) < torch.tensor([[16], [12]])
        mask = "pixel_attention_mask" if "pixel_attention_mask" in takes else "attention_mask"
        shapes = torch.tensor([[4, 4], [4, 3]])
        yield {name: torch.randn(2, 16, flat), mask: shown, "spatial_shapes": shapes}
    if "pixel_position_ids" in takes:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(BATCH, 1, 1)
        places[1, 18:] = -1
        yield {name: torch.rand(BATCH, 36, flat), "pixel_position_ids": places}
    if "target_sizes" in takes:
        sizes = torch.tensor([[4, 4]] * 2, dtype=torch.int32)
        yield {name: torch.randn(1, channels, patch, 32 * patch), "target_sizes": sizes}
    if "aspect_ratio_ids" in takes:
        tiles = {"aspect_ratio_ids": torch.ones(BATCH, 1, dtype=torch.long)}
        tiles["aspect_ratio_mask"] = torch.tensor([[[1, 1, 1, 1]], [[1, 1, 0, 0]]])
        yield {name: torch.randn(BATCH, 1, 4, channels, size, size)} | tiles
    if "flattened_patches" in takes:
        width = _setting(config, "patch_embed_hidden_size")
        yield {"flattened_patches": _ids(BATCH, TOKENS, width + 2).float()}
    if name.startswith("pixel_values"):
        for side in dict.fromkeys([min(size, 256), 224]):
            sizes = {"image_sizes": torch.tensor([[side, side]] * BATCH)}
            sizes = sizes if "image_sizes" in takes else {}
            yield {name: torch.randn(BATCH, channels, side, side)} | sizes
            yield {name: torch.randn(BATCH, frames, channels, side, side)}
        yield {name: torch.randn(BATCH, (size // patch) ** 2, flat)}


def _sounds(config, takes):
    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim"
    bins = _setting(config, *names, "feature_size", "input_feat_size", "input_size", default=80)
    frames = 2 * _setting(config, "max_source_positions", default=50)
    if "feature_lens" in takes:
        yield {takes[0]: torch.randn(bins, 160), "feature_lens": torch.tensor([100, 60])}
    for name in {"input_features", "hidden_states"} & set(takes):
        for shape in (96, bins), (bins, frames), (bins, 200), (96, 128), (96, 320), (96, 560):
            inputs = {name: torch.randn(BATCH, *shape)}
            length = shape[shape[0] != 96]
            for mask in {"input_features_mask", "mask"} & set(takes):
                inputs[mask] = (
                    torch.arange(length) < torch.tensor([[length], [length // 2]])
                ).long()
            yield inputs
    if "input_values" in takes:
        for shape in (3840,), (1, 7680), (_setting(config, "max_length", default=8), bins):
            yield {"input_values": torch.randn(BATCH, *shape)}


def _series(config, takes):
    if "past_values" not in takes:
        return
    length = _setting(config, "context_length", default=32)
    if "past_time_features" in takes:
        past, future = length + max(config.lags_sequence), config.prediction_length
        yield {
            "past_values": torch.randn(BATCH, past),
            "past_time_features": torch.randn(BATCH, past, config.num_time_features),
            "past_observed_mask": torch.ones(BATCH, past),
            "future_values": torch.randn(BATCH, future),
            "future_time_features": torch.randn(BATCH, future, config.num_time_features),
        }
    channels = _setting(config, "num_input_channels", default=1)
    yield {"past_values": torch.randn(BATCH, length, channels)}
    more = {"freq": torch.zeros(BATCH, dtype=torch.long)} if "freq" in takes else {}
    yield {"past_values": torch.randn(BATCH, min(length, 512))} | more


def _texts(config, takes):
    if "input_ids" in takes:
        text = {"input_ids": _ids(BATCH, TOKENS)}
        yield text
        if "bbox" in takes:
            yield text | {"bbox": _ids(BATCH, TOKENS, 4).sort().values}
        if channels := _setting(config, "num_channels", "num_codebooks"):
            yield {"input_ids": _ids(BATCH, TOKENS, channels)}


def _states(config, takes):
    width = getattr(config, "hidden_size", None) or _setting(config, "d_model", default=64)
    other = _setting(config, "encoder_hidden_size", "cross_hidden_size", default=width)
    for name in {"inputs_embeds", "hidden_states", "query_embeds", "context"} & set(takes):
        inputs = {name: torch.randn(BATCH, TOKENS, width)}
        if "encoder_hidden_states" in takes:
            yield inputs | {"encoder_hidden_states": torch.randn(BATCH, 7, other)}
        yield inputs


def _unusual(name, config):
    """For the classes whose arguments the other functions cannot guess."""

    def states(tokens, width=None):
        return torch.randn(BATCH, tokens, width or config.hidden_size)

    def images(*leading):
        size = _setting(config, "image_size")
        return torch.randn(*leading, 3, size, size)

    def feature_maps():
        encoder = config.prompt_encoder_config
        width, side = encoder.hidden_size, encoder.image_size // encoder.patch_size
        return [torch.randn(1, width // w, s * side, s * side) for w, s in [(8, 4), (4, 2), (1, 1)]]

    def shared_states():
        text, layers = config.text_config, config.text_config.per_layer_config
        return {
            kind: torch.randn(2, BATCH, layer.num_key_value_heads, TOKENS, layer.head_dim).unbind()
            for kind, layer in zip(text.layer_types, layers, strict=True)
        }

    ids, grid = _ids(BATCH, TOKENS), torch.tensor([[1, 4, 4]] * 2)
    makers = {
        "BarkSemanticModel|BarkCoarseModel": lambda: {"input_ids": ids},
        "BarkFineModel": lambda: {"input_ids": _ids(BATCH, TOKENS, 8), "codebook_idx": 2},
        "Blt(Model|ForCausalLM)": lambda: {"input_ids": ids, "use_cache": False},
        "Florence2VisionBackbone": lambda: {"hidden_states": torch.randn(BATCH, 3, 64, 64)},
        "Gemma4(Unified)?AssistantForCausalLM": lambda: {
            "inputs_embeds": states(1, 2 * config.backbone_hidden_size),
            "attention_mask": (torch.arange(TOKENS) >= torch.tensor([[0], [5]])).long(),
            "shared_kv_states": shared_states(),
        },
        "IdeficsModel": lambda: {
            "input_ids": ids,
            "pixel_values": images(BATCH, 1),
            "image_attention_mask": torch.ones(BATCH, TOKENS, 1, dtype=torch.long),
        },
        "Inkling2VisionModel": lambda: {
            "pixel_values": torch.randn(32, 2 * config.patch_size, 2 * config.patch_size, 3),
            "image_grid_thw": grid,
        },
        "LiquidCodecModel": lambda: {"input_features": torch.randn(BATCH, 1923, 72)},
        "MimiDecoderModel|PocketTTSAudioTokenizerDecoderModel": lambda: {
            "latents": torch.randn(BATCH, _setting(config, "latent_dim", "hidden_size"), TOKENS)
        },
        "MuseGlimmerAssistantModel": lambda: {
            "noise_embeds": states(4),
            "context_hidden_states": states(8, config.hidden_size * len(config.target_layer_ids)),
            "use_cache": False,
        },
        "(NeuCodec|Xcodec2)Model": lambda: {
            "input_values": torch.randn(BATCH, 1, 3840),
            "input_features": states(12, 160),
        },
        "Pe(Audio)?VideoEncoder": lambda: {
            "pixel_values_videos": torch.randn(1, 2, 3, 224, 224),
            **({"input_values": torch.randn(1, 1, 3840)} if "Audio" in name else {}),
        },
        "PPOCRV5MobileDetModel": lambda: {"hidden_states": torch.randn(1, 3, 64, 64)},
        "SpeechT5HifiGan": lambda: {"spectrogram": states(TOKENS, config.model_in_dim)},
        "PI05Model": lambda: {
            "action_embeds": states(config.chunk_size, config.dit_config.hidden_size),
            "input_ids": ids,
        },
        "PI05ActionExpertModel": lambda: {
            "inputs_embeds": states(TOKENS),
            "timestep_embeds": states(1)[:, 0],
        },
        "TimesFmModel": lambda: {
            "past_values": torch.randn(BATCH, 128),
            "past_values_padding": (torch.arange(128) < torch.tensor([[0], [64]])).long(),
            "freq": torch.zeros(BATCH, 1, dtype=torch.long),
        },
        "VibeVoiceAcousticTokenizerEncoderModel": lambda: {
            "hidden_states": torch.randn(1, 1, 3200)
        },
        "VibeVoiceAcousticTokenizerDecoderModel": lambda: {"hidden_states": torch.randn(1, 64, 1)},
        "VideoLlama3VisionModel": lambda: {
            "pixel_values": torch.randn(32, 3 * config.patch_size**2),
            "grid_thw": grid,
            "merge_sizes": torch.tensor([2, 2]),
        },
        "VideoPrismVideoModel": lambda: {"pixel_values_videos": images(1, config.num_frames)},
        "VoxtralRealtimeTextModel": lambda: {"input_ids": ids, "t_cond": states(1)[0]},
        "(Sam2|EdgeTam|Sam3Tracker)Model": lambda: {"image_embeddings": feature_maps()},
    }
    return [make() for pattern, make in makers.items() if re.fullmatch(pattern, name)]


def inputs_for(model):
    """Candidates, from the simplest."""
    config, takes = model.config, list(inspect.signature(model.forward).parameters)
    torch.manual_seed(1)
    yield from _unusual(type(model).__name__, config)
    texts = list(_texts(config, takes))
    target = {"decoder_input_ids": _ids(BATCH, 9)} if "decoder_input_ids" in takes else {}
    for inputs in texts:
        yield inputs | target
    for source in _images, _sounds, _series:
        for inputs in source(config, takes):
            yield inputs | target
            for text in texts[:1]:
                yield inputs | text | target
    yield from _states(config, takes)
    if target:
        yield from texts
