"""scripts/check-abi lets the public headers grow, and fails on what would break a program."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RESERVED = "uint64_t reserved[2];"  # wh_tensor's, which other structs hold
GROWN = {RESERVED: "int added; uint64_t reserved[1];"}

# Replacements in base.h, and whether a compiled program survives them.
EDITS = {
    "a field in a reserved word": (GROWN, True),
    "fields in all of them": ({RESERVED: "double added[2];"}, True),
    "a new type at the end": ({"} wh_type;": "WH_ADDED } wh_type;"}, True),
    "a struct that is longer": ({RESERVED: "int added; " + RESERVED}, False),
    "a field in padding": ({"wh_type type;\n": "wh_type type; int added;\n"}, False),
    "a new field, and one retyped": (GROWN | {"int64_t head_stride": "double head_stride"}, False),
    "a renumbered type": ({"WH_F16,": "WH_ADDED, WH_F16,"}, False),
    "a lost function": ({"WH_API int wh_default_threads(void);": ""}, False),
}


@pytest.mark.skipif(not shutil.which("abidiff"), reason="abidiff is not installed")
@pytest.mark.parametrize("name", EDITS)
def test_only_compatible_edits_pass(tmp_path, name):
    edits, is_compatible = EDITS[name]
    for folder in "include", ".ci":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    header = tmp_path / "include/writehead/base.h"
    for old, new in edits.items():
        assert header.read_text().count(old) == 1
        header.write_text(header.read_text().replace(old, new))
    result = subprocess.run(
        [ROOT / "scripts/check-abi"], cwd=tmp_path, capture_output=True, text=True
    )
    assert not result.stderr
    assert (result.returncode == 0) == is_compatible, result.stdout
