"""The base of every layer of ours, and what it does when the code that it replaces is patched."""

from collections import OrderedDict
from types import FunctionType, ModuleType
from typing import Any, cast

from torch import Tensor, nn

from .._activations import Activation
from .._call import TENSORS, Call
from .._fallback.notices import note_patch
from .._kinds import Kind, formula_of, kind_of
from .._patches import Place, first_patched, places_of
from .._runtime.verdicts import remembered
from .._torch import constant
from . import freezing
from .replacers import checked_getattr

CONSTANT_TYPES = frozenset([type(None), bool, int, float, str])


class Norm(nn.Module):
    """What `convert`, fusion and `summary` can rely on in a layer of any kind."""

    # These have no annotations, which TorchScript would read.
    _norm_kind = cast(Kind, None)
    _stands_in_for = cast("tuple[Place, ...]", ())  # see `standing_in_for`
    _reads = cast("tuple[str, ...]", ())  # the attributes that `_call` reads
    # A layer may contain its activation, as timm's do. These are the attributes that its forward
    # calls after the norm, and whether it fuses them.
    _followers, _fuses = cast("tuple[str, ...]", ()), False

    def _call(self, activation: Activation | None) -> Call:
        """Describes a call from the layer's attributes, with that activation or else its own."""
        raise NotImplementedError

    def _normalise(
        self,
        input: Tensor,
        residual: Any,
        found: Activation | None,
        mask: Any = None,
        bias: Any = None,
    ) -> Tensor:
        """Fusion's way in: the norm alone, with what fusion has found around it. That is an add and
        an activation after it, and the `bias` of the convolution before it."""
        raise NotImplementedError

    def _output_dtype(self, input: Tensor) -> Any:
        return input.dtype

    def _has_usual_shape(self, input: Tensor) -> bool:
        """Whether the input goes to the kernels as it is, with no reshaping or warning first."""
        return True


def is_read_plainly(owner: Any, name: str) -> bool:
    """Whether the attribute is there, and is no property."""
    cls: Any = type(owner)
    if cls is ModuleType:
        return name in owner.__dict__
    if cls.__getattribute__ is not object.__getattribute__:
        return False
    if (of_class := getattr(cls, name, NotImplemented)) is not NotImplemented:
        return type(of_class) is FunctionType or type(of_class) in CONSTANT_TYPES
    own = owner.__dict__ if cls.__dictoffset__ else {}
    fallback = getattr(cls, "__getattr__", None)
    return name in own or (
        (fallback is nn.Module.__getattr__ or fallback is checked_getattr)
        and (name in own["_modules"] or name in own["_parameters"] or name in own["_buffers"])
        and type(own["_parameters"]) in (dict, OrderedDict)  # DeepSpeed's gathers what is read
    )


def _has_plain_attributes(layer: Norm, _: Any) -> bool:
    """A property may give another value each time, and so may a tensor that serves as a number."""
    return all(
        is_read_plainly(layer, name)
        and (name in TENSORS or type(getattr(layer, name)) in CONSTANT_TYPES)
        for name in layer._reads
    )


def _read_call(layer: Norm, activation: Activation | None) -> Call:
    freezing.enforce(layer)
    return layer._call(activation)


call_of = remembered(_read_call, only_if=_has_plain_attributes)


def standing_in_for(original: Any) -> tuple[Place, ...]:
    """Each function that our layer replaces in that class, and where the function is found."""
    kind: Any = kind_of(original)
    if formula_of(original):  # its source vouches for it, whoever has written it
        return (original, "forward", original.forward), *(places_of(kind.base) if kind.base else ())
    return tuple(place for method in kind.methods for place in places_of(original, method))


def original_of(layer: Any) -> Any:
    return type(layer)._stands_in_for[0][0]


@remembered
def is_patched(layer: Any) -> bool:
    cls = type(layer)
    patched = first_patched(cls._stands_in_for)
    if patched is not None and patched[2] is None:
        return _is_still_patched(cls, getattr(patched[0], patched[1], None))
    return patched is not None


@constant
def _is_still_patched(cls: Any, _function: Any) -> bool:
    """For a function that had been replaced before we looked, and may be back by now. The second
    argument makes a compiler watch it."""
    cls._stands_in_for = standing_in_for(cls._stands_in_for[0][0])
    return first_patched(cls._stands_in_for) is not None


def by_patch(layer: Any, input: Any) -> Any:
    """Runs the original class's forward, so that the patch takes effect."""
    freezing.enforce(layer)
    note_patch(original_of(layer).__name__)
    return original_of(layer).forward(layer, input)
