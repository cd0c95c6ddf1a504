"""The script that times llama.cpp with the ggml plug-in, on a stand-in for llama-bench."""

import subprocess
import sys

from doc_examples import ROOT

# Flash attention is the faster in prefill, and the slower in decode. Only f16 uses the plug-in.
FAKE_PEER = """
import json, os, sys
given = dict(zip(sys.argv, sys.argv[1:]))
plugged = bool(os.environ["LD_PRELOAD"]) and given["-ctk"] == "f16"
if plugged:
    print("writehead: version 0 is computing flash attention", file=sys.stderr)
decodes = given["-n"] != "0"
speed = 600 if plugged else 100 if (given["-fa"] == "on") == decodes else 300 - 100 * decodes
test = {"n_prompt": int(given["-p"]), "n_gen": int(given["-n"]), "n_depth": int(given.get("-d", 0))}
print(json.dumps([test | {"samples_ts": [1] * (given["-r"] != "1") + [speed]}]))
"""


def run_script(build, folder, *options):
    (folder / "bin").mkdir()
    (folder / "bin/llama-bench").write_text(f"#!{sys.executable}{FAKE_PEER}")
    (folder / "bin/llama-bench").chmod(0o755)
    command = [sys.executable, "-m", "bench.plugin", "small.gguf", "--peer", folder, "--threads=2"]
    command += ["--plugin", build / "libwritehead.so", "--rounds=1", "--prefill=4096", "--depth=9"]
    return subprocess.run([*command, *options], cwd=ROOT, capture_output=True, text=True)


def test_each_test_is_set_against_its_fastest_stock_setting(build, tmp_path):
    lines = run_script(build, tmp_path).stdout.splitlines()
    assert "| prefill 4,096 | 300 | 100 | 100 | 600 (**2.00x**) |" in lines
    assert "| decode at 9 | 100 | 200 | 200 | 600 (**3.00x**) |" in lines


def test_a_run_that_did_not_use_the_plug_in_is_an_error(build, tmp_path):
    done = run_script(build, tmp_path, "--caches", "q5_1")
    assert done.returncode == 1 and "plug-in q5_1 ran the wrong attention" in done.stderr
