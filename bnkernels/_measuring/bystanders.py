"""Protects what a step reaches besides the copy that it is given: the user's own model, through a
lambda that `deepcopy` left as it was, or a teacher or a loss that has state of its own."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook


class _ReachesOriginalError(ValueError):
    pass


class Bystanders:
    """What else a step changes, such as a teacher or an optimizer. `undo` restores it."""

    def __init__(
        self, original: nn.Module, norms: Mapping[str, nn.Module], undo: contextlib.ExitStack
    ) -> None:
        self._norms, self._undo = {id(layer): name for name, layer in norms.items()}, undo
        self._known: dict[int, Any] = {}
        self._protect(original, and_parameters=False)  # it may be large, and is seldom reached
        undo.enter_context(register_optimizer_step_pre_hook(self._protect_optimizer))

    def _is_new(self, thing: Any) -> bool:
        known = self._known.get(id(thing))
        self._known[id(thing)] = weakref.ref(thing)
        return known is None or known() is not thing

    def _set_gradient_aside(self, leaf: Tensor) -> None:
        if leaf.is_leaf and self._is_new(leaf):
            self._undo.callback(_give_gradient, weakref.ref(leaf), leaf.grad)
            leaf.grad = None

    def _keep_values(self, tensor: Tensor) -> None:
        if tensor.layout is torch.strided and not (tensor.is_meta or nn.parameter.is_lazy(tensor)):
            self._undo.callback(_give_values, tensor, tensor.detach().to("cpu", copy=True))

    def _protect(self, module: nn.Module, and_parameters: bool) -> None:
        for part in filter(self._is_new, module.modules()):
            self._undo.callback(part._buffers.update, dict(part._buffers))
            for buffer in part.buffers(recurse=False):
                self._keep_values(buffer)
            for parameter in part.parameters(recurse=False):
                self._set_gradient_aside(parameter)
                if and_parameters:
                    self._keep_values(parameter)

    def _protect_optimizer(self, optimizer: Any, *_: Any) -> None:
        if self._is_new(optimizer):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            state = copy.deepcopy(optimizer.state, {id(p): p for p in parameters})
            self._undo.callback(setattr, optimizer, "state", state)
            for parameter in parameters:
                self._keep_values(parameter)

    def run(self, given: nn.Module, step: Callable[[], Any]) -> Any:
        """Runs the step, and protects each module that it calls outside `given`."""
        own = {id(module) for module in given.modules()}

        def look(module: nn.Module, _: Any) -> None:
            if name := self._norms.get(id(module)):
                raise _ReachesOriginalError(
                    f"the step called {name} of your own model, and not of the copy that it was "
                    "given. It must use its first argument. In the model, replace any lambda or "
                    "inner function that refers to it with a method, which a copy takes along."
                )
            if id(module) not in own:
                self._protect(module, and_parameters=True)

        with register_module_forward_pre_hook(look):
            return step()

    def find(self, given: nn.Module, step: Callable[[], Any]) -> None:
        """Runs the step. If that fails, the contenders will meet the error and report it."""
        try:
            loss = self.run(given, step)
        except _ReachesOriginalError as error:
            raise ValueError(str(error)) from None
        except Exception:
            return
        for leaf in _leaves_of(loss):
            self._set_gradient_aside(leaf)


def _leaves_of(loss: Any) -> Iterator[Tensor]:
    seen, nodes = {None}, [getattr(loss, "grad_fn", None)]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += (following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable


def _give_gradient(reference: Any, gradient: Tensor | None) -> None:
    if (leaf := reference()) is not None:
        leaf.grad = gradient


def _give_values(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode():
        if tensor.shape != values.shape:
            tensor.data = values.to(tensor.device)
        elif not torch.equal(tensor.cpu(), values):  # an expanded one could not be written to
            tensor.data.copy_(values)
