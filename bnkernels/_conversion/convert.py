"""`convert` and `revert`. Both change a module's class in place, and so keep everything else: its
tensors, hooks and flags, and its identity wherever it is used."""

import logging
from typing import Any, TypeVar

from torch import nn

from .._activations import Activation, module_for
from .._arguments import check_ghost_size
from .._fallback.notices import by_reason
from .._integrations import ddp, timm
from .._kinds import ANY_KIND, is_synchronised, kind_of, name_suggests_a_norm, takes
from .._layers import freezing
from .._layers.base import Norm
from .._layers.classes import OURS, STOCK
from .._layers.layer import Layer
from .._torch import compiled_name
from . import fusion, recomputed
from .derived import blueprint_of, obstacle_to_deriving
from .fusion.findings import given_masks_by
from .fusion.outcomes import outcomes_in
from .fusion.plain import is_sequence
from .layer_classes import can_stand_in_for, class_for, takes_options
from .locations import location_of
from .reverted import stock_class_for

logger = logging.getLogger("bnkernels")
M = TypeVar("M", bound=nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def class_before(layer: nn.Module) -> Any:
    """The layer's class before any `convert`."""
    blueprint = blueprint_of(layer)
    return blueprint.base if blueprint else STOCK.get(type(layer), type(layer))


def is_norm_of_any_kind(module: nn.Module) -> bool:
    """Whether it is of a kind that we serve, or seems to be another library's own batch norm."""
    if name := compiled_name(module):
        return name_suggests_a_norm(name)
    is_named = "batchnorm" in type(module).__name__.lower() and not module._modules
    has_statistics = "running_mean" in module._buffers or "running_mean" in module._parameters
    return is_named or has_statistics or kind_of(type(module)) is not None


def obstacle_to_converting(layer: Any, sync: bool) -> str:
    """For a norm of any kind."""
    if compiled_name(layer):
        return "it is compiled TorchScript"
    before = class_before(layer)
    name, location = before.__name__, location_of(before.forward)
    if kind_of(before) is None:
        return f"{name} looks like a batch norm, but is not one that we know{location}"
    if can_stand_in_for(before) and takes_options(before) and (clash := _clash_in(layer)):
        return f"it has its own {clash}{location_of(before.__init__)}"
    if issubclass(before, Norm):
        return f"{name} is a subclass of one of our layers, and cannot be synchronised"
    if is_synchronised(layer) and not (sync or isinstance(layer, Layer)):
        return "it is a SyncBatchNorm, which only sync=True converts"
    if (forward := recomputed.own_forward(layer)) is not None:
        return f"it has a forward set on the instance{location_of(forward)}"
    has_parts = not timm.is_norm_act(before) or (hasattr(layer, "drop") and hasattr(layer, "act"))
    if not (has_parts and can_stand_in_for(before)):
        return f"{name} has its own forward{location}"
    return "" if blueprint_of(layer) else obstacle_to_deriving(layer)


def _clash_in(layer: nn.Module) -> str:
    """Which of the attributes that our layers add a subclass already uses."""
    is_twin = type(layer) in OURS and vars(layer).get("activation", "") is None  # from torch.fx
    is_ours = isinstance(layer, Layer) or blueprint_of(layer) or is_twin
    names = () if is_ours else ("activation", "variant", "ghost_size")
    return " and ".join(repr(name) for name in names if hasattr(layer, name))


def _convert_layer(layer: Any, fuse: bool, sync: bool, process_group: Any) -> str:
    """Returns what stood in the way, if anything."""
    was_sync = isinstance(layer, Layer) and is_synchronised(layer)
    sync = sync and takes(layer, "sync")
    if was_sync and process_group is not None:
        layer.process_group = process_group
    if isinstance(layer, Layer) and not blueprint_of(layer) and (was_sync or not sync):
        return ""
    if obstacle := obstacle_to_converting(layer, sync):
        return obstacle
    fuse = fuse or getattr(layer, "_fuses", False)
    layer.__class__ = class_for(class_before(layer), sync or was_sync, fuse)
    if not isinstance(layer, Layer):  # it has no options
        return ""
    vars(layer).setdefault("activation", None)
    vars(layer).setdefault("variant", "auto")
    if sync and (process_group is not None or "process_group" not in vars(layer)):
        layer.process_group = process_group
    if sync:
        ddp.allow_our_layers()
    freezing.guard(layer)
    return ""


def _check_ghosts(model: nn.Module, size: Any, sync: bool) -> None:
    """An earlier `convert` may have made either of the two choices that exclude each other."""
    check_ghost_size(size, sync)
    for layer in model.modules():
        check_ghost_size(size, is_synchronised(layer))
        if takes(layer, "ghost_size") and not _clash_in(layer):
            check_ghost_size(vars(layer).get("ghost_size"), sync)


def _warn_of_left(left: dict[str, str]) -> None:
    for reason, names in by_reason(left).items():
        are_many = [*left.values()].count(reason) > 1
        logger.warning("left %s as %s: %s", names, "they are" if are_many else "it is", reason)


def convert(
    model: M,
    *,
    fuse: bool = False,
    recompute: bool = False,
    sync: bool = False,
    process_group: Any = None,
    ghost_size: int | None = None,
) -> M:
    """Makes the model's batch, instance and group norms run our kernels, in place, and returns it.

    What is left alone is logged to the `bnkernels` logger. `summary` shows the whole result.

    Args:
        model: Any module. Its parameters, buffers, names and hooks stay as they are.
        fuse: Also fold each following activation and residual add into its layer.
        recompute: Run each forward of this module under `recompute()`, to save memory.
        sync: Make the batch norms `SyncBatchNorm`, which normalises over several processes.
        process_group: Those processes, with `sync`. By default, all.
        ghost_size: In training, the batch norms take statistics over each run of this many samples.
    """
    check_model(model)
    if process_group is not None and not sync:
        raise ValueError("process_group was given, but sync is False")
    _check_ghosts(model, ghost_size, sync)
    if recompute and type(model).forward is nn.Module.forward and "forward" not in vars(model):
        raise ValueError(
            f"recompute=True needs a forward, and {type(model).__name__} has none: "
            "convert the module that you call"
        )
    _warn_of_left(convert_quietly(model, fuse, sync, process_group))
    for module in model.modules() if ghost_size else ():
        if isinstance(module, Layer) and takes(module, "ghost_size"):
            module.ghost_size = ghost_size
    if not any(isinstance(module, Norm) for module in model.modules()):
        logger.warning(
            "converted nothing: %s has no %s that we take", type(model).__name__, ANY_KIND
        )
    if recompute:
        recomputed.begin(model)
    if fuse and logger.isEnabledFor(logging.INFO):
        outcomes = outcomes_in(model)
        for name, outcome in outcomes.items():
            logger.info(
                "fused %s with %s" if outcome.fused else "left %s unfused: %s", name, outcome
            )
        count = sum(outcome.fused for outcome in outcomes.values())
        logger.info("fused %d of %d layers", count, len(outcomes))
    return model


def convert_quietly(model: nn.Module, fuse: bool, sync: bool, process_group: Any) -> dict[str, str]:
    """Returns why each layer that it left was not converted."""
    left = {}
    for name, module in model.named_modules():
        if why := is_norm_of_any_kind(module) and _convert_layer(module, fuse, sync, process_group):
            left[name or "the model"] = why
    if fuse:
        fusion.fuse(model)
    return left


def _revert_layer(layer: Any, takes_one_input: bool) -> nn.Module:
    before, sync = class_before(layer), is_synchronised(layer)
    activation = layer.activation and Activation(layer.activation, layer.negative_slope)
    residual = vars(layer).pop("_took_residual", False)
    vars(layer).pop("variant", None)
    has_ghosts = vars(layer).get("ghost_size") is not None and takes(layer, "ghost_size")
    if not has_ghosts:
        vars(layer).pop("ghost_size", None)
    hooked = layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks
    if has_ghosts or residual or (activation and (hooked or not takes_one_input)):
        layer.__class__ = stock_class_for(before, sync, has_options=True)
        return layer
    layer.__class__ = stock_class_for(before, sync, has_options=False)
    freezing.guard(layer)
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
    recomputed.end(model)
    places: dict[nn.Module, list[tuple[nn.Module, str]]] = {}
    for parent in model.modules():
        for layer in given_masks_by(parent):
            vars(layer)["_took_residual"] = True
        for name, child in parent._modules.items():
            if isinstance(child, Layer):
                places.setdefault(child, []).append((parent, name))
    left = {}
    for name, layer in list(model.named_modules()):
        if issubclass(class_before(layer), Norm):
            left[name] = f"{class_before(layer).__name__} is a subclass of one of our layers"
            continue
        if not isinstance(layer, Layer):
            if isinstance(layer, Norm):  # which has no options
                layer.__class__ = class_before(layer)
            continue
        uses = places.get(layer, [])
        in_sequences = bool(uses) and all(is_sequence(parent) for parent, _ in uses)
        replacement = _revert_layer(layer, in_sequences)
        for parent, key in uses:
            parent._modules[key] = replacement
    _warn_of_left(left)
    return model
