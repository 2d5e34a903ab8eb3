"""Runs copies of a user's model, and leaves the original, its inputs and the random state alone."""

import contextlib
import copy
import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._conversion.convert import check_model
from .._kinds import ANY_KIND, is_synchronised, kind_of
from .._torch import COMPILED_MODULE
from .batches import copy_of, copy_of_model
from .outside_state import OutsideState

Step = Callable[..., Tensor]
F = TypeVar("F", bound=Callable[..., Any])


def explaining_keywords(function: F) -> F:
    """For a function that takes a model's inputs by position alone."""

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords.keys() - inspect.signature(function).parameters.keys():
            raise TypeError(
                f"{function.__name__}() takes no {name}. To give the model a keyword, pass "
                f"step=lambda model, x: model({name}=x), and x by position"
            )
        return function(*arguments, **keywords)

    return cast(F, checked)


def norms_of(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name or "the model": module
        for name, module in model.named_modules()
        if kind_of(type(module))
    }


def tensors_in(value: Any) -> list[Tensor]:
    """The floating tensors in a value, through tuples, lists, dicts and dataclasses."""
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    value = [*value.values()] if isinstance(value, Mapping) else value
    parts = value if isinstance(value, tuple | list) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def _default_step(model: Any, *inputs: Any) -> Tensor:
    outputs = tensors_in(model(*inputs))
    if not outputs:
        raise ValueError("the model returned no floating tensor: give step=, which returns a loss")
    if not torch.is_grad_enabled():
        return outputs[0]
    # A mean of squares would hardly depend on what comes before a last batch norm.
    return sum(output.float().sin().mean() for output in outputs)  # type: ignore[return-value]


class Trial:
    """Holds a private copy of the model, as `model`."""

    def __init__(
        self, model: nn.Module, inputs: tuple[Any, ...], step: Step | None, keeps_mode: bool = False
    ) -> None:
        check_model(model)
        if step is not None and not callable(step):
            raise TypeError(f"step must be a function or None, but got {type(step).__name__}")
        if not inputs and step is None:
            raise ValueError("give the model's inputs after it, or step= to call it with keywords")
        model = getattr(model, COMPILED_MODULE, model)
        if not norms_of(model):
            raise ValueError(
                f"{type(model).__name__} has no {ANY_KIND}, so there is nothing to measure"
            )
        _refuse_collectives(model)
        state = [*model.parameters(), *model.buffers()]
        if any(map(nn.parameter.is_lazy, state)):
            raise ValueError("the model has lazy layers, which cannot be copied: run it once first")
        self.model = copy_of_model(model)
        self._original, self.inputs, self.step = model, inputs, step or _default_step
        layers = norms_of(model).values()
        tensors = [*(t for layer in layers for t in layer.buffers()), *state, *tensors_in(inputs)]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        if self.device.type == "meta":
            raise ValueError("the model is on the meta device, where nothing can be timed")
        self._cards = sorted(
            {t.device.index for t in tensors if t.device.type == self.device.type != "cpu"}
        )
        self.sync = any(map(is_synchronised, layers))  # for `convert`
        if not (self.model.training or keeps_mode):
            self.model.train()

    def own_inputs(self) -> Any:
        """A copy of the inputs for one call of the step, which may change them."""
        return copy_of(self.inputs)

    @contextlib.contextmanager
    def protecting(self) -> Iterator[OutsideState]:
        with self.same_random_state(), contextlib.ExitStack() as undo:
            outside_state = OutsideState(norms_of(self._original), undo)
            outside_state.protect_reach(self.step, self.inputs, self._original)
            yield outside_state

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Around all the measuring. A step may reach more than the model that it is given, so it
        is first run once in each mode, to find out what."""
        with self.protecting() as outside_state:
            for training in (True, False):
                model = self.twin() if training else self.twin().eval()
                inputs = self.own_inputs()
                with self.same_buffers(), torch.set_grad_enabled(training):
                    outside_state.find(model, functools.partial(self.step, model, *inputs))
                del inputs
            yield

    def twin(self) -> nn.Module:
        """A further copy, which shares the tensors: where weights lie changes a time too."""
        state = itertools.chain(self.model.parameters(), self.model.buffers())
        return copy.deepcopy(self.model, {id(tensor): tensor for tensor in state})

    @contextlib.contextmanager
    def same_buffers(self) -> Iterator[None]:
        """Restores the model's buffers afterwards. Its twins share them, and may move them."""
        before = [buffer.clone() for buffer in self.model.buffers()]
        try:
            yield
        finally:
            for buffer, values in zip(self.model.buffers(), before):
                buffer.data.copy_(values)

    def loss_of(self, model: Any, inputs: Any) -> Tensor:
        loss = self.step(model, *inputs)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"step must return a loss of one element, but returned {got}")
        return loss

    @contextlib.contextmanager
    def same_random_state(self) -> Iterator[None]:
        """Restores the random generators afterwards."""
        of_python, of_numpy = random.getstate(), np.random.get_state()
        kind = self.device.type if self._cards else "cuda"
        try:
            with torch.random.fork_rng(self._cards, device_type=kind):
                yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)


def _refuse_collectives(model: nn.Module) -> None:
    """Refuses a synchronised model, whose processes would wait for each other for ever."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        for module in model.modules():
            if is_synchronised(module) or isinstance(module, nn.parallel.DistributedDataParallel):
                raise ValueError(
                    f"the model has a {type(module).__name__}, which would wait for other "
                    "processes: measure it in a single process"
                )
