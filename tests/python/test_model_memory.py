"""The memory that loading a model takes."""

import pytest
from tiny_models import save_model


@pytest.fixture(scope="module")
def mostly_embedding(tmp_path_factory):
    """200 MB in f32, nearly all in one matrix."""
    folder = tmp_path_factory.mktemp("embedding")
    return save_model(folder, vocab_size=1 << 19, tie_word_embeddings=True)


@pytest.mark.parametrize("weights", ["f32", "bf16"])
def test_a_matrix_is_not_resident_twice_while_it_is_packed(program, mostly_embedding, weights):
    command = ["generate", mostly_embedding, "--prompt=a", "--max-tokens=1", f"--weights={weights}"]
    result = program.json(*command)
    bound = 1.15 * (result["weight_bytes"] + result["cache_bytes"]) + 100e6
    assert program.peak_bytes(*command) < bound


def test_small_matrices_do_not_bring_their_neighbours_back(program, tmp_path):
    """Reading one expert maps the pages around it, which may have been evicted already."""
    sizes = {"hidden_size": 384, "moe_intermediate_size": 256, "num_hidden_layers": 13}
    save_model(tmp_path, "deepseek_v3", **sizes)
    command = ["generate", tmp_path, "--prompt=a", "--max-tokens=1"]
    assert program.peak_bytes(*command) < program.json(*command)["weight_bytes"] + 45e6
