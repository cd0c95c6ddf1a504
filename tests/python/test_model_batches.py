"""Every kind of block under batches, chunks, threads and shared pages, and what windows keep."""

import pytest
import torch
from model_binding import BF16, F32, INT8, Model, random_ids
from tiny_models import save_model

LAYOUTS = {
    "parallel": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "alibi": ("falcon", {"alibi": True}),
    "windows": ("gemma3_text", {}),
    "experts": ("deepseek_v3", {}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_model(
            tmp_path_factory.mktemp(name), family, max_position_embeddings=4096, **more
        )
        for name, (family, more) in LAYOUTS.items()
    }


@pytest.mark.parametrize(("weights", "kv"), [(F32, F32), (BF16, BF16), (INT8, INT8)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_has_the_same_bits_in_any_batch(engine, folders, layout, weights, kv):
    ids, other = random_ids(700), random_ids(170)
    with Model(engine, folders[layout], 4096, weights, kv) as model:
        whole = model.forward([model.sequence()], [ids], threads=1)
        short = model.forward([model.sequence()], [other], threads=1)

        first, third = model.sequence(), model.sequence()
        for start, end in [(0, 1), (1, 8), (8, 190), (190, 600)]:
            assert torch.equal(
                model.forward([first], [ids[start:end]], threads=2), whole[start:end]
            )
        second = model.sequence(first)
        texts = [ids[600:601], other, ids[600:]]
        mixed = model.forward([first, third, second], texts, [0, 1, 170, 200, 270], threads=3)
        assert torch.equal(mixed, torch.stack([whole[600], *short[[0, 169]], *whole[[629, 699]]]))


@pytest.mark.parametrize(("family", "windowed_share"), [("mistral", 1), ("gemma3_text", 2 / 3)])
def test_windowed_layers_give_their_pages_back(engine, tmp_path, family, windowed_share):
    save_model(tmp_path, family, max_position_embeddings=8192)
    with Model(engine, tmp_path, 8192) as model:
        sequence = model.sequence()
        model.forward([sequence], [random_ids(64)], rows=[])
        page = model.usage().live_bytes
        for _ in range(127):
            model.forward([sequence], [random_ids(64)], rows=[])
        usage = model.usage()
    assert usage.live_bytes == pytest.approx(page * (128 - 126 * windowed_share))
    assert usage.touched_bytes <= usage.live_bytes + 16 * page


@pytest.mark.parametrize("layout", ["windows", "experts"])
def test_commands_give_the_same_result_at_any_prefill_chunk(program, folders, layout):
    text = "".join(chr(32 + i * i % 90) for i in range(400))

    def results(chunk):
        common = [folders[layout], f"--prefill-chunk={chunk}"]
        generated = program.json(
            "generate",
            *common,
            "--prompt",
            text,
            "--temperature=0",
            "--max-tokens=70",
            "--ignore-eos",
        )
        scored = program.json("perplexity", *common, "-", "--context=300", stdin=text.encode())
        return generated["logprobs"], scored["perplexity"]

    expected = results(1000)
    assert all(results(chunk) == expected for chunk in (1, 39, 65))
