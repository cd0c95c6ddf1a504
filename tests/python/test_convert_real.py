"""writehead convert on a published model. It is skipped if that cannot be fetched."""

import math
from pathlib import Path

from conversions import convert
from test_model_real import TEXT, fetch

CALIBRATION = Path(__file__).resolve().parents[2] / "docs/architecture.md"


def test_calibration_halves_what_mean_pooling_loses(program, tmp_path):
    source = fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    (tmp_path / "text").write_text(TEXT)
    options = "--evaluation", tmp_path / "text", "--calibration", CALIBRATION
    rises = {}
    for method in "mean", "calibrated":
        quick = "--method", method, "--tokens", "1024", "--context", "128"
        report = convert(program, source, tmp_path / method, 1, *options, *quick)
        rises[method] = math.log(report["perplexity_after"] / report["perplexity_before"])
    assert rises["calibrated"] < rises["mean"] / 2
