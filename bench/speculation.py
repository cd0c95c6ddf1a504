"""Times decoding with speculation against `--draft 0`, and checks that the answers are equal."""

import argparse
import statistics
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.command import BenchError, Parser, count, progress, run_command
from bench.program import Program
from bench.rounds import interleave
from bench.serve_load import HOST, measure, running
from bench.speculation_texts import EDIT, FREE, QUOTE
from bench.tables import counted, figure, heading, paragraphs, summary_table, table, times

# Each is a message, and the options for its answer.
MESSAGES = {
    "quoting": [QUOTE],
    "editing": [EDIT],
    "free text": [FREE[0]],
    "sampled": [FREE[0], "--temperature=1", "--seed=1", "--ignore-eos"],
}
WORKLOADS = *MESSAGES, "clients"
PLAIN, NGRAMS, DRAFT_MODEL = "plain", "n-grams", "draft model"


@dataclass(frozen=True)
class Run:
    tokens_per_second: float
    drafted: int
    accepted: int
    answer: Any = None  # its ids and logprobs, where they are known


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.program = Program(options.program, options.threads)
        self.model = [options.model, f"--weights={options.weights}"]
        self.model.append(f"--threads={self.program.threads}")
        self.drafting = {PLAIN: ["--draft=0"], NGRAMS: []}
        if options.draft_model:
            self.drafting[DRAFT_MODEL] = ["--draft-model", options.draft_model]

    def generate(self, message: list[str], tokens: int, drafts: str) -> Any:
        words = ["--chat", "--prompt", *message, f"--max-tokens={tokens}", *self.drafting[drafts]]
        return self.program.json("generate", *self.model, *words)

    def answer(self, message: list[str], drafts: str) -> Run:
        result = self.generate(message, self.options.tokens, drafts)
        if len(result["tokens"]) < 2:
            raise BenchError("an answer ended at its first token")
        speed = (len(result["tokens"]) - 1) / result["decode_seconds"]
        answer = result["tokens"], result["logprobs"]
        return Run(speed, result["drafted_tokens"], result["accepted_tokens"], answer)

    def serve(self, prompts: list[list[int]], drafts: str) -> Run:
        with running([self.program.path, "serve", *self.model, *self.drafting[drafts]]) as port:
            result = measure(port, [[prompt] for prompt in prompts], self.options.tokens // 2 + 1)
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://{HOST}:{port}/metrics") as reply:
                metrics = dict(line.split()[:2] for line in reply.read().decode().splitlines())
        counts = (int(metrics[f"writehead_{n}_tokens_total"]) for n in ("drafted", "accepted"))
        return Run(result.tokens_per_second, next(counts), next(counts))

    def compare(self, workload: str) -> dict[str, list[Run]]:
        progress(workload)
        rounds = self.options.rounds
        if workload in MESSAGES:
            return interleave(self.drafting, lambda d: self.answer(MESSAGES[workload], d), rounds)
        messages = FREE[: self.options.clients]
        prompts = [self.generate([message], 0, PLAIN)["prompt_tokens"] for message in messages]
        return interleave(self.drafting, lambda drafts: self.serve(prompts, drafts), rounds)


def report(results: dict[str, dict[str, list[Run]]], model: str) -> str:
    """A speed-up is the median of the rounds' own ratios, which a drifting machine moves least."""
    rows, summary = [], {}
    for workload, by_drafts in results.items():
        plain = by_drafts[PLAIN]
        for drafts, runs in by_drafts.items():
            if any(run.answer != plain[0].answer for run in runs):
                raise BenchError(f"{workload}: an answer with {drafts} differs from the plain one")
            if drafts == PLAIN:
                continue
            speeds = [[run.tokens_per_second for run in own] for own in (plain, runs)]
            ratio = times(statistics.median(b / a for a, b in zip(*speeds, strict=True)))
            drafted = sum(run.drafted for run in runs)
            accepted = f"{sum(run.accepted for run in runs) / drafted:.0%}" if drafted else "-"
            medians = [figure(statistics.median(own)) for own in speeds]
            rows.append([workload, drafts, *medians, accepted, ratio])
            if drafts == NGRAMS and workload == "quoting":
                summary[f"Speculation, {model} quoting its prompt, against plain decoding"] = ratio
    header = ["workload", "drafts", "plain", "drafting", "accepted", "speed-up"]
    return paragraphs(table(header, rows, labels=2), summary_table(summary))


def main() -> None:
    parser = Parser("bench.speculation", __doc__)
    add = parser.add
    parser.add_model()
    parser.add_program()
    add("--draft-model", "also time drafts from this one", metavar="MODEL")
    add("--weights", "the model's type", default="bf16", metavar="TYPE")
    add("--workloads", "which to time", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--tokens", "the most in an answer; a client's has half", type=count, default=256)
    add("--clients", "at once", type=int, choices=range(1, len(FREE) + 1), default=16, metavar="N")
    parser.add_threads()
    parser.add_rounds()
    options = parser.parse_args()
    bench, name = Bench(options), Path(options.model).name
    names = {"clients": counted(options.clients, "client")}
    results = {names.get(load, load): bench.compare(load) for load in options.workloads}
    conditions = name, options.weights, counted(bench.program.threads, "thread")
    print(heading("Tokens a second", options.rounds, *conditions), end="\n\n")
    print(report(results, name))


if __name__ == "__main__":
    run_command(main)
