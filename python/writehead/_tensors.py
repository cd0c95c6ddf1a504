"""PyTorch's tensors as the binding's arrays."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor as Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter

from writehead import _abi
from writehead._arrays import Arrays, Borrowed, Result, Shape, refuse_type

TYPES = {
    torch.float32: _abi.F32,
    torch.float16: _abi.F16,
    torch.bfloat16: _abi.BF16,
    torch.bool: _abi.BOOL,
}


def check_tensor(name: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__} among PyTorch tensors")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} is sparse or nested; it must be a plain strided tensor")
    return x


def _check_storage(name: str, x: Tensor) -> None:
    if x.numel() and not x.untyped_storage().nbytes():
        raise ValueError(f"{name} has no memory: its storage was freed, as by resize_(0)")


def is_eager(inputs: Sequence[Any]) -> bool:
    """Whether nothing in PyTorch but autograd needs to see the call. The dispatcher costs more than
    a small call does."""
    if (
        torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    ):
        return False
    for x in inputs:
        if type(x) is Tensor or type(x) is Parameter:
            if x.is_meta:
                return False
        elif x is not None and isinstance(x, Tensor):
            return False
    return True


def needs_gradient(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and bool(torch._C._any_requires_grad(*inputs))


class _NoGradient(torch.autograd.Function):
    """Lets inference run outside no_grad, and fails where a gradient would be silently lost."""

    @staticmethod
    def forward(context: Any, name: str, function: Callable[[], Any], *inputs: Tensor) -> Any:
        context.operation = name
        return function()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(
            f"{context.operation} has no gradient; train with writehead.attention on plain tensors"
        )


class TorchArrays(Arrays):
    float32 = torch.float32
    place: Any = "the CPU"

    def holds(self, x: Tensor) -> bool:
        return x.is_cpu

    def borrow(self, name: str, x: Any) -> Borrowed:
        check_tensor(name, x)
        if type(x) is not Tensor and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {type(x).__name__}, whose memory cannot be read directly")
        if not self.holds(x):
            raise ValueError(f"{name} is on the device {x.device}; it must be on {self.place}")
        kind = TYPES.get(x.dtype)
        if kind is None:
            raise refuse_type(name, x.dtype)
        address, shape, strides = x.data_ptr(), x.shape, x.stride()
        if address <= 4 * x.storage_offset():  # Freed storage is at 0, and is slower to ask for.
            _check_storage(name, x)
        if x.is_neg() or (strides and strides[-1] != 1 and shape[-1] > 1):
            x = self.copy_rows(x, strides)
            address, strides = x.data_ptr(), x.stride()
        return x, address, kind, shape, strides

    def strides(self, x: Tensor) -> Shape:
        return x.stride()

    def dense(self, x: Any) -> Any:
        return x.resolve_neg().contiguous()

    def broadcast(self, x: Any, shape: Shape) -> Any:
        return x.expand(shape)

    def empty(self, like: Any, shape: Shape, dtype: Any = None) -> Any:
        return like.new_empty(size=shape, dtype=dtype)

    def empty_by_token(self, like: Any, shape: Shape, dtype: Any = None) -> Any:
        order = (0, 2, 1, 3)[: len(shape)]  # An operator's result must not be a view.
        return torch.empty_permuted(shape, order, dtype=dtype or like.dtype, device=like.device)

    def operator(self, inputs: Sequence[Any]) -> Callable[..., tuple[Any, Any]] | None:
        return None if is_eager(inputs) and not needs_gradient(inputs) else self.dispatched()

    def dispatched(self) -> Callable[..., tuple[Any, Any]]:
        import writehead._operators as operators

        return operators.attention

    def threads(self) -> int:
        threads = torch.get_num_threads()
        return threads if threads < _abi.MAX_THREADS else _abi.MAX_THREADS

    def run(self, name: str, function: Callable[[], Result], inputs: Sequence[Any]) -> Result:
        if torch.compiler.is_compiling():
            # Traced code could free a tensor between the taking of its address and its use.
            return cast(Result, cast(Any, torch.compiler.disable)(self.run)(name, function, inputs))
        if torch.is_grad_enabled():
            trained = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
            if trained:
                return cast(Result, cast(Any, _NoGradient).apply(name, function, *trained))
        return function()


TORCH = TorchArrays()


def arrays_for(x: Tensor) -> TorchArrays:
    if not x.is_cuda:
        return TORCH
    import writehead._gpu as gpu

    return gpu.GpuArrays(x.device)
