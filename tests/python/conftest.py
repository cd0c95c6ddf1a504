"""Where the tests find the build."""

import ctypes
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("WRITEHEAD_BUILD", ROOT / "build")).resolve()


@pytest.fixture(scope="session")
def engine(build):
    """libwritehead-engine, through which libwritehead's symbols are reached too."""
    library = ctypes.CDLL(str(build / "libwritehead-engine.so"))
    library.wh_last_error.restype = ctypes.c_char_p
    return library
