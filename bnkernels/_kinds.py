"""The table of the kinds of norm that we serve.

This is the only file that tests a layer against torch's norm classes. Other code asks a `Kind` for
the fact that it needs. CONTRIBUTING.md lists what else a new kind takes.
"""

from typing import Any, NamedTuple

# A program may rebind the names in torch.nn, as in `nn.GroupNorm = Other`. These stay as they are.
from torch.nn.modules import batchnorm, instancenorm, normalization
from torch.nn.modules.batchnorm import SyncBatchNorm
from torch.nn.modules.normalization import GroupNorm

from . import _formulas, _torch
from ._call import Call
from ._foreign import has_forward_of


class Kind(NamedTuple):
    name: str
    # torch's base class, and those of its subclasses that we have a layer of the same name for.
    base: Any
    classes: tuple[Any, ...]
    function: str  # in torch.nn.functional
    # Which of "mask", "ghost_size", "sync" and "freeze" apply to it.
    options: frozenset[str] = frozenset()
    methods: tuple[str, ...] = ("forward",)  # of the stock class, which our layer stands in for
    size_check: str = _torch.BATCH_SIZE_CHECK  # torch's refusal of a single value to normalise
    per_sample: bool = False  # each sample has statistics of its own
    synchronised: bool = False  # all processes share the statistics
    always_frozen: bool = False  # the statistics are constants, in any mode
    # For a kind that torch lacks: each package and class whose `forward` marks it.
    foreign: tuple[tuple[str, str], ...] = ()
    # Recognises it in the source of someone's own `forward`, given that class and `base`.
    formula: Any = lambda *_: None


BATCH = Kind(
    "batch norm",
    batchnorm._BatchNorm,
    (batchnorm.BatchNorm1d, batchnorm.BatchNorm2d, batchnorm.BatchNorm3d),
    "batch_norm",
    options=frozenset({"mask", "ghost_size", "sync", "freeze"}),
)
SYNC = BATCH._replace(base=SyncBatchNorm, classes=(SyncBatchNorm,), synchronised=True)
INSTANCE = Kind(
    "instance norm",
    instancenorm._InstanceNorm,
    (instancenorm.InstanceNorm1d, instancenorm.InstanceNorm2d, instancenorm.InstanceNorm3d),
    "instance_norm",
    methods=("forward", "_apply_instance_norm", "_handle_no_batch_input"),
    size_check=_torch.PLANE_SIZE_CHECK,
    per_sample=True,
)
GROUP = Kind(
    "group norm",
    GroupNorm,
    (GroupNorm,),
    "group_norm",
    per_sample=True,
    formula=_formulas.of_group_norm,
)
FROZEN = Kind(
    "batch norm",
    base=(),
    classes=(),
    function="batch_norm",
    always_frozen=True,
    foreign=(("torchvision", "FrozenBatchNorm2d"), ("timm", "FrozenBatchNormAct2d")),
    formula=_formulas.of_frozen_norm,
)
KINDS = SYNC, BATCH, INSTANCE, GROUP, FROZEN  # a class is of the first that it matches

_NAMES = [*dict.fromkeys(kind.name for kind in KINDS)]
ANY_KIND = f"{', '.join(_NAMES[:-1])} or {_NAMES[-1]}"  # for messages
NOT_SERVED = normalization.LayerNorm, normalization.RMSNorm, normalization.LocalResponseNorm


def kind_of(cls: Any) -> Kind | None:
    """The kind of a stock class, of a user's subclass, or of one of our own classes."""
    for kind in KINDS:
        if issubclass(cls, kind.base) or any(has_forward_of(cls, *name) for name in kind.foreign):
            return kind
    return getattr(cls, "_norm_kind", None) or (FROZEN if FROZEN.formula(cls, ()) else None)


def formula_of(cls: Any) -> _formulas.Formula | None:
    """What the class's own `forward` computes, if its source shows that to be a norm."""
    return (kind := kind_of(cls)) and kind.formula(cls, kind.base)


def kind_name_of(call: Call) -> str:
    return (GROUP if call.num_groups else INSTANCE if call.segment_size == 1 else BATCH).name


def takes(layer: Any, option: str) -> bool:
    """Whether it is a norm to which that option applies."""
    kind = kind_of(type(layer))
    return kind is not None and option in kind.options


def is_synchronised(layer: Any) -> bool:
    kind = kind_of(type(layer))
    return kind is not None and kind.synchronised


def has_torchs_forward(cls: type) -> bool:
    """Whether it inherits the `forward` of one of torch's local norms, be that patched or not."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return any(
        owner in kind.classes or vars(owner)["forward"] is kind.base.forward
        for kind in KINDS
        if kind.classes and not kind.synchronised
    )


def name_suggests_a_norm(name: str) -> bool:
    """For a compiled module, of whose class only the name is left."""
    return any(kind.name.title().replace(" ", "") in name for kind in KINDS)
