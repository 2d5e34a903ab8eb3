"""`freeze` and `unfreeze`. They change no class, so they suit stock and converted layers alike."""

import logging
import re
from typing import Any, TypeVar

from torch import nn

from .._fallback.notices import by_reason
from .._kinds import kind_of, takes
from .._layers import freezing
from .._layers.freezing import StaysInEval
from .._layers.layer import Layer
from .._torch import compiled_name
from .convert import check_model, class_before
from .layer_classes import can_stand_in_for

logger = logging.getLogger("bnkernels")
M = TypeVar("M", bound=nn.Module)


def _affine(layer: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """Finds the weight and the bias, also where pruning or a parametrization has renamed them."""
    pattern = r"(?:parametrizations\.)?(weight|bias)(?:$|[._])"
    found = ((re.match(pattern, name), value) for name, value in layer.named_parameters())
    return [(match[1], value) for match, value in found if match]


def _obstacle(module: Any) -> str:
    if name := compiled_name(module):
        return "is compiled TorchScript" if "BatchNorm" in name and "Frozen" not in name else ""
    if not takes(module, "freeze"):
        return ""
    if module.running_mean is None or module.running_var is None:
        return "has no running statistics"
    if nn.parameter.is_lazy(module.running_mean):
        return "is lazy, and has no running statistics before its first call"
    return ""


def _doubt_about(module: Any) -> str:
    """A warning with a place for the layers' names, or nothing."""
    if takes(module, "freeze"):
        cls = class_before(module)
        if "forward" in vars(module) or not (cls.forward is Layer.forward or can_stand_in_for(cls)):
            return "%s has its own forward: it is frozen if that follows `training`"
    elif "running_mean" in module._buffers and kind_of(type(module)) is None:
        return "did not freeze %s: it is not one of torch's batch norms"
    return ""


def freeze(model: M, *, affine: bool = True) -> M:
    """Makes every batch norm use and keep its running statistics, in any mode. Returns `model`.

    Args:
        model: Any module, converted or not. It is changed in place.
        affine: Also stop the gradients of the layers' weight and bias, and drop those they have.

    Raises:
        ValueError: Names each layer that cannot be frozen. Nothing is then changed.
    """
    check_model(model)
    modules = [(name or "the model", module) for name, module in model.named_modules()]
    if faults := [f"{name} {fault}" for name, module in modules if (fault := _obstacle(module))]:
        raise ValueError(f"nothing was frozen: {'; '.join(faults)}")
    doubts = {name: doubt for name, module in modules if (doubt := _doubt_about(module))}
    for doubt, names in by_reason(doubts).items():
        logger.warning(doubt, names)
    others = (
        module for _, module in modules if not getattr(kind_of(type(module)), "per_sample", False)
    )
    if not any("running_mean" in module._buffers for module in others):
        logger.warning("froze nothing: the model has no batch norm layer")

    unfreeze(model)
    layers = [module for _, module in modules if takes(module, "freeze")]
    for layer in layers:  # all are recorded first, since layers may share a parameter
        trained = {name for name, value in _affine(layer) if affine and value.requires_grad}
        vars(layer).update(train=StaysInEval(layer, trained), training=False)
        freezing.guard(layer)
    for layer in layers if affine else ():
        for _, value in _affine(layer):
            value.requires_grad_(False).grad = None  # or an optimizer would go on applying it
    return model


def unfreeze(model: M) -> M:
    """Undoes `freeze`, in place, and returns `model`.

    Each layer takes the mode that `train()` or `eval()` last asked for, and the parameters that had
    gradients get them again.

    Args:
        model: Any module, or the part of one that is to train again.
    """
    check_model(model)
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    for layer in model.modules():
        if frozen := freezing.frozen_state(layer):
            frozen.keep_statistics()
            del vars(layer)["train"]
            vars(layer).update({"train": frozen.earlier} if frozen.earlier else {})
            layer.training = frozen.mode_beside(parents.get(layer))
            freezing.guard(layer)
            for name, value in _affine(layer):
                if name in frozen.trained:
                    value.requires_grad_()
    return model
