"""transformers' activation classes."""

import functools
from typing import Any

import torch.nn.functional as F

from .._foreign import is_named

_BY_FORMULA = {
    "SiLUActivation": "silu",
    "NewGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
}
_BY_ATTRIBUTE = ("GELUActivation", "GELUTanh", "MishActivation")  # which call their `act`
_OWN_METHODS = {"gelu_python": "gelu", "gelu_tanh_python": "gelu_tanh"}


def activation_of(module: Any) -> str | None:
    cls = type(module)
    if cls.__module__ != "transformers.activations":
        return None
    if cls.__name__ not in _BY_ATTRIBUTE:
        return _BY_FORMULA.get(cls.__name__)
    act = module.act
    if type(act) is functools.partial:
        is_tanh = act.func is F.gelu and not act.args and act.keywords == {"approximate": "tanh"}
        return "gelu_tanh" if is_tanh else None
    if act is F.gelu or act is F.mish:
        return "gelu" if act is F.gelu else "mish"
    is_own = getattr(act, "__self__", None) is module
    return _OWN_METHODS.get(act.__name__.lstrip("_")) if is_own else None


def is_identity(cls: type) -> bool:
    return is_named(cls, "transformers", "LinearActivation")
