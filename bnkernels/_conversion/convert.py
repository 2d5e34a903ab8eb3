"""`convert` and `revert`. Both change a module's class in place, and so keep everything else: its
tensors, hooks and flags, and its identity wherever it is used."""

import logging
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .._activations import Activation, module_for
from .._integrations import ddp, timm
from .._layers import staying
from .._layers.frozen import Frozen
from .._layers.modules import Layer
from .._layers.sync import SyncBatchNorm
from . import fusion
from .derived import blueprint_of, obstacle_to_deriving
from .layer_classes import (
    OURS,
    STOCK,
    can_stand_in_for,
    class_for,
    frozen_class_for,
    is_frozen_class,
    stock_class_for,
)

logger = logging.getLogger("bnkernels")
M = TypeVar("M", bound=nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def class_before(layer: nn.Module) -> Any:
    """The layer's class before any `convert`."""
    blueprint = blueprint_of(layer)
    return blueprint.base if blueprint else STOCK.get(type(layer), type(layer))


def _obstacle(layer: nn.Module, sync: bool) -> str:
    before = class_before(layer)
    if issubclass(before, Layer):
        return f"{before.__name__} is a subclass of one of our layers, and cannot be synchronised"
    if isinstance(layer, nn.SyncBatchNorm) and not (sync or isinstance(layer, Layer)):
        return "it is a SyncBatchNorm, which only sync=True converts"
    lacks_parts = timm.is_norm_act(before) and not (
        hasattr(layer, "drop") and hasattr(layer, "act")
    )
    if "forward" in vars(layer) or lacks_parts or not can_stand_in_for(before):
        return f"{before.__name__} has its own forward"
    return "" if blueprint_of(layer) else obstacle_to_deriving(layer)


def _convert_layer(layer: Any, fuse: bool, sync: bool, process_group: Any) -> str:
    """Returns what stood in the way, if anything."""
    was_sync = isinstance(layer, SyncBatchNorm)
    if was_sync and process_group is not None:
        layer.process_group = process_group
    if isinstance(layer, Layer) and not blueprint_of(layer) and (was_sync or not sync):
        return ""
    obstacle = _obstacle(layer, sync)
    if obstacle:
        return obstacle
    fuse = fuse or getattr(layer, "_fuses", False)
    layer.__class__ = class_for(class_before(layer), sync or was_sync, fuse)
    vars(layer).setdefault("activation", None)
    vars(layer).setdefault("variant", "auto")
    if sync and (process_group is not None or "process_group" not in vars(layer)):
        layer.process_group = process_group
    if sync:
        ddp.allow_our_layers()
    staying.guard(layer)
    return ""


def _convert_frozen(layer: Any, fuse: bool) -> str:
    obstacle = "" if blueprint_of(layer) else obstacle_to_deriving(layer)
    if "forward" in vars(layer):
        obstacle = "it has its own forward"
    if not obstacle:
        fuse = fuse or getattr(layer, "_fuses", False)
        layer.__class__ = frozen_class_for(class_before(layer), fuse)
    return obstacle


def _clashes(layer: nn.Module) -> bool:
    """Whether a subclass already uses one of the attributes that our layers add."""
    is_twin = type(layer) in OURS and vars(layer).get("activation", "") is None  # from torch.fx
    is_ours = isinstance(layer, Layer) or blueprint_of(layer) or is_twin
    return not is_ours and (hasattr(layer, "activation") or hasattr(layer, "variant"))


def convert(model: M, *, fuse: bool = False, sync: bool = False, process_group: Any = None) -> M:
    """Makes the model's batch norms run our kernels, in place, and returns it.

    What is left alone is logged to the `bnkernels` logger, and at INFO what is fused.

    Args:
        model: Any module. Its parameters, buffers, names and hooks stay as they are.
        fuse: Also fold each following activation and residual add into its batch norm.
        sync: Make the layers `SyncBatchNorm`, which normalises over several processes.
        process_group: Those processes, with `sync`. By default, all.
    """
    check_model(model)
    if process_group is not None and not sync:
        raise ValueError("process_group was given, but sync is False")
    left, fusions = convert_quietly(model, fuse, sync, process_group)
    for name, obstacle in left.items():
        logger.warning("left %s as it is: %s", name, obstacle)
    for name, (fused, outcome) in fusions.items():
        logger.info("fused %s with %s" if fused else "left %s unfused: %s", name, outcome)
    if fuse:
        count = sum(fused for fused, _ in fusions.values())
        logger.info("fused %d of %d batch norms", count, len(fusions))
    return model


class Outcomes(NamedTuple):
    """What `convert` did, under each layer's name."""

    left: dict[str, str]  # why it was not converted
    fusions: dict[str, tuple[bool, str]]  # whether it is fused, and with what or why not


def convert_quietly(model: nn.Module, fuse: bool, sync: bool, process_group: Any) -> Outcomes:
    left = {}
    for name, module in model.named_modules():
        is_frozen, obstacle = is_frozen_class(class_before(module)), ""
        if (is_frozen or isinstance(module, _BatchNorm)) and _clashes(module):
            obstacle = "it has its own 'activation' or 'variant'"
        elif isinstance(module, _BatchNorm):
            obstacle = _convert_layer(module, fuse, sync, process_group)
        elif is_frozen:
            obstacle = _convert_frozen(module, fuse)
        elif isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name:
            obstacle = "it is compiled TorchScript"
        if obstacle:
            left[name or "the model"] = obstacle
    return Outcomes(left, fusion.fuse(model) if fuse else {})


def _revert_layer(layer: Any, takes_one_input: bool) -> nn.Module:
    before, sync = class_before(layer), isinstance(layer, SyncBatchNorm)
    activation = layer.activation and Activation(layer.activation, layer.negative_slope)
    residual = vars(layer).pop("_took_residual", False)
    vars(layer).pop("variant", None)
    hooked = layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks
    if residual or (activation and (hooked or not takes_one_input)):
        layer.__class__ = stock_class_for(before, sync, has_epilogue=True)
        return layer
    layer.__class__ = stock_class_for(before, sync, has_epilogue=False)
    staying.guard(layer)
    vars(layer).pop("activation", None)
    if before in OURS or activation:  # or the slope may be a subclass's own
        vars(layer).pop("negative_slope", None)
    if not activation:
        return layer
    pair = nn.Sequential(layer, module_for(activation))
    pair.training = pair[1].training = layer.training
    return pair


def revert(model: M) -> M:
    """Gives the model stock layers that compute the same function, in place, and returns it.

    Args:
        model: Any module, converted or not.
    """
    check_model(model)
    fusion.unfuse(model)
    places: dict[nn.Module, list[tuple[nn.Module, str]]] = {}
    for parent in model.modules():
        for name, child in parent._modules.items():
            if isinstance(child, Layer):
                places.setdefault(child, []).append((parent, name))
    for name, layer in list(model.named_modules()):
        if issubclass(class_before(layer), (Layer, Frozen)):
            logger.warning("left %s as it is: it is a subclass of one of our layers", name)
            continue
        if isinstance(layer, Frozen):
            layer.__class__ = class_before(layer)
        if not isinstance(layer, Layer):
            continue
        uses = places.get(layer, [])
        in_sequences = bool(uses) and all(fusion.is_sequence(parent) for parent, _ in uses)
        replacement = _revert_layer(layer, in_sequences)
        for parent, key in uses:
            parent._modules[key] = replacement
    return model
