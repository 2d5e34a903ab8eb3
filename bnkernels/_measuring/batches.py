"""Copies a batch, whatever holds its tensors."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _Cloning(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a history, and copies all that is behind a slice."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **kwargs or {})
        tensor, memo = args
        clone = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        for name, value in vars(tensor).items():  # such as a subclass's metadata
            vars(clone)[name] = copy.deepcopy(value, memo)
        return clone


def copy_of(inputs: tuple[Any, ...]) -> Any:
    """Copies a step's inputs. A module or an optimizer among them is shared instead."""
    tools = (nn.Module, torch.optim.Optimizer)
    memo = {id(each): each for each in inputs if isinstance(each, tools)}
    try:
        with _Cloning():
            return copy.deepcopy(inputs, memo)
    except TypeError as error:
        raise RuntimeError(
            f"each call gets its own inputs, but copy.deepcopy failed: {error}. "
            "Let step= reach whatever cannot be copied by itself."
        ) from error
