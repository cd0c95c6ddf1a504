"""Attention as torch.library operators, for autograd, torch.compile and torch.export."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from writehead._arguments import arrays_of
from writehead._call import Call, Options, lse_strides, row_strides
from writehead._tensors import (
    AUTOGRAD,
    DIRECT,
    TORCH,
    check_tensor,
    choose_route,
    refuse_tangents,
    scalar,
    stacked,
)

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? query_counts, Tensor? key_counts, Tensor? query_offsets, bool causal, SymInt? window, "
    "float? scale, float? softcap, bool tail_mask, ScalarType? out_dtype, SymInt? threads"
)
_TENSOR_INPUTS = 9


def _call(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Call:
    call = Call(arrays_of("q", q), q, options)
    call.read_tensors(k, v)
    return call


def _forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Any:
    return _call(q, k, v, Options._make(options)).forward(with_lse=True)


def _backward(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, *inputs: Any) -> Any:
    q, k, v, *options = inputs
    *gradients, d_sinks = _call(q, k, v, Options._make(options)).backward(
        k, v, out, lse, d_out, d_lse
    )
    return *gradients, q.new_empty(0, dtype=torch.float32) if d_sinks is None else d_sinks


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


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
    """Of q, k, v and the sinks."""
    out, lse, q, k, v, *tensors = ctx.saved_tensors
    options = Options._make((*tensors, *ctx.settings))
    d_out = torch.zeros_like(out) if d_out is None else d_out
    # autograd.grad's is_grads_batched leaves no sign but on the gradient itself.
    if choose_route((out, d_out, d_lse)) == DIRECT and not is_legacy_batchedtensor(d_out):
        return _call(q, k, v, options).backward(k, v, out, lse, d_out, d_lse)
    *gradients, d_sinks = _dispatch_backward(out, lse, d_out, d_lse, q, k, v, *options)
    return *gradients, None if options.sinks is None else d_sinks


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    d_q, d_k, d_v, d_sinks = _gradients(ctx, d_out, d_lse)
    return d_q, d_k, d_v, *(d_sinks if name == "sinks" else None for name in Options._fields)


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("writehead.attention has no double backward")


def _with_gradient(operator: Any, save: Any, differentiate: Any) -> Callable[..., Any]:
    """Registers the gradient, and returns the operator in a form that torch.func.grad takes too.
    That needs an autograd.Function with a setup_context, which torch.library's lacks."""
    operator.register_autograd(differentiate, setup_context=save)

    class Transformable(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda *inputs: operator(*inputs))
        setup_context = staticmethod(save)
        backward = staticmethod(differentiate)

    def dispatch(*inputs: Any) -> Any:
        is_transformed = torch._C._are_functorch_transforms_active()
        return (Transformable.apply if is_transformed else operator)(*inputs)

    return dispatch


_dispatch_forward = _with_gradient(forward, _save, _differentiate)
_dispatch_backward = _with_gradient(
    backward, lambda ctx, inputs, output: None, _refuse_second_derivative
)


def _zero_or_refusal(bias: Tensor, is_backward: bool) -> Tensor:
    if is_backward:
        raise NotImplementedError(
            "writehead has no gradient for a position bias or a mask, and this backward pass needs "
            "one: freeze what it is computed from, or train with another attn_implementation"
        )
    return bias.new_zeros(())


_untrained = torch.library.custom_op("writehead::untrained", _zero_or_refusal, mutates_args=())
_untrained.register_fake(lambda bias, is_backward: bias.new_empty(()))
_dispatch_untrained = _with_gradient(
    _untrained,
    lambda ctx, inputs, output: None,
    lambda ctx, d_zero: (_untrained(d_zero, True), None),
)


def untrained(bias: Tensor) -> Tensor:
    """A 0 to add to a result that was computed from bias.detach(). A backward pass then raises if
    it needs the gradient of the bias. It is an operator so that a compiled graph does so too."""
    zero: Tensor = _dispatch_untrained(bias[..., :0].sum(), False)
    return zero


class _Eager(torch.autograd.Function):
    """The operator without the dispatcher. Autograd spends time on each input and output, so it is
    shown only those that may have a gradient."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, sinks: Any, options: Any, with_lse: bool) -> Any:
        results = _call(q, k, v, options).forward(with_lse=True)
        _save(ctx, (q, k, v, *options), results)
        return results if with_lse else results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> Any:
        return *_gradients(ctx, d_out, d_lse), None, None


def _as_tensor(x: Any, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(x, torch.SymInt):
        return scalar(x)
    x = x if isinstance(x, Tensor) else stacked(x)
    return x if isinstance(x, Tensor) else torch.tensor(x, dtype=dtype, device="cpu")


def _with_tensors(options: Options) -> Options:
    """As the operator takes them, and as autograd can save them."""
    mask, slopes, sinks, query_counts, key_counts, offsets = options[:6]
    if mask is slopes is sinks is query_counts is key_counts is offsets is None:
        return options
    return Options(
        None if mask is None else check_tensor("mask", mask),
        None if slopes is None else _as_tensor(slopes, torch.float32),
        None if sinks is None else _as_tensor(sinks, torch.float32),
        None if query_counts is None else _as_tensor(query_counts),
        None if key_counts is None else _as_tensor(key_counts),
        None if offsets is None else _as_tensor(offsets),
        *options[6:],
    )


def _autocast(name: str, x: Any, place: str) -> Tensor:
    """As PyTorch's own attention is cast."""
    is_lowered = check_tensor(name, x).dtype in (torch.float32, torch.float16, torch.bfloat16)
    cast: Tensor = x.to(torch.get_autocast_dtype(place)) if is_lowered else x
    return cast


def attention(route: int, q: Tensor, k: Tensor, v: Tensor, options: Options, with_lse: bool) -> Any:
    """writehead.attention, where PyTorch must see the call by this route."""
    if torch.is_autocast_enabled(place := "cuda" if q.is_cuda else "cpu"):
        q, k, v = _autocast("q", q, place), _autocast("k", k, place), _autocast("v", v, place)
    if route == DIRECT:
        return _call(q, k, v, options).forward(with_lse)
    options = _with_tensors(options)
    if route == AUTOGRAD:
        return _Eager.apply(q, k, v, options.sinks, options, with_lse)
    if isinstance(options.window, Tensor) and torch.jit.is_tracing():
        raise NotImplementedError("torch.jit.trace would fix a window that comes from a length")
    inputs = check_tensor("q", q), check_tensor("k", k), check_tensor("v", v), *options
    if forward_ad._current_level >= 0:
        refuse_tangents("writehead.attention", inputs[:_TENSOR_INPUTS])
    out, lse = _dispatch_forward(*inputs)
    return (out, lse) if with_lse else out
