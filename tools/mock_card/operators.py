"""Gives values to torch's CUDA operators.

Each still runs its own host code, which checks its arguments, allocates, and launches kernels that
do nothing. The CPU's operator then computes the results in the same memory.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import HAS_VALUES, collectives, launches
from .values import all_on_host, submit

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")
# These only describe or allocate memory, or have their values from a plain copy.
AS_THEY_ARE = (
    *("empty", "as_strided", "view", "_reshape_alias", "resize", "set_", "record_stream", "is_"),
    *("unfold.", "_local_scalar", "_efficientzero", "_use_cudnn", "_fused_sdp_choice"),
)
# The host code of these reads a result back from the card, so the CPU's operator does all of it.
READ_BACK = ("nonzero.", "masked_select", "_unique", "unique", "equal", "bincount", "repeat_inter")


def _convolution(x: Any, w: Any, pad: Any, stride: Any, dilation: Any, groups: int, *_: Any) -> Any:
    return aten.convolution(x, w, None, stride, pad, dilation, False, [0] * len(pad), groups)


def _depthwise(x: Any, w: Any, _: Any, bias: Any, stride: Any, pad: Any, dilation: Any) -> Any:
    return aten.convolution(x, w, bias, stride, pad, dilation, False, [0] * len(pad), x.shape[1])


# For the operators that the CPU lacks.
ON_THE_CPU: dict[str, Callable[..., Any]] = {
    "cudnn_convolution": _convolution,
    "cudnn_convolution_transpose": lambda x, w, pad, more, stride, dilation, groups, *_: (
        aten.convolution(x, w, None, stride, pad, dilation, True, more, groups)
    ),
    "_conv_depthwise2d": _depthwise,
    "conv_depthwise3d": _depthwise,
    "cudnn_batch_norm": aten.native_batch_norm,
    "cudnn_batch_norm_backward": lambda x, grad, w, mean, var, saved_mean, invstd, eps, _: (
        aten.native_batch_norm_backward(
            grad, x, w, mean, var, saved_mean, invstd, True, eps, [True] * 3
        )
    ),
    "_softmax": lambda x, dim, to_float: aten._softmax(x.float() if to_float else x, dim, False),
    "_log_softmax": lambda x, dim, to_float: aten._log_softmax(
        x.float() if to_float else x, dim, False
    ),
}


class _Thread(threading.local):
    is_in_host_code = False  # where the operators that it calls in turn need no values


thread = _Thread()


@contextlib.contextmanager
def in_host_code() -> Iterator[None]:
    thread.is_in_host_code = True
    try:
        yield
    finally:
        thread.is_in_host_code = False


def _cards_in(values: Any) -> list[torch.device]:
    return [t.device for t in tree_leaves(values) if isinstance(t, Tensor) and t.is_cuda]


def _is_apart(result: Tensor, value: Tensor) -> bool:
    """False if the CPU's operator has written in place, or has no such result."""
    return result.numel() == value.numel() and result.data_ptr() != value.data_ptr()


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    with torch.random.fork_rng([], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


class Operator:
    """Takes the place of one operator's CUDA kernel."""

    def __init__(self, name: str, overload: str) -> None:
        self.name, self.operator = name, getattr(getattr(aten, name), overload or "default")
        self.real = torch.library.get_kernel(self.operator, "CUDA")
        self.on_cpu = ON_THE_CPU.get(name, self.operator) if overload == "" else self.operator

    def host_code(self, keys: Any, arguments: Any, keywords: Any) -> Any:
        arguments = list(arguments)
        for i, (given, declared) in enumerate(zip(arguments, self.operator._schema.arguments)):
            # On the way to Python, the dispatcher has made numbers of some tensors.
            if isinstance(given, int | float | complex) and str(declared.type) == "Tensor":
                beside = next(t for t in arguments if isinstance(t, Tensor))
                dtype = torch.result_type(beside, given)  # type: ignore[arg-type]
                arguments[i] = torch.tensor(given, dtype=dtype, device="cpu")
        return self.real.call_boxed(keys, *arguments, **keywords)

    def with_values(self, keys: Any, *arguments: Any, **keywords: Any) -> Any:
        is_transfer = self.name == "copy_" and arguments[0].device != arguments[1].device
        if thread.is_in_host_code or is_transfer:
            return self.host_code(keys, arguments, keywords)
        with in_host_code(), torch._C.DisableTorchFunction():
            result = self.host_code(keys, arguments, keywords)
            card = _cards_in((result, arguments, keywords))[0]
            seed = self.seed(card, keywords.get("generator"))
            arguments, keywords, outputs = all_on_host((arguments, keywords, result))

            def compute() -> None:
                with _seeded(seed):
                    values = self.on_cpu(*arguments, **keywords)
                for to, value in zip(tree_leaves(outputs), tree_leaves(values)):
                    if to is not None and value is not None and _is_apart(to, value):
                        to.copy_(value.reshape(to.shape))

            submit(compute, card)
        return result

    def seed(self, card: torch.device, given: Any) -> int | None:
        """Random values follow from the card's generator, which the host code has moved on."""
        is_random = torch.Tag.nondeterministic_seeded in self.operator.tags
        if not is_random or torch.cuda.is_current_stream_capturing():
            return None
        generator = given or torch.cuda.default_generators[card.index]
        return hash((generator.initial_seed(), generator.get_offset()))

    def reading_back(self, _: Any, *arguments: Any, **keywords: Any) -> Any:
        with torch._C.DisableTorchFunction():
            card = _cards_in(arguments)[0]
            torch.cuda.current_stream(card).synchronize()
            launches.value += 1
            out = keywords.pop("out", None)
            operator = self.operator.overloadpacket
            result = operator(*all_on_host(arguments), **keywords)
            if out is not None:
                return out.resize_(result.shape).copy_(result)
            return tree_map_only(Tensor, lambda t: t.to(card), result)


# The name and the overload of each operator that has a CUDA kernel.
ON_THE_CARD = [
    each.removeprefix("aten::").partition(".")[::2]
    for each in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]
    if each.startswith("aten::")
]


def _replace(name: str, overload: str) -> None:
    reads_back = f"{name}.".startswith(READ_BACK)
    if reads_back or (HAS_VALUES and not f"{name}.".startswith(AS_THEY_ARE)):
        own = Operator(name, overload)
        kernel = own.reading_back if reads_back else own.with_values
        library.impl(own.operator, kernel, "CUDA", with_keyset=True, allow_override=True)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that kernels are overridden
    for each in ON_THE_CARD:
        _replace(*each)
    collectives.install()
if HAS_VALUES:  # the CPU lacks these three, so attention takes its plain form
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
