"""CI's rules for the tests themselves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPS = {
    "call": "def test_a(): pytest.skip('why')",
    "mark": "@pytest.mark.skip('why')\ndef test_a(): pass",
    "module": "pytest.skip('why', allow_module_level=True)",
    "xfail": "@pytest.mark.xfail\ndef test_a(): assert False",
}


@pytest.mark.parametrize("kind", SKIPS)
@pytest.mark.parametrize("listed", ["test_skips.py*", "test_other.py*"])
def test_only_a_listed_skip_passes(tmp_path, kind, listed):
    (tmp_path / "test_skips.py").write_text(f"import pytest\n{SKIPS[kind]}\n")
    (tmp_path / "test_passes.py").write_text("def test_b(): pass\n")
    (tmp_path / "list").write_text(f"# a comment\n{listed}  its reason\n")
    environment = os.environ | {
        "WRITEHEAD_EXPECTED_SKIPS": "list",
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "expected_skips"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    is_listed = listed == "test_skips.py*"
    assert (done.returncode == 0) == is_listed, done.stdout
    assert ("was skipped, and is not in list" in done.stdout) != is_listed


def test_each_test_has_a_time_limit(pytestconfig):
    assert float(pytestconfig.getini("timeout")) > 0
