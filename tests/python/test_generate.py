"""writehead generate, on small random models whose tokens are single bytes."""

import re
import subprocess

import pytest
import torch
from tiny_models import (
    CONTEXT,
    END,
    edit_json,
    edit_tensors,
    load_reference,
    load_tokenizer,
    reference_logits,
    save_model,
)
from transformers import RepetitionPenaltyLogitsProcessor

PROMPT = "Keys and values, shared by every head. " * 4


def generate(program, folder, *options, prompt=PROMPT, count=40):
    return program.json("generate", folder, "--prompt", prompt, f"--max-tokens={count}", *options)


def reference_rows(folder, result):
    """The logits from which each generated token was chosen."""
    prompt = result["prompt_tokens"]
    ids = prompt + result["tokens"][:-1]
    return reference_logits(load_reference(folder), ids)[len(prompt) - 1 :]


def test_greedy_takes_the_likeliest_token_that_exists(program, llama):
    result = generate(program, llama, "--ignore-eos")
    rows = reference_rows(llama, result)
    assert result["prompt_tokens"] == load_tokenizer(llama).encode(PROMPT).ids
    assert rows.argmax(1).max() > END
    assert result["tokens"] == rows[:, : END + 1].argmax(1).tolist()
    assert (len(result["tokens"]), result["finish_reason"]) == (40, "length")


def test_logprobs_are_the_models_own_before_temperature(program, llama):
    result = generate(program, llama, "--temperature=3", "--top-k=50", "--seed=1", "--ignore-eos")
    expected = reference_rows(llama, result).log_softmax(1)[range(40), result["tokens"]]
    assert result["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("option", ["--top-k=3", "--top-p=0.2", "--top-p=0"])
def test_samples_stay_within_top_k_and_top_p(program, llama, option):
    result = generate(program, llama, option, "--seed=1", "--ignore-eos")
    p = reference_rows(llama, result)[:, : END + 1].softmax(1)
    likelier = p > p[range(40), result["tokens"]][:, None]
    if option == "--top-p=0.2":
        assert 0.1 < (p * likelier).sum(1).max() < 0.2
    else:
        assert likelier.sum(1).max() == (2 if option == "--top-k=3" else 0)


def test_samples_stay_within_min_p(program, llama):
    result = generate(program, llama, "--min-p=0.3", "--seed=1", "--ignore-eos")
    p = reference_rows(llama, result)[:, : END + 1].softmax(1)
    assert 0.3 <= (p[range(40), result["tokens"]] / p.amax(1)).min() < 0.5


def test_the_repetition_penalty_is_that_of_transformers(program, llama):
    result = generate(program, llama, "--repetition-penalty=1.5", "--ignore-eos")
    ids, start = torch.tensor([result["prompt_tokens"] + result["tokens"]]), len(PROMPT)
    penalize = RepetitionPenaltyLogitsProcessor(1.5)
    rows = reference_rows(llama, result)[:, None, : END + 1]
    expected = [penalize(ids[:, : start + i], row).argmax().item() for i, row in enumerate(rows)]
    assert result["tokens"] == expected != rows.argmax(2)[:, 0].tolist()


def test_the_text_ends_where_the_stop_string_would_begin(program, llama):
    options = "--temperature=9", "--seed=1", "--ignore-eos"
    text = generate(program, llama, *options, count=90)["text"]
    stop = re.search("[!-~]{2}", text[10:])[0]
    result = generate(program, llama, *options, f"--stop={stop}", count=90)
    assert (result["text"], result["finish_reason"]) == (text[: text.index(stop)], "stop")
    for stops in [stop, "never said"], ["never said", stop]:
        several = [f"--stop={each}" for each in stops]
        assert generate(program, llama, *options, *several, count=90)["text"] == result["text"]
    assert "at most 64 times" in program.failure("generate", llama, *["--stop=a"] * 65, code=2)


def test_a_seed_repeats_a_sample_and_the_default_seed_varies(program, llama):
    first, second = (generate(program, llama, "--temperature=5", "--ignore-eos") for _ in range(2))
    again = generate(program, llama, "--temperature=5", "--ignore-eos", f"--seed={first['seed']}")
    assert again["tokens"] == first["tokens"] != second["tokens"]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", ["f32", "f16", "bf16"])
def test_bits_do_not_depend_on_threads_or_chunks(program, tmp_path, family, kind):
    folder = save_model(tmp_path, family, max_position_embeddings=1024)
    common = [f"--weights={kind}", f"--kv={kind}", "--temperature=1", "--seed=7", "--ignore-eos"]
    results = [
        generate(
            program, folder, *common, f"--threads={t}", f"--prefill-chunk={c}", prompt=PROMPT * 4
        )
        for t, c in [(1, 1000), (2, 1), (3, 7), (2, 64), (1, 257)]
    ]
    assert all(result["logprobs"] == results[0]["logprobs"] for result in results)


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 200])
def test_the_stream_is_the_whole_utf8_of_the_tokens(program, llama, count):
    options = ["--prompt=é", f"--max-tokens={count}", "--temperature=9", "--seed=3", "--ignore-eos"]
    result = program.json("generate", llama, *options)
    assert max(result["tokens"]) <= END
    assert result["text"] == load_tokenizer(llama).decode(result["tokens"], False)
    assert program.run("generate", llama, *options).stdout.decode() == result["text"] + "\n"


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_any_listed_eos_stops_the_text_and_stays_out_of_it(program, llama, file):
    tokens = generate(program, llama, "--ignore-eos")["tokens"]
    stop = tokens.index(tokens[6])
    if file == "config.json":
        (llama / "generation_config.json").unlink()
    edit_json(llama / file, eos_token_id=[END + 1, float(tokens[stop])])
    result = generate(program, llama)
    assert (result["tokens"], result["finish_reason"]) == (tokens[: stop + 1], "stop")
    assert result["text"] == load_tokenizer(llama).decode(tokens[:stop], False)
    assert generate(program, llama, "--ignore-eos")["tokens"] == tokens


def test_ids_without_a_token_are_not_sampled_even_if_likeliest(program, llama):
    def favour_padding(tensors):
        tensors["lm_head.weight"][END + 1 :] *= 20
        return tensors

    edit_tensors(llama, favour_padding)
    result = generate(program, llama, "--temperature=1.2", "--seed=1", "--ignore-eos")
    assert max(result["tokens"]) <= END and max(result["logprobs"]) < -10


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_generation_stops_at_the_end_of_the_context(program, tmp_path, family):
    folder = save_model(tmp_path, family)
    for room in [3, 0]:
        prompt = "a" * (CONTEXT - room)
        result = generate(program, folder, "--ignore-eos", prompt=prompt, count=2**31 - 1)
        assert (len(result["tokens"]), result["finish_reason"]) == (room, "context")


def test_a_prompt_past_the_context_is_refused_before_the_weights_are_needed(program, llama):
    (llama / "model.safetensors").unlink()
    message = program.failure("generate", llama, "--prompt", "a" * (CONTEXT + 1))
    assert f"{CONTEXT + 1} tokens" in message and f"context is {CONTEXT}" in message


def test_an_empty_prompt_starts_from_bos_if_there_is_one(program, llama):
    assert generate(program, llama, prompt="")["prompt_tokens"] == [END]
    for path in llama.glob("*config.json"):
        edit_json(path, bos_token_id=None)
    assert "empty" in program.failure("generate", llama, "--prompt=")


def test_a_prompt_token_that_the_model_lacks_is_an_error(program, llama):
    edit_json(llama / "config.json", vocab_size=END)
    assert f"vocab_size is {END}" in program.failure("generate", llama, "--prompt=<|end|>")


@pytest.mark.parametrize("prompt", ["--json", "a=b", " two\r\nlines\n", "%s !#:+ \\n"])
def test_the_prompt_is_taken_as_it_is(program, llama, prompt):
    expected = load_tokenizer(llama).encode(prompt).ids
    assert generate(program, llama, prompt=prompt, count=0)["prompt_tokens"] == expected


def test_the_prompt_may_come_from_a_file_or_stdin(program, llama, tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_text("één\ntwee\n", encoding="utf-8-sig", newline="\r\n")
    expected = load_tokenizer(llama).encode("één\ntwee\n").ids
    for source, stdin in [(path, b""), ("-", path.read_bytes())]:
        result = program.json("generate", llama, "--prompt-file", source, stdin=stdin)
        assert result["prompt_tokens"] == expected


def test_a_checkpoints_own_sampling_is_suggested_unless_the_user_chose(program, llama):
    (llama / "generation_config.json").write_text('{"do_sample": true, "top_p": 0.8, "top_k": 20}')
    command = ["generate", llama, "--prompt=a", "--max-tokens=1"]
    assert b"suggests --temperature 1 --top-k 20 --top-p 0.8\n" in program.run(*command).stderr
    assert b"suggests" not in program.run(*command, "--temperature=0").stderr


def test_types_may_be_spelt_as_other_programs_do(program, llama):
    result = generate(program, llama, "--weights=BFloat16", "--kv=fp16", count=1)
    assert (result["weights"], result["kv"]) == ("bf16", "f16")


def test_the_closing_line_gives_speeds_and_the_cache_size(program, tmp_path):
    folder = save_model(tmp_path, dtype=torch.bfloat16, head_dim=64)
    result = program.run("generate", folder, "--prompt=abc", "--max-tokens=70", "--ignore-eos")
    kib = 128 * 2 * 2 * (64 + 64) * 2 // 1024  # two pages, two layers, two KV heads, bf16
    line = rf"prefill 3 tokens at [\d.]+/s, decode 70 tokens at [\d.]+/s, cache {kib}.0 KiB .*\n"
    assert re.fullmatch(line, result.stderr.decode())


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3"])
def test_the_engines_example_continues_each_prompt_as_generate_does(program, tmp_path, family):
    folder, prompts = save_model(tmp_path, family), ["first", "second " * 20, "second " * 30]
    example = [program.path.parent / "tests/batch", folder, *prompts]
    output = subprocess.run(example, capture_output=True, check=True).stdout.decode()
    events = re.findall(r"(first|(?:second )+) -> (.*?)\n(?=first|second|\Z)", output, re.S)
    for prompt in prompts:
        alone = generate(program, folder, "--temperature=0.8", "--seed=1", prompt=prompt, count=8)
        assert "".join(text for name, text in events if name == prompt) == alone["text"] != ""
