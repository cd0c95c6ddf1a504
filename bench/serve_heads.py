"""Charts `writehead serve`'s throughput against its clients, for one model shape with random
weights as MHA, GQA and MQA in the same memory."""

import json
import math
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench.command import Parser, count, output_file, progress, run_command
from bench.program import Program, cpu_name
from bench.serve_load import measure, running
from bench.svg import BLUE, BOLD, END, GREY, INK, MARGIN, MIDDLE, ORANGE, document, text
from bench.tables import counted, figure, paragraphs, table

LAYERS, HEADS, HEAD_DIM, MLP, VOCABULARY = 4, 16, 64, 2816, 256
HIDDEN = HEADS * HEAD_DIM
KINDS = {"MHA": (HEADS, GREY), "GQA": (4, ORANGE), "MQA": (1, BLUE)}  # KV heads and colour
PROMPT_TOKENS, ANSWER_TOKENS, POOL_MIB = 256, 256, 32
LEAST_REQUESTS = 4  # in a measurement, so that a few clients are timed for long enough

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 400, 56, 540, 92, 352


def save_model(folder: Path, kv_heads: int) -> None:
    kv_width = kv_heads * HEAD_DIM
    block: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (HIDDEN,)),
        **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (HIDDEN, HIDDEN)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (kv_width, HIDDEN)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (MLP, HIDDEN)),
        "mlp.down_proj": (HIDDEN, MLP),
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    shapes |= {"embed_tokens": (VOCABULARY, HIDDEN), "norm": (HIDDEN,)}
    torch.manual_seed(0)
    weights = {
        f"model.{name}.weight": (0.02 * torch.randn(shape) + (len(shape) == 1)).bfloat16()
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_attention_heads": HEADS,
        "num_key_value_heads": kv_heads,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def measure_kind(kv_heads: int, program: Program, loads: list[int]) -> list[float]:
    """Tokens a second, for each number of clients."""
    rng, rates = random.Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder), kv_heads)
        command: list[str | Path] = [program.path, "serve", folder, f"--kv-memory={POOL_MIB}MiB"]
        command += [f"--threads={program.threads}", f"--max-running={max(loads)}"]
        command += ["--draft=0"]  # random weights repeat themselves
        with running(command) as port:
            measure(port, [["Hello"]], 4)
            for clients in loads:
                turns = range(math.ceil(LEAST_REQUESTS / clients))
                prompts = [
                    [rng.choices(range(VOCABULARY), k=PROMPT_TOKENS) for _ in turns]
                    for _ in range(clients)
                ]
                rates.append(measure(port, prompts, ANSWER_TOKENS).tokens_per_second)
                progress(f"{kv_heads} KV heads, {clients} clients: {rates[-1]:.0f}")
    return rates


def requests_that_fit(kv_heads: int) -> int:
    token_bytes = LAYERS * kv_heads * HEAD_DIM * 2 * 2
    return (POOL_MIB << 20) // (token_bytes * (PROMPT_TOKENS + ANSWER_TOKENS))


def draw(results: dict[str, Any]) -> str:
    clients, rates = results["clients"], results["tokens_per_second"]
    most = max(max(line) for line in rates.values())
    tick = next(n * 10**e for e in range(9) for n in (1, 2, 5) if 6 * n * 10**e >= most)
    ticks = range(0, math.ceil(most / tick) * tick + 1, tick)
    xs = [LEFT + (RIGHT - LEFT) * i / max(1, len(clients) - 1) for i in range(len(clients))]

    def y_of(rate: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * rate / ticks[-1]

    title = f"Tokens a second from the same {POOL_MIB} MiB of cache"
    shape = f"{LAYERS} layers of {HEADS} heads × {HEAD_DIM} in bf16"
    load = f"{PROMPT_TOKENS} tokens in and {ANSWER_TOKENS} out, nothing shared"
    parts = [
        text(MARGIN, 41, f"{shape}; {load}"),
        text(MARGIN, 60, f"{counted(results['threads'], 'thread')}, {results['cpu']}"),
        text((LEFT + RIGHT) / 2, BOTTOM + 40, "clients at once", MIDDLE),
    ]
    for rate in ticks:
        parts += [
            f'<path d="M{LEFT} {y_of(rate):.0f}H{RIGHT}" stroke="{INK}" stroke-opacity="0.25"/>',
            text(LEFT - MARGIN, y_of(rate) + 5, f"{rate:,}", END),
        ]
    for x, number in zip(xs, clients, strict=True):
        parts.append(text(x, BOTTOM + 20, str(number), MIDDLE))
    label_y = 0.0
    for kind in sorted(rates, key=lambda kind: -rates[kind][-1]):
        kv_heads, colour = KINDS[kind]
        points = [(round(x), round(y_of(rate))) for x, rate in zip(xs, rates[kind], strict=True)]
        path = " ".join(f"{x},{y}" for x, y in points)
        label_y = max(points[-1][1], label_y + 38)
        name = f"{kind}, {counted(kv_heads, 'KV head')}"
        parts += [
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2.5"/>',
            *(f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in points),
            text(RIGHT + 14, label_y, name, f'{BOLD} fill="{colour}"'),
            text(RIGHT + 14, label_y + 17, f"{requests_that_fit(kv_heads)} requests fit"),
        ]
    return document(title, WIDTH, HEIGHT, parts)


def report(results: dict[str, Any]) -> str:
    rows = [[kind, *map(figure, rates)] for kind, rates in results["tokens_per_second"].items()]
    top = f"Tokens a second, from one run: {counted(results['threads'], 'thread')}."
    return paragraphs(top, table(["clients", *map(str, results["clients"])], rows))


def main() -> None:
    parser = Parser("bench.serve_heads", __doc__)
    add = parser.add
    parser.add_program()
    parser.add_threads()
    add(
        "--clients", "at once", type=count, nargs="+", default=[1, 2, 4, 8, 16, 32, 64], metavar="N"
    )
    add("--json", "save the results", type=output_file, metavar="FILE")
    add("--load", "report on saved results, and time nothing", type=Path, metavar="FILE")
    add("--chart", "save the chart, as SVG", type=output_file, metavar="FILE")
    options = parser.parse_args()
    if options.load:
        results = json.loads(options.load.read_text())
    else:
        program = Program(options.program, options.threads)
        rates = {kind: measure_kind(n, program, options.clients) for kind, (n, _) in KINDS.items()}
        results = {"cpu": cpu_name(), "threads": program.threads, "clients": options.clients}
        results["tokens_per_second"] = rates
    print(report(results))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.chart:
        options.chart.write_text(draw(results), encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
