"""Writes FOLDER/tokenizer.json from a SentencePiece BPE model, FOLDER/tokenizer.model.

Needs `pip install sentencepiece protobuf 'tokenizers<1'`.
"""

import argparse
import json
from pathlib import Path

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

# ChatGLM's code numbers these after the model's pieces. ChatGLM2 uses only the first five.
CHATGLM_TOKENS = ["[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"]
CHATGLM_TOKENS += ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]


def convert(data: bytes, chatglm: bool) -> Tokenizer:
    model = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]
    trainer, spec, kinds = model.trainer_spec, model.normalizer_spec, model.SentencePiece
    if (
        trainer.model_type != trainer.BPE
        or spec.precompiled_charsmap
        or spec.remove_extra_whitespaces
    ):
        raise SystemExit("only BPE models that do not normalise their text can be converted")

    # Any two pieces that spell a third are a merge, and higher scores merge first.
    vocab = {piece.piece: i for i, piece in enumerate(model.pieces)}
    words = [
        p.piece for p in sorted(model.pieces, key=lambda p: -p.score) if p.type == kinds.NORMAL
    ]
    cuts = ((word[:i], word[i:]) for word in words for i in range(1, len(word)))
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token=trainer.unk_piece, fuse_unk=True, byte_fallback=True)
    )

    prepend = [normalizers.Prepend("▁")] if spec.add_dummy_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")])
    spaces, strip = decoders.Replace("▁", " "), decoders.Strip(" ", left=len(prepend))
    tokenizer.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), strip])

    tokenizer.add_special_tokens([p.piece for p in model.pieces if p.type == kinds.CONTROL])
    tokenizer.add_tokens(
        [
            AddedToken(p.piece, normalized=False)
            for p in model.pieces
            if p.type == kinds.USER_DEFINED
        ]
    )
    opening = [trainer.bos_piece] if trainer.bos_id >= 0 else []
    if chatglm:  # single_word keeps "sop" out of "philosophy"
        extra = [AddedToken(t, single_word=t.isalpha(), normalized=False) for t in CHATGLM_TOKENS]
        tokenizer.add_special_tokens(extra)
        opening = ["[gMASK]", "sop"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*opening, "$A"], special_tokens=[(t, tokenizer.token_to_id(t)) for t in opening]
    )
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    try:
        config = json.loads((folder / "config.json").read_bytes())
        chatglm = config.get("model_type") == "chatglm"
        tokenizer = convert((folder / "tokenizer.model").read_bytes(), chatglm)
        with open(folder / "tokenizer.json", "x", encoding="utf-8") as file:
            file.write(tokenizer.to_str())
    except OSError as error:
        raise SystemExit(error) from None
    except DecodeError:
        raise SystemExit(
            f"{folder / 'tokenizer.model'} is not a SentencePiece model. If it is tiktoken's, as "
            "GLM-4's is, use the model's -hf checkpoint, which has a tokenizer.json"
        ) from None


if __name__ == "__main__":
    main()
