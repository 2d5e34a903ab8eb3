"""Saves and restores the state outside the copied model that a user's step may change: their own
model, a teacher, a moving average, an optimizer or its scheduler."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .reach import MOST_ITEMS, has_state, nodes_from, reached_from

LOOSE_BYTES = 2**26  # of the tensors that are no part of any state. More would be a data set
_TABLES = dict, collections.OrderedDict, collections.defaultdict, collections.Counter


class _ReachesOriginalError(ValueError):
    pass


class OutsideState:
    """What else a step changes. `undo` restores it."""

    def __init__(self, norms: Mapping[str, nn.Module], undo: contextlib.ExitStack) -> None:
        self._norms, self._undo = {id(layer): name for name, layer in norms.items()}, undo
        self._known: dict[int, Any] = {}
        self._kept: set[int] = set()  # the tensors whose values `undo` has
        hook = register_optimizer_step_pre_hook(lambda optimizer, *_: self._protect(optimizer))
        undo.enter_context(hook)

    def protect_reach(self, step: Any, inputs: Any, original: nn.Module) -> None:
        """All that can be found before the step runs. Each call gets copies of the inputs."""
        room = LOOSE_BYTES
        for thing in (*reached_from(step), *filter(has_state, reached_from(inputs))):
            is_loose = isinstance(thing, Tensor) and not isinstance(thing, nn.Parameter)
            if is_loose and not thing.requires_grad:
                if type(thing) is not Tensor or (size := thing.numel() * thing.itemsize) > room:
                    continue
                room -= size
            self._protect(thing)
        self._protect(original, and_parameters=False)  # they may be large, and are seldom reached

    def _is_new(self, thing: Any) -> bool:
        known = self._known.get(id(thing))
        self._known[id(thing)] = weakref.ref(thing)
        return known is None or known() is not thing

    def _set_gradient_aside(self, leaf: Tensor) -> None:
        if leaf.is_leaf and self._is_new(leaf):
            self._undo.callback(_give_gradient, weakref.ref(leaf), leaf.grad)
            leaf.grad = None

    def _protect(self, thing: Any, and_parameters: bool = True) -> None:
        """A tensor, or an object with state, through all its attributes."""
        waiting, seen = [thing], set[int]()
        while waiting:
            if id(thing := waiting.pop()) in seen:
                continue
            seen.add(id(thing))
            kind = type(thing)
            if issubclass(kind, Tensor):
                if id(thing) not in self._kept and (and_parameters or kind is not nn.Parameter):
                    self._keep_values(thing)
                self._set_gradient_aside(thing)
            elif kind is torch.Generator:
                self._undo.callback(thing.set_state, thing.get_state())
            elif kind in _TABLES and len(thing) <= MOST_ITEMS:
                self._undo.callback(_give_items, thing, dict(thing))
                waiting += thing.values()
            elif kind in (list, tuple) and len(thing) <= MOST_ITEMS:
                if kind is list:
                    self._undo.callback(thing.__setitem__, slice(None), [*thing])
                waiting += thing
            elif has_state(thing) and self._is_new(thing):
                waiting.append(vars(thing))

    def _keep_values(self, tensor: Tensor) -> None:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        if is_dense and not (tensor.is_meta or nn.parameter.is_lazy(tensor)):
            self._kept.add(id(tensor))
            self._undo.callback(_give_values, tensor, tensor.detach().to("cpu", copy=True))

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
                self._protect(module)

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
        for node in nodes_from([getattr(loss, "grad_fn", None)]):
            if hasattr(node, "variable"):
                self._set_gradient_aside(node.variable)


def _give_items(table: dict[Any, Any], items: dict[Any, Any]) -> None:
    table.clear()
    for key, value in items.items():
        table[key] = value


def _give_gradient(reference: Any, gradient: Tensor | None) -> None:
    if (leaf := reference()) is not None:
        leaf.grad = gradient


def _give_values(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode():
        if tensor.shape != values.shape:
            tensor.data = values.to(tensor.device)
        elif not torch.equal(tensor.cpu(), values):  # an expanded one could not be written to
            tensor.data.copy_(values)
