"""Runs in vLLM's environment. Usage: vllm_generate.py JOB RESULT, both JSON files.

A job has the keywords of vllm.LLM, and batches of prompts that are run one after another."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def answer_of(result):
    (choice,) = result.outputs
    logprobs = [[(token, p.logprob) for token, p in step.items()] for step in choice.logprobs]
    return {"tokens": choice.token_ids, "logprobs": logprobs, "cached": result.num_cached_tokens}


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    engine = LLM(**job["engine"])
    sampling = SamplingParams(
        temperature=0, max_tokens=job["tokens"], ignore_eos=True, logprobs=10, detokenize=False
    )
    answers = [
        answer_of(result)
        for batch in job["batches"]
        for result in engine.generate([{"prompt_token_ids": ids} for ids in batch], sampling)
    ]
    Path(sys.argv[2]).write_text(json.dumps(answers))
