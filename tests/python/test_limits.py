"""Each row of docs/limits.md is refused, by its number, under a cap on memory and CPU time."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).resolve().parents[2] / "docs/limits.md"
ROWS = dict(re.findall(r"^\| (?!what )(.+) \| (.+) \|$", PAGE.read_text(), re.MULTILINE))
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "million": 10**6, None: 1}


def first_number(limit):
    """As it is written, and its value."""
    found = re.match(r"(2\^\d+|1e-?\d+|[\d,]+)(?: ([KMG]iB|million))?", limit)
    digits = found[1].replace(",", "")
    value = 2 ** int(digits[2:]) if "^" in digits else json.loads(digits)
    return found[0], value * UNITS[found[2]]


@pytest.fixture(scope="module")
def refusals(build, served_model, tmp_path_factory):
    if b"__asan_init" in (build / "libwritehead.so").read_bytes():
        pytest.skip("AddressSanitizer needs terabytes of address space")
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("limit_probes.py"), build, served_model],
        input=json.dumps({what: first_number(limit)[1] for what, limit in ROWS.items()}),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        cwd=tmp_path_factory.mktemp("limits"),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("what", ROWS)
def test_input_past_a_limit_is_refused_by_name(refusals, what):
    assert what in refusals, "this row needs a probe in limit_probes.py"
    message, words = refusals[what]
    written, value = first_number(ROWS[what])
    spellings = [words] if words else [written, str(value)]
    assert any(re.search(rf"(?<![\d.]){re.escape(s)}(?!\d)", message) for s in spellings), message
