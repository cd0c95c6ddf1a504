"""Speculation in the commands, and its benchmark. How much is drafted depends on timings, so the C
tests cover that."""

import json
import re
import sys

import pytest
from serving import COMPLETIONS, Server
from tiny_models import VOCABULARY, edit_tensors, save_model

from bench import speculation
from bench.command import BenchError

LONG = ["--prompt=abc", "--max-tokens=200", "--ignore-eos"]


def test_an_answer_is_that_of_plain_decoding(program, llama):
    # With so little from attention, a greedy answer soon goes round in circles.
    edit_tensors(llama, lambda all: {k: v / 1e4 if "o_proj" in k else v for k, v in all.items()})
    plain = program.json("generate", llama, *LONG, "--draft=0")
    assert plain["drafted_tokens"] == plain["accepted_tokens"] == 0
    for options in [], ["--draft=3"], ["--draft-model", llama]:
        result = program.json("generate", llama, *LONG, *options)
        assert result["drafted_tokens"] >= max(result["accepted_tokens"], 1)
        for key in "tokens", "logprobs", "text", "cache_bytes":
            assert result[key] == plain[key]


def test_the_closing_line_gives_the_acceptance(program, llama):
    line = program.run("generate", llama, *LONG, "--draft-model", llama).stderr.decode()
    assert re.search(r", accepted \d+ of [1-9]\d* drafted\n", line)


def test_a_draft_model_with_another_vocabulary_is_refused(program, llama, tmp_path):
    def refusal(folder):
        message = program.failure("generate", llama, *LONG, "--draft-model", folder)
        assert f"--draft-model {folder}: " in message
        return message

    larger = save_model(tmp_path / "larger", vocab_size=VOCABULARY + 1)
    assert f"vocabulary has {VOCABULARY + 1} tokens" in refusal(larger)
    path = save_model(tmp_path / "swapped") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    assert f"token {ids['b']} differs" in refusal(path.parent)
    assert "from 0 to 63" in program.failure("chat", llama, "--draft=64", code=2)


def test_the_server_counts_drafts_and_the_draft_models_pool(program, served_model):
    with Server(program.path, served_model, "--draft-model", served_model) as server:
        body = {"prompt": "abc", "max_tokens": 200, "temperature": 0, "logit_bias": {"7": 100}}
        assert server.fetch(COMPLETIONS, body)[0] == 200
        metrics = server.wait_idle()
    assert "the draft model has another pool of" in server.startup_log
    assert metrics["drafted_tokens_total"] >= metrics["accepted_tokens_total"] > 0
    assert metrics["steps_total"] + metrics["accepted_tokens_total"] == 200


def test_the_benchmark_times_each_workload(program, served_model, monkeypatch, capsys):
    sizes = ["--tokens=4", "--clients=2", "--rounds=1", "--threads=1"]
    words = [served_model, f"--program={program.path}", f"--draft-model={served_model}", *sizes]
    monkeypatch.setattr(sys, "argv", ["speculation", *map(str, words)])
    speculation.main()
    rows = re.findall(
        r"^\| (.+?) \| (n-grams|draft model) \|.*x \|$", capsys.readouterr().out, re.M
    )
    assert len(set(rows)) == 10 and rows[-1] == ("2 clients", "draft model")


def test_the_benchmark_refuses_an_answer_that_differs():
    runs = {"plain": [speculation.Run(10, 0, 0, [1])], "n-grams": [speculation.Run(25, 8, 6, [1])]}
    assert "| 10.0 | 25.0 | 75% | 2.50x |" in speculation.report({"editing": runs}, "model")
    runs["n-grams"] = [speculation.Run(25, 8, 6, [2])]
    with pytest.raises(BenchError, match="differs"):
        speculation.report({"editing": runs}, "model")
