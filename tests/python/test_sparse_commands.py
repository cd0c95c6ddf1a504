"""--sparse in the commands. A small random model needs a large share to leave keys out."""

import json
import math
import random
import re
import string

import pytest
from serving import COMPLETIONS, Server
from tiny_models import edit_tensors, save_model

PROMPT = "".join(random.Random(0).choices(string.ascii_letters, k=1500))
SPARSE = "--sparse=0.6"
LETTERS = {str(token): 100 for token in range(64, 90)}  # a to z


def generate(program, folder, *options):
    words = ["--prompt", PROMPT, "--max-tokens=40", "--ignore-eos", *options]
    return program.json("generate", folder, *words)


def with_larger_queries(tensors):
    """Or MLA's attention would be flat, and then every key is read."""
    return {name: x * 4 if "q_b_proj" in name else x for name, x in tensors.items()}


def test_the_prompt_is_exact_and_the_answer_reads_less(program, served_model):
    dense, sparse = generate(program, served_model), generate(program, served_model, SPARSE)
    assert (dense["sparse"], dense["share_read"]) == (0, 1)
    assert sparse["sparse"] == 0.6 and 0.1 < sparse["share_read"] < 0.9
    assert sparse["logprobs"][0] == dense["logprobs"][0]
    assert sparse["logprobs"][1:] != dense["logprobs"][1:]
    assert sparse["cache_bytes"] > dense["cache_bytes"]
    line = program.run("generate", served_model, "--prompt", PROMPT, "--ignore-eos", SPARSE).stderr
    assert re.search(rb", read [\d.]+% of the keys", line)


def test_one_snapshot_serves_sparse_and_dense_runs(program, served_model, tmp_path):
    snapshot = f"--snapshot={tmp_path / 'prompt.kv'}"
    generate(program, served_model, SPARSE, snapshot)
    for options in [SPARSE], []:
        result = generate(program, served_model, snapshot, *options)
        assert result["reused_tokens"] == len(PROMPT) - 1
        assert result["logprobs"] == generate(program, served_model, *options)["logprobs"]


def test_the_server_keeps_no_sparse_page_and_counts_the_keys(program, served_model):
    def complete(prompt, **fields):
        body = {"prompt": prompt, "temperature": 0, "logit_bias": LETTERS, "logprobs": 0} | fields
        return json.loads(server.fetch(COMPLETIONS, body)[2])

    with Server(program.path, served_model, SPARSE) as server:
        longer = PROMPT + complete(PROMPT, max_tokens=200)["choices"][0]["text"]
        second, apart = complete(longer), complete(longer, cache_salt="apart")
        metrics = server.wait_idle()
    assert second["usage"]["prompt_tokens"] == len(PROMPT) + 200
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == len(PROMPT) // 64 * 64
    assert second["choices"] == apart["choices"]
    assert 0 < metrics["sparse_keys_read_total"] < metrics["sparse_keys_total"]


def test_perplexity_scores_an_answer_as_it_was_decoded(program, served_model):
    with Server(program.path, served_model, SPARSE) as server:
        body = {"prompt": PROMPT, "max_tokens": 70, "logit_bias": LETTERS, "logprobs": 0, "seed": 1}
        answer = json.loads(server.fetch(COMPLETIONS, body)[2])["choices"][0]

    def score(*options):
        text = (PROMPT + answer["text"]).encode()
        return program.json(
            "perplexity", served_model, "-", "--score-last=70", *options, stdin=text
        )

    sparse, dense = score(SPARSE), score()
    assert sparse["tokens"] == dense["tokens"] == 70
    loss = -sum(answer["logprobs"]["token_logprobs"]) / 70
    assert sparse["perplexity"] == pytest.approx(math.exp(loss), rel=1e-9)
    assert sparse["baseline_perplexity"] == dense["perplexity"] != sparse["perplexity"]
    assert sparse["kl"] > 0 and sparse["share_read"] < 0.9 and sparse["bytes_ratio"] > 1
    assert score(SPARSE, "--prefill-chunk=7", "--threads=3") == sparse
    mixed = score(SPARSE, "--kv=int8", "--baseline-kv=f32")
    assert mixed["baseline_perplexity"] == dense["perplexity"]


def test_the_plan_counts_the_sketch(program, served_model):
    plan = program.json("plan", served_model, "--kv=f32", f"--tokens={len(PROMPT) + 39}", SPARSE)
    assert plan["allocated_bytes"] == generate(program, served_model, SPARSE)["cache_bytes"]


@pytest.mark.parametrize("value", ["1", "-0.1", "nan", "0.999999999", "2%"])
def test_a_share_out_of_range_is_a_usage_error(program, served_model, value):
    message = program.failure("chat", served_model, f"--sparse={value}", code=2)
    assert "--sparse" in message and "from 0 to less than 1" in message


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("falcon", {"alibi": True}),
        ("deepseek_v3", {}),
        ("gemma3_text", {"query_pre_attn_scalar": 6}),
        ("mistral", {"sliding_window": 1300}),
    ],
)
def test_other_kinds_of_attention_keep_their_bits_in_any_chunks(
    program, tmp_path, family, settings
):
    folder = save_model(tmp_path, family, max_position_embeddings=2048, **settings)
    edit_tensors(folder, with_larger_queries)
    words = ["perplexity", folder, "-", "--score-last=70", SPARSE]
    whole, single = (
        program.json(*words, f"--prefill-chunk={chunk}", stdin=PROMPT.encode())
        for chunk in (256, 1)
    )
    assert whole == single and whole["share_read"] < 1
