"""The build under test, and a small model to run on it."""

import ctypes
import gc
import os
import shutil
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies

import pytest
from mock_hub import running_hub
from program import Program
from serving import save_served_model

pytest_plugins = ["expected_skips"]
ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("WRITEHEAD_BUILD", ROOT / "build")).resolve()
os.environ["WRITEHEAD_LIBRARY"] = str(BUILD / "libwritehead.so")  # for the package in python/
# A shell has its background jobs ignore SIGINT, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure():
    """With no network, huggingface_hub would retry each file for 23 s before its test skips."""
    try:
        if not getproxies() and "HF_HUB_OFFLINE" not in os.environ:
            hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
            socket.getaddrinfo(urlsplit(hub).hostname, None)
    except socket.gaierror:
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """PyTorch and transformers import very many objects that are never freed, and the garbage
    collector would spend seconds going over them again and again."""
    gc.set_threshold(50_000)  # for the models' modules, which are imported later
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def engine(build):
    """libwritehead-engine, through which libwritehead's symbols are reached too."""
    library = ctypes.CDLL(str(build / "libwritehead-engine.so"))
    library.wh_last_error.restype = ctypes.c_char_p
    return library


@pytest.fixture(scope="session")
def program(build):
    return Program(build / "writehead")


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    from tiny_models import save_model  # PyTorch is slow to import, and not every test needs it.

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    return save_served_model(tmp_path_factory.mktemp("served"))


@pytest.fixture
def llama(saved_llama, tmp_path):
    """The folder of a small random model, which the test may change."""
    return shutil.copytree(saved_llama, tmp_path / "llama")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub(tmp_path, monkeypatch) as running:
        yield running
