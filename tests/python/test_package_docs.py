"""The manual's Python examples run, and their assertions hold."""

import pytest
import torch.distributed as dist
from doc_examples import PAGES, examples_of


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)])
def test_the_examples_run(page, one_rank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples_of(page):
        try:
            exec(compile(example, page, "exec"), names)
        except OSError as error:
            if "from_pretrained" not in example:
                raise
            pytest.skip(f"the hub cannot be reached: {error}")
