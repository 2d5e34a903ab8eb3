"""Generates subclasses, so that a module changes its behaviour and still passes `isinstance`.

A generated class has no importable name. So a pickle holds its `Blueprint`, and calls `restore` to
generate it again. That function's path and arguments, and each blueprint's `kind`, are a stored
format: do not change them.
"""

import abc
import dis
import functools
import pickle
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._layers.module_probes import fuse_only_if_hooks_are_seen
from .locations import code_of, location_of


class Blueprint(NamedTuple):
    kind: str
    base: Any  # a class
    details: Any = None


Parts = tuple[tuple[type, ...], dict[str, Any]]  # a subclass's further bases, and its attributes
# For each kind of blueprint, a function from its base and its details to those parts.
makers: dict[str, Callable[[Any, Any], Parts]] = {}
finishers: list[Callable[[Any, Blueprint], None]] = []  # each is shown every new class


class _Unannounced(nn.Module):
    """The first base while a class is being made, so that no other's `__init_subclass__` runs."""

    def __init_subclass__(cls) -> None:
        pass


class StandIn:
    """A generated class's version of a method of its base. It would hide a later patch of that
    method, so whenever it is looked up it checks, and gives the patch if there is one."""

    def __init__(self, base: type, name: str, function: FunctionType) -> None:
        self.base, self.name, self.function = base, name, function
        self.original = original = getattr(base, name)
        # A notebook's autoreload keeps the function, and changes what is in it.
        self.code = getattr(original, "__code__", None)
        self.defaults = getattr(original, "__defaults__", None)

    def __get__(self, module: Any, cls: Any = None) -> Any:
        now = getattr(self.base, self.name)
        if now is self.original and now.__code__ is self.code and now.__defaults__ is self.defaults:
            bind = functools.partial if is_dynamo_compiling() else MethodType
            return self.function if module is None else bind(self.function, module)
        return getattr(super(self.owner, cls if module is None else module), self.name)

    def __set_name__(self, owner: type, _: str) -> None:
        self.owner = owner


_torch.never_compile(StandIn.__get__)  # by itself. Within a forward it is still traced


def code_in(cls: type) -> tuple[Any, ...]:
    """That of all its methods. What was made from a class is out of date once this changes."""
    owners = (owner for owner in cls.__mro__ if owner not in (nn.Module, object))
    return tuple(f.__code__ for c in owners for f in vars(c).values() if type(f) is FunctionType)


def derive(blueprint: Blueprint) -> Any:
    return _derive(blueprint, code_in(blueprint.base))


@functools.cache
def _derive(blueprint: Blueprint, _code: Hashable) -> Any:
    kind, base, details = blueprint
    fuse_only_if_hooks_are_seen()  # a class that fuses is made here, for a pickle too
    mixins, attributes = makers[kind](base, details)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        if type(self) is not cls:  # the user's subclass of it, which has a name of its own
            return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]
        return restore, tuple(blueprint), *object.__reduce_ex__(self, 2)[2:]

    # The base's name and place, where TorchScript and inspect look for the source.
    names = ("__module__", "__qualname__", "__doc__", "__firstlineno__")
    identity = {name: getattr(base, name) for name in names if hasattr(base, name)}
    namespace = {
        **identity,
        "_bnkernels_blueprint": blueprint,
        "__reduce_ex__": reduce,
        **attributes,
    }
    # Calling the metaclass would run the user's code, which may register or change classes.
    metaclass: Any = type(base)
    new: Any = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    cls = new(metaclass, base.__name__, (_Unannounced, base, *mixins), namespace)
    type.__setattr__(cls, "__bases__", (base, *mixins))
    for finish in finishers:
        finish(cls, blueprint)
    return cls


def restore(kind: str, base: type[nn.Module], details: Hashable) -> nn.Module:
    """`torch.load` sets the state only of classes that the file names and the user has allowed. So
    the module is of its base class until its state comes."""
    if kind in ("stock_with_epilogue", "stock_with_ghosts", "stock_synchronised"):  # until 0.3
        kind, details = "reverted", (kind == "stock_synchronised", details is not False)
    if kind not in makers or not (isinstance(base, type) and issubclass(base, nn.Module)):
        raise pickle.UnpicklingError(f"bnkernels makes no class of kind {kind!r} from {base!r}")
    cls, module = derive(Blueprint(kind, base, details)), object.__new__(base)

    def set_state(state: Any) -> None:
        vars(module).clear()
        module.__class__ = cls
        module.__setstate__(state)

    # That state may hold a method of the module, which is pickled by its name.
    methods = {name: getattr(cls, name) for name in vars(cls)}
    vars(module).update(
        {name: MethodType(f, module) for name, f in methods.items() if type(f) is FunctionType},
        __setstate__=set_state,
    )
    return module


restore.__module__ = "bnkernels._derived"


def blueprint_of(module: nn.Module) -> Blueprint | None:
    return vars(type(module)).get("_bnkernels_blueprint")


def unfused_class(module: Any) -> Any:
    """Its class before fusion gave it a subclass, if that has happened."""
    blueprint = blueprint_of(module)
    return blueprint.base if blueprint and blueprint.kind.startswith("fused") else type(module)


def _names_in(code: CodeType) -> Iterator[Any]:
    """The names and constants that the code loads, in order, with those of inner functions."""
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _names_in(instruction.argval)
        elif instruction.opname.startswith("LOAD_ATTR") and instruction.argval == "__class__":
            yield ".__class__"
        elif instruction.opname.count("LOAD_FAST") == 2:  # one instruction, from Python 3.13
            yield from instruction.argval
        elif instruction.opname.startswith("LOAD_"):
            yield instruction.argval


def _asks_for_its_class(member: Any, only_for_super: bool) -> bool:
    """Whether it uses `self.__class__` or `type(self)` for more than the class's name."""
    if (code := code_of(member)) is None or not code.co_argcount:
        return False
    names, own = [None, *_names_in(code), None], code.co_varnames[0]
    return any(
        (first, second) in ((own, ".__class__"), ("type", own))
        and after not in ("__name__", "__qualname__")
        and (before == "super" or not only_for_super)
        for before, first, second, after in zip(names, names[1:], names[2:], names[3:])
    )


@functools.cache
def _use_of_exact_class(cls: type) -> str:
    for owner in cls.__mro__:
        if not owner.__module__.startswith(("torch.nn.", "bnkernels")):
            for name, member in vars(owner).items():
                is_code = isinstance(member, (FunctionType, property))
                # The constructor has run by now, and runs again only for a slice or the like.
                if is_code and _asks_for_its_class(member, only_for_super=name == "__init__"):
                    location = location_of(member)
                    return f"{owner.__name__}.{name} uses the object's exact class{location}"
    return ""


def obstacle_to_deriving(module: nn.Module) -> str:
    cls: Any = type(module)
    if nn.utils.parametrize.is_parametrized(module):
        return "it is parametrized, which ties it to its class"
    for name in ("__reduce__", "__reduce_ex__"):
        if getattr(cls, name) is not getattr(object, name):
            return f"{cls.__name__} pickles itself in its own way{location_of(getattr(cls, name))}"
    return _use_of_exact_class(cls)
