"""The public structs of libwritehead for ctypes, and PyTorch tensors as its arguments."""

from contextlib import ExitStack
from ctypes import Array, Structure, addressof, byref, c_bool, c_float, c_int, c_int64, c_void_p

import torch

TYPES = {torch.float32: 1, torch.float16: 2, torch.bfloat16: 3, torch.bool: 6}
ROPE_HALF, ROPE_INTERLEAVED = 1, 2
BROADCAST = -(2**63)
STRUCTS = []


class Struct(Structure):
    """A pointer field takes a tensor or another struct, and keeps it alive."""

    def __init__(self, **fields):
        assert set(fields) <= set(dict(self._fields_))
        self.borrowed = fields
        super().__init__(**{name: self.as_field(name, value) for name, value in fields.items()})

    def as_field(self, name, value):
        if isinstance(value, torch.Tensor):
            return value.data_ptr()
        is_pointer = dict(self._fields_)[name] is c_void_p
        return addressof(value) if is_pointer and isinstance(value, Struct | Array) else value


def struct(name, *groups):
    """Each group is a C type and the names of the next fields, which have it."""
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    STRUCTS.append(type(name, (Struct,), {"_fields_": fields}))
    return STRUCTS[-1]


Tensor = struct(
    "wh_tensor",
    (c_void_p, "data"),
    (c_int, "type"),
    (c_int64, "batch_stride token_stride head_stride"),
)
KvShape = struct(
    "wh_kv_shape", (c_int, "kv_heads head_dim value_dim type value_type"), (c_bool, "latent")
)
NewTokens = struct(
    "wh_new_tokens",
    (c_int, "batch tokens"),
    (c_void_p, "token_counts"),
    (Tensor, "k v"),
    (c_int, "threads"),
)
CacheDesc = struct(
    "wh_cache_desc",
    (c_int, "layers"),
    (KvShape, "shape"),
    (c_int, "window"),
    (c_void_p, "shapes windows"),
    (c_int64, "max_tokens max_window_tokens"),
    (c_int, "max_rewind"),
)
AttentionDesc = struct(
    "wh_attention_desc",
    (c_int, "batch heads kv_heads head_dim value_dim queries keys"),
    (c_void_p, "query_counts key_counts query_offsets"),
    (c_bool, "causal"),
    (c_int, "window"),
    (c_float, "scale softcap"),
    (c_int, "threads"),
)
Kv = struct(
    "wh_kv",
    (Tensor, "k v"),
    (c_void_p, "sequences"),
    (c_int, "layer"),
    (c_void_p, "pages row_pages"),
)
Mask = struct(
    "wh_mask",
    (c_void_p, "data"),
    (c_int, "type width"),
    (c_int64, "batch_stride head_stride query_stride"),
)
Extras = struct("wh_extras", (Mask, "mask"), (c_void_p, "alibi_slopes sinks lse"))
Rope = struct("wh_rope", (c_int, "style dims"), (c_float, "theta"), (c_void_p, "frequencies"))
RopeTables = struct("wh_rope_tables", (c_void_p, "cosines sines"), (c_int, "type positions stride"))
RopeDesc = struct(
    "wh_rope_desc",
    (c_int, "batch tokens"),
    (c_void_p, "token_counts"),
    (c_int, "heads head_dim"),
    (Rope, "rope"),
    (RopeTables, "tables"),
    (c_void_p, "positions"),
    (c_int, "threads"),
)
Weight = struct(
    "wh_weight",
    (c_void_p, "data"),
    (c_int, "type"),
    (c_int64, "output_stride input_stride"),
    (c_void_p, "bias"),
    (c_int, "bias_type"),
    (c_void_p, "evict"),
)
LowRank = struct(
    "wh_low_rank",
    (c_int, "rank"),
    (Weight, "down"),
    (c_void_p, "norm"),
    (c_int, "norm_type"),
    (c_float, "epsilon"),
)
Latent = struct("wh_latent", (LowRank, "kv"), (Weight, "kv_up"), (LowRank, "q"))
LayerDesc = struct(
    "wh_layer_desc",
    (c_int, "hidden heads kv_heads head_dim value_dim weight_type"),
    (Weight, "q k v o"),
    (c_void_p, "latent"),
    (Rope, "rope"),
    (c_void_p, "alibi_slopes sinks"),
    (c_float, "scale softcap"),
    (c_int, "window threads"),
    (c_void_p, "q_norm k_norm"),
    (c_float, "norm_epsilon rope_gain"),
    (c_int, "group_stride"),
)
StepDesc = struct(
    "wh_step_desc",
    (c_int, "batch tokens"),
    (c_void_p, "token_counts sequences"),
    (c_int, "cache_layer"),
    (c_bool, "causal"),
    (Mask, "mask"),
    (c_void_p, "positions"),
    (c_int, "threads"),
)


def tensor_of(x):
    """Of a [batch][tokens][heads][dim] view."""
    batch, token, head = (stride or BROADCAST for stride in x.stride()[:3])
    return Tensor(
        data=x, type=TYPES[x.dtype], batch_stride=batch, token_stride=token, head_stride=head
    )


class Core(ExitStack):
    """Checked calls into the library. What it creates is destroyed when it is closed."""

    def __init__(self, library):
        super().__init__()
        self.library = library

    def call(self, function, *arguments):
        def as_argument(value):
            if isinstance(value, torch.Tensor):
                return c_void_p(value.data_ptr())
            return byref(value) if isinstance(value, Struct) else value

        status = getattr(self.library, function)(*map(as_argument, arguments))
        assert status == 0, self.library.wh_last_error().decode()

    def create(self, kind, *arguments):
        handle = c_void_p()
        self.call(f"wh_{kind}_create", *arguments, byref(handle))
        if kind != "sequence":  # Its cache releases it.
            self.callback(getattr(self.library, f"wh_{kind}_destroy"), handle)
        return handle

    def sequences(self, shape, count):
        """Empty ones in a new cache of one layer."""
        cache = self.create("cache", CacheDesc(shape=shape, max_tokens=4096))
        return (c_void_p * count)(*(self.create("sequence", cache) for _ in range(count)))
