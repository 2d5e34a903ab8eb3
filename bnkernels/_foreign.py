"""Recognises another package's class without importing that package."""

import inspect
from typing import Any


def has_forward_of(cls: Any, package: str, name: str) -> bool:
    """Whether the class has the forward of that package's class of that name."""
    forward = inspect.getattr_static(cls, "forward", None)
    is_named = getattr(forward, "__qualname__", "") == f"{name}.forward"
    return is_named and str(forward.__module__).startswith(f"{package}.")


def is_named(cls: type, package: str, name: str) -> bool:
    return cls.__name__ == name and cls.__module__.startswith(f"{package}.")
