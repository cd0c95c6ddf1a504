"""writehead bench model, and the script that sets it against llama-bench."""

import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from tiny_models import CONTEXT, save_model

ROOT = Path(__file__).resolve().parents[2]
QUICK = "bench", "model", "--seconds=0"


def test_each_batch_and_length_is_timed_and_its_bytes_are_counted(program, llama):
    (llama / "tokenizer.json").unlink()
    options = "--batch=1,3", "--tokens=0,100", "--decode=4", "--prefill-chunk=64", "--kv=bf16"
    report = program.json(*QUICK, llama, *options)
    tensors = load_file(llama / "model.safetensors")
    matrices = [t for name, t in tensors.items() if t.dim() == 2 and "embed" not in name]
    weights, parameters = sum(t.nbytes for t in matrices), sum(t.numel() for t in matrices)
    token_bytes = 2 * 2 * 2 * 16 * 2  # layers, K and V, KV heads, width, bf16
    cases = report["cases"]
    assert [(c["batch"], c["tokens"]) for c in cases] == [(1, 0), (1, 100), (3, 0), (3, 100)]
    for case in cases:
        assert case["step_bytes"] == weights + case["batch"] * (case["tokens"] + 2) * token_bytes
        bound = case["batch"] * case["bytes_per_second"] / case["step_bytes"]
        assert case["decode_bound_tokens_per_second"] == pytest.approx(bound)
        assert case["step_operations"] == 2 * parameters * case["batch"]
        bound = case["batch"] * case["operations_per_second"] / case["step_operations"]
        assert case["arithmetic_bound_tokens_per_second"] == pytest.approx(bound)
        assert case["decode_tokens_per_second"] > 0
        assert (case["prefill_tokens_per_second"] is None) == (case["tokens"] == 0)


def test_a_step_counts_each_matrix_in_its_own_type(program, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "vocab_size": 1024, "head_dim": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = save_model(tmp_path, "qwen3_moe", num_experts=8, num_experts_per_tok=2, **sizes)
    options = "--weights=int4", "--kv=bf16", "--batch=1,2", "--tokens=0", "--decode=2"
    int4, int8 = 4.625 / 8, 1 + 4 / 256  # bytes a weight, with its share of the scales
    always = (256 + 128 + 128 + 256) * 256 * int4 + 8 * 256 * 4 + 1024 * 256 * int8
    expert, token = 3 * 256 * 256 * int4, 2 * 128 * 2
    one, two = (case["step_bytes"] for case in program.json(*QUICK, model, *options)["cases"])
    assert one == always + 2 * expert + token
    assert two == always + 3.5 * expert + 2 * token  # two tokens share half an expert on average


def test_the_default_lengths_are_cut_to_the_context_of_a_windowed_model(program, tmp_path):
    table = program.run(*QUICK, save_model(tmp_path, "mistral"), "--weights=int8").stdout.decode()
    assert "int8 weights, f32 cache" in table
    assert [line.split()[1] for line in table.splitlines()[3:]] == ["0", str(CONTEXT - 32)]


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ("--tokens=4,096", 2, "without commas"),
        ("--tokens=1,,2", 2, "--tokens"),
        ("--batch=0", 2, "--batch"),
        ("--batch=" + "1," * 16 + "1", 2, "at most 16"),
        ("--tokens=0 --decode=0", 2, "nothing to time"),
        ("--weights=q8_0", 2, "f32, f16, bf16, int8, int4"),
        ("--tokens=1k", 1, "--tokens 1024 and --decode 32 pass the model's context of 256"),
    ],
)
def test_a_bad_case_is_refused_with_its_cause(program, saved_llama, options, code, cause):
    assert cause in program.failure(*QUICK, saved_llama, *options.split(), code=code)


FAKE_PEER = """
import json, sys
fast = sys.argv[sys.argv.index("-ctk") + 1] == "bf16"
rows = [(8, 0, 1e12 if fast else 1), (0, 2, 0.125 if fast else 0.5), (9, 2, 0.25)]
print(json.dumps([dict(zip(["n_prompt", "n_gen", "avg_ts"], row)) for row in rows]))
"""


def test_each_row_is_set_against_the_peers_faster_cache(program, saved_llama, tmp_path):
    peer = tmp_path / "bin/llama-bench"
    peer.parent.mkdir()
    peer.write_text(f"#!{sys.executable}{FAKE_PEER}")
    peer.chmod(0o755)
    command = [sys.executable, "-m", "bench.model", saved_llama, "--program", program.path]
    options = f"--peer={tmp_path} --bf16={peer} --prefill 8 --depth 0 9 --decode=2 --rounds=2"
    done = subprocess.run([*command, *options.split()], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, figures = (
        [line.strip("| ").split(" | ") for line in part.splitlines()[2:]]
        for part in done.stdout.split("\n\n")
    )
    assert [(row[1], row[4], float(row[5].strip("*x")) > 1) for row in figures] == [
        ("prefill 8", "bf16", False),
        ("decode at 0", "f16", True),
        ("decode at 9", "f16", True),
    ]


FAKE_PEERS = """
import json, sys
if "-rtr" in sys.argv:
    rows = [(8, 0, 0, 1), (9, 2, 0, 4)]
else:
    rows = [(0, 2, 9, 3), (0, 2, 9, 2)] if "-d" in sys.argv else [(8, 0, 0, 1e12)]
print(json.dumps([dict(zip(["n_prompt", "n_gen", "n_depth", "avg_ts"], row)) for row in rows]))
"""


def test_a_gguf_file_is_set_against_the_faster_of_two_peers(program, saved_llama, tmp_path):
    peer = tmp_path / "llama-bench"
    peer.write_text(f"#!{sys.executable}{FAKE_PEERS}")
    peer.chmod(0o755)
    command = [sys.executable, "-m", "bench.gguf_files", saved_llama, "--program", program.path]
    options = f"--ik={peer} --llama={peer} --prefill 8 --depth 9 --decode=2 --rounds=1"
    done = subprocess.run([*command, *options.split()], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    _, prefill, decode = done.stdout.split("\n\n")[1].splitlines()[2].strip("| ").split(" | ")
    assert prefill.endswith(", 1.0, 1,000,000,000,000: **0.00x**")
    assert ", 4.0, 3.0: " in decode
