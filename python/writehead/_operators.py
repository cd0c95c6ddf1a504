"""Attention as torch.library operators, for autograd, torch.compile and torch.export."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from writehead._arrays import arrays_of
from writehead._call import Call, Options, empty_lse, empty_rows, empty_sink_gradients
from writehead._tensors import TORCH, check_tensor, is_eager, needs_gradient

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? query_counts, Tensor? key_counts, Tensor? query_offsets, bool causal, SymInt? window, "
    "float? scale, float? softcap, bool tail_mask, ScalarType? out_dtype, SymInt? threads"
)
_TENSOR_INPUTS = 9


def _call(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Call:
    call = Call(arrays_of("q", q), q, Options(*options))
    call.read_tensors(k, v)
    return call


def _forward(*inputs: Any) -> Any:
    return _call(*inputs).forward(with_lse=True)


def _backward(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *inputs: Any) -> Any:
    return tuple(_call(*inputs).backward(inputs[1], inputs[2], out, lse, d_out, d_lse))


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


@forward.register_fake
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError("q, k and v must be [batch, heads, tokens, dim]")
    # One meta tensor brings the call here, and q would then get a real result that holds nothing.
    if not q.is_meta and any(isinstance(x, Tensor) and x.is_meta for x in (k, v, *options)):
        raise ValueError(f"q is on the device {q.device}, but another argument is on meta")
    shape = (*q.shape[:3], v.shape[3])
    return empty_rows(TORCH, q, shape, Options(*options).out_dtype), empty_lse(TORCH, q)


@backward.register_fake
def _fake_backward(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, *inputs: Any) -> Any:
    gradients = (empty_rows(TORCH, x, x.shape, None) for x in inputs[:3])
    return *gradients, empty_sink_gradients(TORCH, inputs[0], Options(*inputs[3:]).sinks)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    options = Options(*inputs[3:])
    for name, x in ("mask", options.mask), ("alibi_slopes", options.alibi_slopes):
        if x is not None and x.requires_grad:
            raise NotImplementedError(f"{name} requires grad, but attention has none for it")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_TENSOR_INPUTS])
    ctx.settings = inputs[_TENSOR_INPUTS:]


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *tensors = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    d_q, d_k, d_v, d_sinks = _call_backward(out, lse, d_out, d_lse, *tensors, *ctx.settings)
    options = dict.fromkeys(Options._fields)
    if Options(*tensors[3:], *ctx.settings).sinks is not None:
        options["sinks"] = d_sinks
    return d_q, d_k, d_v, *options.values()


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("writehead.attention has no double backward")


def _with_gradient(operator: Any, kernel: Any, save: Any, differentiate: Any) -> Callable[..., Any]:
    """Registers the gradient, and returns the operator in a form that torch.func.grad takes too.
    That needs an autograd.Function with a setup_context, which torch.library's lacks. In eager
    mode the form calls the kernel itself."""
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

    def call(*inputs: Any) -> Any:
        if is_eager(inputs):
            return (Eager.apply if needs_gradient(inputs) else kernel)(*inputs)
        is_transformed = torch._C._are_functorch_transforms_active()
        return (Transformable.apply if is_transformed else operator)(*inputs)

    return call


_call_forward = _with_gradient(forward, _forward, _save, _differentiate)
_call_backward = _with_gradient(
    backward, _backward, lambda ctx, inputs, output: None, _refuse_second_derivative
)


def _refuse_tangents(inputs: list[Tensor | None]) -> None:
    """PyTorch would drop them silently."""
    unpack: Any = forward_ad.unpack_dual
    if any(x is not None and unpack(x).tangent is not None for x in inputs):
        raise NotImplementedError("writehead.attention has no forward-mode derivative")


def _as_tensor(x: Any, dtype: torch.dtype | None) -> Tensor | None:
    return x if x is None or isinstance(x, Tensor) else torch.tensor(x, dtype=dtype, device="cpu")


def attention(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Calls the operator with writehead.attention's arguments."""
    inputs = [check_tensor("q", q), check_tensor("k", k), check_tensor("v", v)]
    place = "cuda" if q.is_cuda else "cpu"
    if torch.is_autocast_enabled(place):  # as PyTorch's own attention is cast
        dtype = torch.get_autocast_dtype(place)
        lowered = (torch.float32, torch.float16, torch.bfloat16)
        inputs = [x.to(dtype) if x.dtype in lowered else x for x in inputs]
    mask = None if options.mask is None else check_tensor("mask", options.mask)
    floats = [_as_tensor(x, torch.float32) for x in (options.alibi_slopes, options.sinks)]
    counts = options.query_counts, options.key_counts, options.query_offsets
    tensors = [*inputs, mask, *floats, *(_as_tensor(x, None) for x in counts)]
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    out, lse = _call_forward(*tensors, *options[len(tensors) - len(inputs) :])
    return out, lse
