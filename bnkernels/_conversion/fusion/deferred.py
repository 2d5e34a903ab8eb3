"""What a fused forward runs. It defers a norm until the activation after it is reached.

`rewrite.py` turns each line between the two into a call of one step of `Deferred`. Each step looks
at the actual callables and tensors, on every call. At the first doubt it releases the norm, which
then runs as it did in the original code. So no later change to the model, such as a hook or a
replaced layer, can make a fused forward wrong.
"""

import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ..._activations import RELU, Activation
from ..._arguments import check_all
from ..._call import Call
from ..._layers.base import Norm
from ..._layers.fast_path import fast_path
from ..._ops.subclasses import unwrapped, wrapped
from ..._runtime import native
from . import plain, sequences
from .meaning import activation_of, works_in_place
from .plain import is_all_watched, is_apart, is_identity, is_norm, is_plain_tensor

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

    __slots__ = ("layer", "residual", "spelling", "value")

    def __init__(self, layer: Any, input: Any) -> None:
        if sequences.is_open(layer) and sequences.may_open(input) and not is_all_watched():
            layer, input = sequences.run_and_defer(layer, input)
        elif not (is_plain_tensor(input) and is_norm(layer) and not is_all_watched()):
            layer, input = None, layer(input)
        self.layer: Any = layer  # None once it has run
        self.value = input
        self.residual: Tensor | None = None
        self.spelling = ""

    @staticmethod
    def defer(layer: Any, input: Any, *others: Any, **keywords: Any) -> "Deferred":
        """Any further arguments pass a mask, in one of the two ways that `mask_in` knows."""
        return (
            DeferredWithMask(layer, input, others, keywords)
            if others or keywords
            else Deferred(layer, input)
        )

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
            self.value = self._run(layer)
            if self.residual is not None:
                self.value, self.residual = _ADDS[self.spelling](self.value, self.residual), None
        return self.value

    def _run(self, layer: Any) -> Any:
        return layer(self.value)

    def _call(self) -> Call:
        return self.layer._call(None)

    def _normalise(self, residual: Any, activation: Activation) -> Any:
        return self.layer._normalise(self.value, residual, activation)

    # Code that now runs before the deferred norm does everything through the next four steps.

    @staticmethod
    def read(deferred: "Deferred | None", owner: Any, name: str) -> Any:
        if (
            deferred is not None
            and deferred.layer is not None
            and not plain.is_read_plainly(owner, name)
        ):
            deferred.release()
        return getattr(owner, name)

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
        if parts is None or not all(is_apart(input, layer) for input in inputs):
            return False
        for part in parts:
            state = *part._parameters.values(), *part._buffers.values()
            is_separate = all(is_apart(tensor, layer, True) for tensor in state)
            if not is_separate or (part._buffers and not self._will_run(part)):
                return False
        return True

    def _will_run(self, before: Any) -> bool:
        """Whether `before`, a layer with buffers, may run ahead of the deferred norm. If it moves
        its statistics, the norm must be sure not to raise, since the original would have stopped
        there."""
        try:
            other = before._call(None) if isinstance(before, Norm) else Call()
            if not other.training or (
                other.running_mean is None and other.num_batches_tracked is None
            ):
                return True
            if not (self.layer._has_usual_shape(self.value) and is_apart(self.residual, before)):
                return False
            self.layer._check_input_dim(self.value)
            check_all(self.value, None, self._call())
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
            and not plain.has_patched_methods()
            and is_plain_tensor(other)
            and is_apart(other, self.layer)
            and other.shape == x.shape
            and other.dtype is x.dtype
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
        is_first = type(right) in (Deferred, DeferredWithMask)
        deferred, other = (right, left) if is_first else (left, right)
        if callee is plain.ADD and deferred._takes(other, is_first):
            deferred.residual, deferred.spelling = other, "r + y" if is_first else "y + r"
        else:
            y = deferred.release()
            deferred.value = callee(other, y) if is_first else callee(y, other)
        return deferred

    def _fuse(self, activation: Activation) -> Any:
        residual = self.residual
        if residual is None or type(residual) is Tensor:
            result = self._normalise(residual, activation)
        else:  # a subclass, whose metadata depends on the order of the operands
            y = self._normalise(unwrapped(residual), activation)
            operands = {"r + y": (residual, y), "y.add_(r); y": ()}.get(
                self.spelling, (y, residual)
            )
            result = wrapped(*operands, result=y)
        self.layer = self.value = self.residual = None  # the forward's frame may keep it
        return result

    @staticmethod
    def activate(callee: Any, deferred: "Deferred", /, *arguments: Any, **keywords: Any) -> Any:
        activation = None if deferred.layer is None else activation_of(callee, arguments, keywords)
        if activation is not None:
            return deferred._fuse(activation)
        is_sequence = deferred.layer is not None and sequences.is_open(callee)
        if is_sequence and not (arguments or keywords) and sequences.may_open(deferred.value):
            parts = sequences.leaves(callee)
            while parts and is_identity(parts[0], deferred.value):
                parts = parts[1:]
            activation = activation_of(parts[0]) if parts else None
            if activation is not None:
                return sequences.run(parts[1:], deferred._fuse(activation))
        result, deferred.value = callee(deferred.release(), *arguments, **keywords), None
        return result

    def relu_method(self, name: str) -> Any:
        if self.layer is not None and not plain.has_patched_methods():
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

    @staticmethod
    def at_once(callee: Any, layer: Any, input: Any) -> Any:
        """`callee(layer(input))`, where nothing comes between the two."""
        if is_plain_tensor(input) and is_norm(layer) and not is_all_watched():
            activation = activation_of(callee)
            if activation is not None:
                return layer._normalise(input, None, activation)
        return Deferred.activate(callee, Deferred(layer, input))


class DeferredWithMask(Deferred):
    __slots__ = ("keywords", "mask", "others")

    def __init__(self, layer: Any, input: Any, others: Any, keywords: Any) -> None:
        self.others, self.keywords = others, keywords
        self.mask = others[1] if others else keywords["mask"]
        self.layer, self.value, self.residual, self.spelling = layer, input, None, ""
        is_plain = is_plain_tensor(input) and (self.mask is None or is_plain_tensor(self.mask))
        if (
            not (is_plain and is_norm(layer) and "mask" in layer._norm_kind.options)
            or is_all_watched()
        ):
            self.layer, self.value = None, self._run(layer)

    def _run(self, layer: Any) -> Any:
        return layer(self.value, *self.others, **self.keywords)

    def _call(self) -> Call:
        return self.layer._with_mask(super()._call(), self.mask)

    def _normalise(self, residual: Any, activation: Activation) -> Any:
        return self.layer._normalise(self.value, residual, activation, self.mask)


# Seven of those steps in native code, for calls with this many arguments. Of the activations they
# know the ReLU, and leave the others to these methods.
NATIVE_ARGUMENTS = dict(at_once=3, defer=2, read=3, call=3, through=2, add=3, activate=2)
_steps = native.Steps(Deferred, plain, fast_path) if fast_path else Deferred
native_steps = SimpleNamespace(**{name: getattr(_steps, name) for name in NATIVE_ARGUMENTS})
