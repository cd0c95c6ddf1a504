"""A checkpoint's end tokens and generation settings, in every command and endpoint."""

import json

import pytest
import torch
from model_binding import Model, stop_ids
from serving import CHAT, COMPLETIONS, Server
from tiny_models import END, edit_json, edit_tensors, load_reference, load_tokenizer, save_model
from tokenizer_support import Tokenizer

PROMPT = "Keys and values"
IGNORE = "--ignore-generation-config"


@pytest.fixture
def model(llama):
    return make_legible(llama)


def make_legible(folder):
    """Its chat prompt is the message alone, and it prefers letters, so that text shows tokens."""
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    vocab = load_tokenizer(folder).get_vocab()
    letters = [token for text, token in vocab.items() if text.isascii() and text.isalpha()]

    def prefer_letters(tensors):
        head = torch.zeros_like(tensors["lm_head.weight"])
        head[letters] = 3 * tensors["lm_head.weight"][letters]
        return tensors | {"lm_head.weight": head}

    edit_tensors(folder, prefer_letters)
    return folder


def write(folder, name="generation_config", **content):
    (folder / f"{name}.json").write_text(json.dumps(content))


def generate(program, folder, *options):
    return program.json("generate", folder, "--prompt", PROMPT, "--max-tokens=24", *options)


def answers(server, **fields):
    """The text of each endpoint."""
    fields = {"max_tokens": 24, "seed": 1} | fields
    chat = {"messages": [{"role": "user", "content": PROMPT}]}
    replies = (
        server.fetch(COMPLETIONS, fields | {"prompt": PROMPT}),
        server.fetch(CHAT, fields | chat),
    )
    completion, reply = (json.loads(body)["choices"][0] for _, _, body in replies)
    return [completion["text"], reply["message"]["content"]]


def greedy_answers(program, folder):
    """The text of every command and endpoint."""
    with Server(program.path, folder) as server:
        served = answers(server, temperature=0)
    chatted = program.json("chat", folder, "--max-tokens=24", stdin=PROMPT.encode())
    runs = generate(program, folder), generate(program, folder, "--chat"), chatted
    return {*served, *(run["text"] for run in runs)}


def late_letter(program, folder):
    """The usual answer up to a letter that neither it nor the prompt has had, and that letter."""
    text = generate(program, folder)["text"]
    cut = next(i for i in range(3, len(text)) if text[i] not in PROMPT + text[:i])
    return text[:cut], text[cut], load_tokenizer(folder).token_to_id(text[cut])


# ---- End tokens ----


def name_end_token(folder, place, text, token):
    if place == "config":
        edit_json(folder / "config.json", eos_token_id=token)
    elif place == "text_config":
        inner = json.loads((folder / "config.json").read_text()) | {"eos_token_id": [token]}
        write(folder, "config", model_type="gemma3", text_config=inner, tie_word_embeddings=False)
    elif place == "map_beside_decoder":
        write(folder, "tokenizer_config", added_tokens_decoder={}, eos_token="<|end|>")
        write(folder, "special_tokens_map", eos_token={"content": text})
    elif place == "config_beside_map":
        write(folder, "tokenizer_config", eos_token=text)
        write(folder, "special_tokens_map", eos_token="<|end|>")
    else:
        write(folder, place, eos_token=text)


TOKENIZER_PLACES = (
    "tokenizer_config",
    "special_tokens_map",
    "map_beside_decoder",
    "config_beside_map",
)


@pytest.mark.parametrize("place", ["config", "text_config", *TOKENIZER_PLACES])
def test_every_path_stops_at_an_end_token_that_one_file_names(program, model, place):
    if place == "text_config":
        model = make_legible(save_model(model / "gemma", "gemma3_text", tie_word_embeddings=False))
    before, text, token = late_letter(program, model)
    name_end_token(model, place, text, token)
    assert greedy_answers(program, model) == {before}
    assert len(generate(program, model, "--ignore-eos")["tokens"]) == 24


@pytest.mark.parametrize("place", TOKENIZER_PLACES)
def test_a_loaded_model_lists_each_end_token_once_without_a_tokenizer(engine, llama, place):
    token = load_tokenizer(llama).token_to_id("q")
    write(llama, eos_token_id=[7, END, 7])
    name_end_token(llama, place, "q", token)
    with Model(engine, llama, 64) as loaded:
        assert stop_ids(engine, loaded.model) == [7, END, token]
        for _ in range(2):
            assert Tokenizer(engine, model=loaded.model).encode("q") == [token]
        assert stop_ids(engine, loaded.model) == [7, END, token]


def test_a_model_whose_tokenizer_is_unusable_still_loads(engine, llama):
    write(llama, "tokenizer_config", eos_token="q")
    edit_json(llama / "tokenizer.json", normalizer={"type": "Lowercase"})
    with Model(engine, llama, 64) as loaded:
        assert stop_ids(engine, loaded.model) == [END]


# ---- Sampling ----

PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
SAMPLINGS = [
    ({"do_sample": True, "temperature": 0.3, "top_k": 4}, {"temperature": 0.3, "top_k": 4}),
    ({"do_sample": True, "temperature": 2}, {"temperature": 2, "top_k": 50}),
    ({"do_sample": True, "top_k": 0, "top_p": 0.4}, {"top_p": 0.4}),
    ({"do_sample": False, "temperature": 2, "typical_p": 0.5}, {"temperature": 0}),
    ({"do_sample": True, "top_k": 5, "penalty_alpha": 0.6}, {"top_k": 5}),
    ({"typical_p": 0.5}, {}),
    ({"min_p": 0.5, "top_k": -1}, {"min_p": 0.5}),
    ({"repetition_penalty": 3}, {"repetition_penalty": 3}),
    ({"max_length": 20, "num_beams": 1, "suppress_tokens": None, "bad_words_ids": []}, {}),
]


@pytest.mark.parametrize(("settings", "fields"), SAMPLINGS, ids=str)
def test_absent_fields_take_the_checkpoints_values(program, model, settings, fields):
    write(model, **settings)
    with Server(program.path, model) as server:
        absent = answers(server)
        assert absent == answers(server, **PLAIN | fields)
        assert (absent != answers(server, **PLAIN)) == bool(fields)


def test_an_old_config_json_counts_only_without_generation_config_json(program, model):
    edit_json(model / "config.json", do_sample=True, top_k=2)
    for top_k in 0, 2:
        with Server(program.path, model) as server:
            assert (
                answers(server) == answers(server, top_k=top_k) != answers(server, top_k=2 - top_k)
            )
        (model / "generation_config.json").unlink(missing_ok=True)


def test_serves_options_come_between_the_checkpoint_and_the_request(program, model):
    write(model, do_sample=True, temperature=0.1, top_k=2, top_p=0.9, repetition_penalty=1.5)
    with Server(program.path, model, "--temperature=2", "--top-k=0", "--min-p=0.01") as server:
        fields = {"temperature": 2, "top_k": 0, "top_p": 0.9, "min_p": 0.01}
        assert answers(server) == answers(server, **fields, repetition_penalty=1.5)
        assert answers(server) != answers(server, temperature=0.1)
    with Server(program.path, model, IGNORE) as server:
        assert answers(server) == answers(server, **PLAIN)


def test_generate_stays_greedy_and_suggests_what_serve_does(program, model):
    greedy = generate(program, model)["text"]
    write(model, do_sample=True, temperature=2, repetition_penalty=1.2)
    assert generate(program, model)["text"] == greedy
    errors = program.run("generate", model, "--prompt=a", "--max-tokens=1").stderr.decode()
    options = errors.split("suggests")[1].splitlines()[0].split()
    with Server(program.path, model) as server:
        assert answers(server)[0] == generate(program, model, *options, "--seed=1")["text"]


# ---- Other settings ----


def test_a_checkpoint_that_does_not_sample_gets_transformers_answer_everywhere(program, model):
    usual = generate(program, model)
    write(model, repetition_penalty=3.0)
    prompt = torch.tensor([usual["prompt_tokens"]])
    ids = load_reference(model).generate(prompt, max_new_tokens=24)[0, prompt.shape[1] :]
    expected = load_tokenizer(model).decode(ids.tolist())
    assert greedy_answers(program, model) == {expected} != {usual["text"]}
    assert generate(program, model, "--repetition-penalty=1")["text"] == usual["text"]


@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids"])
def test_banned_tokens_are_those_of_transformers(program, model, key):
    usual = generate(program, model)
    first = usual["tokens"][:3]
    write(model, **{key: first if key == "suppress_tokens" else [[token] for token in first]})
    prompt = torch.tensor([usual["prompt_tokens"]])
    ids = load_reference(model).generate(prompt, max_new_tokens=24)[0, prompt.shape[1] :]
    expected = load_tokenizer(model).decode(ids.tolist())
    assert greedy_answers(program, model) == {expected} != {usual["text"]}
    assert generate(program, model, IGNORE)["text"] == usual["text"]


def test_stop_strings_end_an_answer_unless_the_user_has_others(program, model):
    before, text, _ = late_letter(program, model)
    write(model, stop_strings=["never said", text])
    assert greedy_answers(program, model) == {before}
    assert len(generate(program, model, "--stop=never said")["tokens"]) == 24


def test_max_new_tokens_lowers_only_a_default_length(program, model):
    write(model, max_new_tokens=5)
    assert len(program.json("generate", model, "--prompt", PROMPT)["tokens"]) == 5
    assert len(generate(program, model)["tokens"]) == 24
    with Server(program.path, model) as server:
        assert [len(text) for text in answers(server, temperature=0, max_tokens=None)] == [5, 5]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("penalty_alpha", 0.6),
        ("bad_words_ids", [[1, 2]]),
        ("begin_suppress_tokens", [1]),
        ("forced_bos_token_id", 0),
        ("forced_eos_token_id", END),
        ("min_new_tokens", 5),
        ("sequence_bias", [[[1], 2.0]]),
        ("suppress_tokens", "all"),
        ("stop_strings", [""]),
    ],
)
def test_other_settings_are_refused_by_name_before_the_weights(program, llama, key, value):
    write(llama, **{key: value})
    (llama / "chat_template.jinja").write_text("{{ messages[0].content }}")
    program.run("generate", llama, "--prompt=a", "--max-tokens=1", IGNORE)
    (llama / "model.safetensors").unlink()
    for command, *options in ["generate", "--prompt=a"], ["chat"], ["serve", "--port=0"]:
        message = program.failure(command, llama, *options)
        assert f"generation_config.json: {key} is" in message and IGNORE in message


@pytest.mark.parametrize(("key", "value"), [("typical_p", 0.5), ("temperature", "hot")])
def test_sampling_that_cannot_be_done_stops_only_serve(program, llama, key, value):
    write(llama, do_sample=True, **{key: value})
    assert key in program.failure("serve", llama, "--port=0")
    assert key in program.run("generate", llama, "--prompt=a", "--max-tokens=1").stderr.decode()


def test_commands_that_do_not_generate_ignore_the_settings(program, llama, tmp_path):
    write(llama, num_beams=4, temperature="hot")
    program.run("plan", llama)
    program.run("perplexity", llama, "-", stdin=PROMPT.encode())
    program.run("convert", llama, tmp_path / "out", "--kv-heads=1", "--method=mean")
