"""The base of every layer of ours, and what it does when the code that it replaces is patched."""

from typing import Any, cast

from torch import Tensor, nn

from .._activations import Activation
from .._call import Call
from .._fallback.notices import note_patch
from .._kinds import Kind, kind_of
from .._patches import Place, first_patched, places_of
from .._torch import constant
from .._torchscript import renamed
from . import freezing


class Norm(nn.Module):
    """What `convert`, fusion and `summary` can rely on in a layer of any kind."""

    # These have no annotations, which TorchScript would read.
    _norm_kind = cast(Kind, None)
    _stands_in_for = cast("tuple[Place, ...]", ())  # see `standing_in_for`
    _reads = cast("tuple[str, ...]", ())  # attributes that a subclass could turn into properties
    _fuses = False  # whether a layer that contains its activation, as timm's do, fuses it
    activation = cast("str | None", None)

    def _call(self, activation: Activation | None) -> Call:
        """Describes a call with that activation, from the layer's present attributes."""
        raise NotImplementedError

    def _normalise(self, input: Tensor, residual: Any, activation: Activation | None) -> Tensor:
        """What `forward` does, and then an add and an activation that fusion has found."""
        raise NotImplementedError

    def _has_usual_shape(self, input: Tensor) -> bool:
        """Whether the input goes to the kernels as it is, with no reshaping or warning first."""
        return True


def standing_in_for(original: Any) -> tuple[Place, ...]:
    """Each function that our layer replaces in that class, and where the function is found."""
    kind: Any = kind_of(original)
    return tuple(place for method in kind.methods for place in places_of(original, method))


def original_of(layer: Any) -> Any:
    return type(layer)._stands_in_for[0][0]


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
    cls._stands_in_for = standing_in_for(original := cls._stands_in_for[0][0])
    if first_patched(cls._stands_in_for) is not None:
        return True
    cls._stock_forward = renamed((cls._norm_kind.base or original).forward)
    return False


def by_patch(layer: Any, input: Any) -> Any:
    """Runs the original class's forward, so that the patch takes effect."""
    freezing.enforce(layer)
    note_patch(original_of(layer).__name__)
    return original_of(layer).forward(layer, input)
