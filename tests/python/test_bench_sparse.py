"""The benchmarks of sparse decoding and of selections, on a tiny model."""

from xml.etree import ElementTree

import torch
from transformers import AutoModelForCausalLM

from bench import selection
from bench.replay import Replay, Setting
from bench.sparse import Point, Result, draw, report

POINTS = [Point(Setting("int8"), 1.3, 0.0002, 1), Point(Setting("bf16", 0.05), 2, 0.001, 0.25)]
RESULTS = {"a<b>": Result(200, POINTS, 0.4)}


def test_a_replay_gives_the_models_own_predictions_and_sees_a_coarser_cache(saved_llama):
    tokens = torch.randint(2, 99, [70], generator=torch.Generator().manual_seed(0))
    replay = Replay(str(saved_llama), tokens.tolist(), steps=10)
    dense = replay.decode(Setting("bf16"))
    model = AutoModelForCausalLM.from_pretrained(saved_llama, dtype=torch.float32)
    want = model(tokens[None]).logits[0, -10:].double().log_softmax(-1)
    torch.testing.assert_close(dense.logprobs, want, rtol=0, atol=0.1)
    assert replay.decode(Setting("int4")).kl_from(dense) > 0 == dense.kl_from(dense)
    assert [call() for call in dense.calls(2)] == [0] * 2 * model.config.num_hidden_layers


def test_a_faster_and_rougher_setting_is_drawn_right_and_above():
    svg = ElementTree.fromstring(draw(RESULTS))
    exact, rough = ([float(dot.get(a)) for a in ("cx", "cy")] for dot in svg.findall("{*}circle"))
    assert rough[0] > exact[0] and rough[1] < exact[1]
    assert {"a<b>", "peer"} <= set(svg.itertext())
    assert "| bf16, sparse 0.05 | **2.00x**, 0.0010, 25% |" in report(RESULTS).splitlines()


def test_selections_are_timed_at_each_context(monkeypatch, capsys):
    options = "--keys", "128", "256", "--selected=64", "--rounds=1", "--seconds=0"
    monkeypatch.setattr("sys.argv", ["selection", *options])
    selection.main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(" | ")[0] for line in lines[-2:]] == ["| 128", "| 256"]
