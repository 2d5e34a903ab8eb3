"""What a fused forward runs. It defers a norm until the activation after it is reached.

`rewrite.py` turns each line between the two into a call of one step of `Deferred`. Each step looks
at the actual callables and tensors, on every call. At the first doubt it releases the norm, which
then runs as it did in the original code. So no later change to the model, such as a hook or a
replaced layer, can make a fused forward wrong.
"""

import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..._activations import RELU, Activation
from ..._arguments import check_all
from ..._fallback.forward import with_input_bias
from ..._layers.base import Norm, call_of, is_read_plainly
from ..._ops.subclasses import unwrapped, wrapped
from ..._runtime.verdicts import natively, remembered
from . import biases, plain, sequences
from .biases import Biased
from .meaning import activation_of, activation_with, works_in_place
from .plain import are_apart, is_all_watched, is_identity, is_norm, is_plain_tensor

# For each spelling of the add, the original code, given the batch norm's result first.
_ADDS: dict[str, Callable[[Any, Any], Any]] = {
    "y + r": operator.add,
    "r + y": lambda y, r: r + y,
    "y += r": operator.iadd,
    "y.add(r)": lambda y, r: y.add(r),
    "y.add_(r)": lambda y, r: y.add_(r),
    "y.add_(r); y": lambda y, r: (y.add_(r), y)[1],  # a statement, which drops the result
}


def _same(value: Any) -> Any:
    return value


class Deferred:
    """A norm that has not run yet, with its input as `value` and any residual that was added. Once
    it is released, `value` is its result."""

    residual: Tensor | None = None
    bias: Tensor | None = None  # of the convolution before it, which `value` still lacks
    spelling = ""  # of the add
    by_python = False  # it was made by `__init__`, so native code may not run its norm
    # Any further arguments of the norm pass a mask, in one of the two ways that `mask_in` knows.
    others: tuple[Any, ...] = ()
    keywords: Any = None
    mask: Tensor | None = None

    def __init__(self, layer: Any, input: Any, /, *others: Any, **keywords: Any) -> None:
        self.by_python, bias, is_simple = True, None, len(others) + len(keywords) == 0
        if type(input) is Biased:
            takes = is_simple and plain.followers_of(layer) is not None and not is_all_watched()
            input, bias = (input.tensor, input.bias) if takes else (input.whole(), None)
        may_wait = is_plain_tensor(input) and is_norm(layer)
        if not is_simple:
            self.others, self.keywords = others, keywords
            self.mask = mask = others[1] if others else keywords["mask"]
            may_wait = may_wait and "mask" in layer._norm_kind.options
            may_wait = may_wait and (mask is None or is_plain_tensor(mask))
        if not may_wait and is_simple and sequences.may_open(input) and not is_all_watched():
            followers = plain.followers_of(layer)
            parts, first = ((layer,), None) if followers is None else (followers, layer)
            layer, input, bias = sequences.run_and_defer(parts, first, input, bias)
            if not isinstance(layer, Norm):
                layer, input = None, sequences.finish(layer, input, bias)
        elif not may_wait or is_all_watched():
            layer, input = None, layer(with_input_bias(input, bias), *others, **keywords)
        self.layer: Any = layer  # None once it has run
        self.value, self.bias = input, bias

    @staticmethod
    def convolve(callee: Any, input: Any, waits: bool) -> Any:
        """For a call whose result is likely to go to a norm. If it `waits`, code runs before that
        norm, and could change the bias."""
        if not biases.may_leave_out(input):
            return callee(input)
        if not biases.is_convolution(callee):
            callee, input, bias = sequences.run_and_defer((callee,), None, input, None)
            if not biases.is_convolution(callee):
                return sequences.finish(callee, input, bias)
        y, bias = biases.convolve(callee, input)
        return y if bias is None else Biased(y, bias.clone() if waits else bias)

    plus = staticmethod(biases.plus)

    @staticmethod
    def normalise(layer: Any, input: Any) -> Any:
        """For a norm that may take a bias, but has no activation to wait for."""
        return Deferred(layer, input).release() if type(input) is Biased else layer(input)

    @staticmethod
    def defer(layer: Any, input: Any, /, *others: Any, **keywords: Any) -> "Deferred":
        return Deferred(layer, input, *others, **keywords)

    @staticmethod
    def passing(value: Any) -> "Deferred":
        """For a branch that has no batch norm, but goes on as one that has."""
        return Deferred(_same, value)

    def finish(self) -> Any:
        """For a branch that has no activation."""
        result, self.value = self.release(), None
        return result

    def release(self) -> Any:
        if self.layer is not None:
            layer, self.layer = self.layer, None
            if self.keywords is None:
                self.value = layer._normalise(self.value, None, None, None, self.bias)
            else:
                self.value = layer(self.value, *self.others, **self.keywords)
            if self.residual is not None:
                self.value, self.residual = _ADDS[self.spelling](self.value, self.residual), None
        return self.value

    # Code that now runs before the deferred norm does everything through the next four steps.

    def read(self, owner: Any, name: str) -> Any:
        value = plain.attribute(owner, name)
        if value is not NotImplemented:
            return value
        self.release()
        return getattr(owner, name)

    getattr = staticmethod(getattr)  # for a read while no norm waits

    def item(self, items: Any, index: int) -> Any:
        if type(items) not in (list, tuple) or index >= len(items):
            self.release()
        return items[index]

    def tested(self, value: Any) -> Any:
        """Returns the value, whose truth is about to be taken."""
        if self.layer is not None and not plain.is_tested_plainly(value):
            self.release()
        return value

    def call(self, callee: Any, input: Any, *others: Any, **keywords: Any) -> Any:
        if self.layer is None or not self._may_wait_for(callee, input, *others, *keywords.values()):
            self.release()
            return callee(input, *others, **keywords)
        try:
            return callee(input, *others, **keywords)
        except BaseException:
            try:
                self.release()  # in the original it has run by now
            except Exception as first:  # such as running out of memory: the original ends here
                first.__context__ = None
                raise
            raise

    def _may_wait_for(self, callee: Any, *inputs: Any) -> bool:
        layer, parts = self.layer, plain.inert_parts(callee)
        if parts is None or not are_apart(inputs, layer):
            return False
        state: list[Any] = []
        for part in parts:
            state += *part._parameters.values(), *part._buffers.values()
            if part._buffers and not self._will_run(part):
                return False
        return are_apart(state, layer, True)

    def _will_run(self, before: Any) -> bool:
        """Whether `before`, a layer with buffers, may run ahead of the deferred norm. If it moves
        its statistics, the norm must be sure not to raise, since the original would have stopped
        there."""
        layer, x = self.layer, self.value
        try:
            other = call_of(before, None) if isinstance(before, Norm) else None
            if other is None or not other.training:
                return True
            if other.running_mean is None and other.num_batches_tracked is None:
                return True
            is_apart = self.residual is None or are_apart([self.residual], before)
            if not (is_apart and layer._has_usual_shape(x)):
                return False
            layer._check_input_dim(x)
            call = call_of(layer, None)
            check_all(x, None, call if self.mask is None else layer._with_mask(call, self.mask))
        except Exception:
            return False
        return True

    # The steps of the chain. Their arguments come in the order in which the original has them.

    @staticmethod
    def through(callee: Any, deferred: "Deferred") -> "Deferred":
        if deferred.layer is None or not is_identity(callee, deferred.value):
            deferred.value = callee(deferred.release())
        return deferred

    def _takes(self, other: Any, is_first: bool) -> bool:
        x = self.value
        return (
            self.layer is not None
            and self.residual is None
            and not plain.is_any_patched(plain.METHODS)
            and is_plain_tensor(other)
            and are_apart([other], self.layer)
            and other.shape == x.shape
            and (other.dtype is x.dtype or other.dtype is self.layer._output_dtype(x))
            and ((other.is_cpu and x.is_cpu) or other.device == x.device)
            and (not is_first or other.stride() == x.stride())  # or it sets the layout
        )

    def add(self, other: Any, spelling: str) -> "Deferred":
        if self._takes(other, spelling == "r + y"):
            self.residual, self.spelling = other, spelling
        else:
            self.value = _ADDS[spelling](self.release(), other)
        return self

    @staticmethod
    def added_to(other: Any, deferred: "Deferred") -> "Deferred":
        return deferred.add(other, "r + y")

    @staticmethod
    def added_by(callee: Any, left: Any, right: Any) -> "Deferred":
        is_first = type(right) is Deferred
        deferred, other = (right, left) if is_first else (left, right)
        if callee is plain.ADD and deferred._takes(other, is_first):
            deferred.residual, deferred.spelling = other, "r + y" if is_first else "y + r"
        else:
            y = deferred.release()
            deferred.value = callee(other, y) if is_first else callee(y, other)
        return deferred

    def _fuse(self, activation: Activation) -> Any:
        layer, residual = self.layer, self.residual
        if residual is None or type(residual) is Tensor:
            result = layer._normalise(self.value, residual, activation, self.mask, self.bias)
        else:  # a subclass, whose metadata depends on the order of the operands
            y = layer._normalise(self.value, unwrapped(residual), activation, self.mask, self.bias)
            operands = {"r + y": (residual, y), "y.add_(r); y": ()}.get(
                self.spelling, (y, residual)
            )
            result = wrapped(*operands, result=y)
        self.layer = self.value = self.residual = None  # the forward's frame may keep it
        return result

    @staticmethod
    def activate(callee: Any, deferred: "Deferred", /, *arguments: Any, **keywords: Any) -> Any:
        if deferred.layer is None:
            pass
        elif arguments or keywords:
            if activation := activation_with(callee, arguments, keywords):
                return deferred._fuse(activation)
        elif activation := activation_of(callee):
            return deferred._fuse(activation)
        elif (
            plain.is_sequence(callee)
            and sequences.is_open(callee)
            and sequences.may_open(deferred.value)
        ):
            parts = sequences.leaves(callee)
            while parts and is_identity(parts[0], deferred.value):
                parts = parts[1:]
            activation = activation_of(parts[0]) if parts else None
            if activation is not None:
                return sequences.run(parts[1:], deferred._fuse(activation))
        result, deferred.value = callee(deferred.release(), *arguments, **keywords), None
        return result

    def relu_method(self, name: str) -> Any:
        if self.layer is not None and not plain.is_any_patched(plain.METHODS):
            return self._fuse(RELU)
        result, self.value = getattr(self.release(), name)(), None
        return result

    @staticmethod
    def dropped(callee: Any, deferred: "Deferred", /, *arguments: Any, **keywords: Any) -> Any:
        """For a statement that drops the result. Returns what the variable then holds."""
        if deferred.layer is not None and works_in_place(callee, arguments, keywords):
            return Deferred.activate(callee, deferred, *arguments, **keywords)
        callee(deferred.release(), *arguments, **keywords)
        return deferred.value


# Native code has these steps, for calls with this many arguments.
NATIVE_ARGUMENTS = dict(defer=2, read=3, call=3, add=3, activate=2, through=2, getattr=2)
native_steps: Any = Deferred
if _steps := sequences.steps:
    native_steps = SimpleNamespace(
        **{name: getattr(_steps, name) for name in ("read", "through", "call", "add", "activate")},
        defer=functools.partial(_steps.defer, Deferred),
        getattr=natively(remembered(getattr, is_read_plainly)),  # Module.__getattr__ is slow
    )
