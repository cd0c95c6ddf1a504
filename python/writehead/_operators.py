"""Attention as torch.library operators, for autograd, torch.compile and torch.export."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from writehead._arrays import arrays_of
from writehead._call import Call, Options, lse_strides, row_strides
from writehead._tensors import AUTOGRAD, DIRECT, DISPATCHER, TORCH, check_tensor, route

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? query_counts, Tensor? key_counts, Tensor? query_offsets, bool causal, SymInt? window, "
    "float? scale, float? softcap, bool tail_mask, ScalarType? out_dtype, SymInt? threads"
)
_TENSOR_INPUTS = 9
_AFTER_SINKS = (None,) * len(Options._fields[3:])  # These inputs have no gradient.


def _call(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Call:
    call = Call(arrays_of("q", q), q, Options(*options))
    call.read_tensors(k, v)
    return call


def _forward(*inputs: Any) -> Any:
    return _call(*inputs).forward(with_lse=True)


def _backward(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *inputs: Any) -> Any:
    return _call(*inputs).backward(inputs[1], inputs[2], out, lse, d_out, d_lse)


forward = torch.library.custom_op(
    "writehead::attention", _forward, mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)"
)
backward = torch.library.custom_op(
    "writehead::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_INPUTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)


def _fake_rows(like: Tensor, shape: Any, dtype: Any = None) -> Tensor:
    return like.new_empty_strided(shape, row_strides(TORCH, like, shape), dtype=dtype)


@forward.register_fake
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError("q, k and v must be [batch, heads, tokens, dim]")
    # One meta tensor brings the call here, and q would then get a real result that holds nothing.
    if not q.is_meta and any(isinstance(x, Tensor) and x.is_meta for x in (k, v, *options)):
        raise ValueError(f"q is on the device {q.device}, but another argument is on meta")
    out = _fake_rows(q, (*q.shape[:3], v.shape[3]), Options(*options).out_dtype)
    return out, q.new_empty_strided(q.shape[:3], lse_strides(q.shape), dtype=torch.float32)


@backward.register_fake
def _fake_backward(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, *inputs: Any) -> Any:
    q, sinks = inputs[0], Options(*inputs[3:]).sinks
    d_sinks = q.new_empty(0 if sinks is None else q.shape[1], dtype=torch.float32)
    return *(_fake_rows(x, x.shape) for x in inputs[:3]), d_sinks


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    for name, x in ("mask", inputs[3]), ("alibi_slopes", inputs[4]):
        if x is not None and x.requires_grad:
            raise NotImplementedError(f"{name} requires grad, but attention has none for it")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_TENSOR_INPUTS])
    ctx.settings = inputs[_TENSOR_INPUTS:]


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *inputs = ctx.saved_tensors
    tensors = out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse, *inputs
    d_q, d_k, d_v, d_sinks = _backward_by_route[route(tensors)](*tensors, *ctx.settings)
    return d_q, d_k, d_v, None, None, None if inputs[5] is None else d_sinks, *_AFTER_SINKS


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("writehead.attention has no double backward")


def _by_route(operator: Any, kernel: Any, save: Any, differentiate: Any) -> dict[int, Any]:
    """Registers an operator's gradient, and returns the form of it for each route. torch.func.grad
    needs an autograd.Function with a setup_context, which torch.library's lacks."""
    operator.register_autograd(differentiate, setup_context=save)

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda *inputs: operator(*inputs))
        setup_context = staticmethod(save)
        backward = staticmethod(differentiate)

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            save(ctx, inputs, output := kernel(*inputs))
            return output

        backward = staticmethod(differentiate)

    def dispatch(*inputs: Any) -> Any:
        is_transformed = torch._C._are_functorch_transforms_active()
        return (Transformable.apply if is_transformed else operator)(*inputs)

    return {DIRECT: kernel, AUTOGRAD: Eager.apply, DISPATCHER: dispatch}


_forward_by_route = _by_route(forward, _forward, _save, _differentiate)
_backward_by_route = _by_route(
    backward, _backward, lambda ctx, inputs, output: None, _refuse_second_derivative
)


def _refuse_tangents(inputs: Sequence[Tensor | None]) -> None:
    """PyTorch would drop them silently."""
    unpack: Any = forward_ad.unpack_dual
    if any(x is not None and unpack(x).tangent is not None for x in inputs):
        raise NotImplementedError("writehead.attention has no forward-mode derivative")


def _as_tensor(x: Any, dtype: torch.dtype | None = None) -> Tensor:
    return x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype, device="cpu")


def attention(way: int, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """out and lse, from writehead.attention's arguments, by one of the routes."""
    q, k, v = check_tensor("q", q), check_tensor("k", k), check_tensor("v", v)
    place = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(place):  # as PyTorch's own attention is cast
        dtype = torch.get_autocast_dtype(place)
        lowered = (torch.float32, torch.float16, torch.bfloat16)
        q, k, v = (x.to(dtype) if x.dtype in lowered else x for x in (q, k, v))
    mask, slopes, sinks, query_counts, key_counts, offsets, *settings = options
    tensors = (
        q,
        k,
        v,
        None if mask is None else check_tensor("mask", mask),
        None if slopes is None else _as_tensor(slopes, torch.float32),
        None if sinks is None else _as_tensor(sinks, torch.float32),
        None if query_counts is None else _as_tensor(query_counts),
        None if key_counts is None else _as_tensor(key_counts),
        None if offsets is None else _as_tensor(offsets),
    )
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    return _forward_by_route[way](*tensors, *settings)
