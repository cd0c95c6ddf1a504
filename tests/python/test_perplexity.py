"""writehead perplexity, on small random models whose tokens are single bytes."""

import math

import pytest
import torch
from tiny_models import CONTEXT, load_reference, load_tokenizer, save_model

TEXT = "".join(f"Línea {i}: {i * i} keys.\n" for i in range(40))


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("context", "length"), [(None, 700), (100, 300), (100, 301), (2, 9)])
@torch.no_grad()
def test_each_window_is_scored_as_transformers_would(program, tmp_path, family, context, length):
    folder, text = save_model(tmp_path, family), TEXT.replace("í", "i")[:length]
    reference, ids = load_reference(folder), torch.tensor([load_tokenizer(folder).encode(text).ids])
    windows = [w for w in ids.split(context or CONTEXT, dim=1) if w.shape[1] > 1]
    tokens = sum(w.shape[1] - 1 for w in windows)
    loss = sum(reference(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows)

    options = [f"--context={context}"] if context else []
    result = program.json("perplexity", folder, "-", *options, stdin=text.encode())
    assert (result["tokens"], result["file_tokens"]) == (tokens, length)
    assert result["perplexity"] == pytest.approx(math.exp(loss / tokens), rel=1e-5)


def test_bits_do_not_depend_on_threads_or_chunks(program, llama, text_file):
    results = [
        program.json("perplexity", llama, text_file, f"--threads={t}", f"--prefill-chunk={c}")
        for t, c in [(1, 1000), (2, 1), (3, 37)]
    ]
    assert results[0] == results[1] == results[2]


def test_the_plain_result_is_one_line(program, llama, text_file):
    expected = program.json("perplexity", llama, text_file)
    line = "perplexity {perplexity:.4f} over {tokens} tokens, in windows of {context}\n"
    assert program.run("perplexity", llama, text_file).stdout.decode() == line.format(**expected)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_a_bom_and_line_endings_change_nothing(program, llama, text_file, encoding, newline):
    expected = program.json("perplexity", llama, text_file)
    text_file.write_text(TEXT, encoding=encoding, newline=newline)
    assert program.json("perplexity", llama, text_file) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_refused_with_the_files_name(program, llama, text_file, encoding):
    text_file.write_text(TEXT, encoding=encoding)
    message = program.failure("perplexity", llama, text_file)
    assert str(text_file) in message and "UTF-8" in message


def test_files_that_cannot_be_scored_are_named(program, llama, tmp_path):
    assert "absent: No such file" in program.failure("perplexity", llama, tmp_path / "absent")
    assert "Is a directory" in program.failure("perplexity", llama, tmp_path)
    for text in [b"", b"a"]:
        assert "too short" in program.failure("perplexity", llama, "-", stdin=text)
    assert "256 MiB" in program.failure("perplexity", llama, "-", stdin=b"a" * (2**28 + 1))


def test_a_window_past_the_models_context_is_refused(program, llama, text_file):
    message = program.failure("perplexity", llama, text_file, f"--context={CONTEXT + 1}")
    assert f"is {CONTEXT + 1}" in message and f"is {CONTEXT}" in message


def test_memory_does_not_grow_as_context_times_vocabulary(program, tmp_path, text_file):
    sizes = {"vocab_size": 100_000, "hidden_size": 24, "max_position_embeddings": 2048}
    folder = save_model(tmp_path / "wide", **sizes)
    text_file.write_text("a" * 2048)
    peak = program.peak_bytes("perplexity", folder, text_file, "--prefill-chunk=2048")
    assert peak < 2048 * 100_000 * 4 / 5
