"""Logits through the public C interface of writehead/model.h."""

from contextlib import ExitStack
from ctypes import Structure, byref, c_bool, c_char_p, c_int, c_int64, c_void_p

import torch
from tiny_models import VOCABULARY, load_reference, reference_logits

DEFAULT, F32, F16, BF16, INT8, INT4 = range(6)


class ModelDesc(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("progress", c_void_p),
        ("progress_context", c_void_p),
        ("identify", c_bool),
    ]


class Batch(Structure):
    _fields_ = [
        ("count", c_int),
        ("sequences", c_void_p),
        ("token_counts", c_void_p),
        ("ids", c_void_p),
        ("outputs", c_int),
        ("output_rows", c_void_p),
        ("logits", c_void_p),
        ("threads", c_int),
    ]


def forward(engine, model, working, sequence, ids, vocabulary):
    tables = [torch.tensor(v, dtype=torch.int32) for v in ([len(ids)], ids, range(len(ids)))]
    counts, tokens, rows = (table.data_ptr() for table in tables)
    sequences = torch.tensor([sequence.value])
    logits = torch.empty(len(ids), vocabulary)
    batch = Batch(1, sequences.data_ptr(), counts, tokens, len(ids), rows, logits.data_ptr())
    status = engine.wh_model_forward(model, working, byref(batch))
    assert status == 0, engine.wh_last_error().decode()
    return logits


def our_logits(engine, folder, ids, vocabulary, kind=F32, decoded=4, kv=None):
    """[len(ids)][vocabulary], from one prefill and then `decoded` steps of one token."""

    def check(status):
        assert status == 0, engine.wh_last_error().decode()

    model, cache, sequence, working = (c_void_p() for _ in range(4))
    with ExitStack() as stack:
        stack.callback(engine.wh_model_destroy, model)
        stack.callback(engine.wh_cache_destroy, cache)
        stack.callback(engine.wh_pass_destroy, working)
        check(engine.wh_model_open(byref(ModelDesc(bytes(folder))), byref(model)))
        check(engine.wh_model_load(model, kind, 0))
        check(engine.wh_model_create_cache(model, kv or kind, 0, c_int64(len(ids)), byref(cache)))
        check(engine.wh_sequence_create(cache, byref(sequence)))
        check(engine.wh_pass_create(byref(working)))
        steps = [ids[:-decoded], *([token] for token in ids[-decoded:])]
        return torch.cat([forward(engine, model, working, sequence, s, vocabulary) for s in steps])


def random_ids(count):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(VOCABULARY, (count,), generator=generator).tolist()


def assert_close(engine, folder, ids, expected):
    error = (our_logits(engine, folder, ids, VOCABULARY) - expected).abs().max().item()
    assert error < 1e-4


def assert_matches(engine, folder, tokens=130, reference=None):
    """A tiny model's logits are those of transformers, on the same folder unless it is given."""
    ids = random_ids(tokens)
    expected = reference_logits(reference or load_reference(folder), ids)
    assert_close(engine, folder, ids, expected)
