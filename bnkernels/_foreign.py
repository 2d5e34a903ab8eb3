"""Recognises another package's class without importing that package."""

import inspect
from typing import Any


def has_forward_of(cls: Any, package: str, name: str, method: str = "forward") -> bool:
    """Whether the class has the forward, or that method, of that package's class of that name."""
    forward = inspect.getattr_static(cls, method, None)
    is_named = getattr(forward, "__qualname__", "") == f"{name}.{method}"
    return is_named and str(forward.__module__).startswith(f"{package}.")


def is_named(cls: type, package: str, name: str) -> bool:
    return cls.__name__ == name and cls.__module__.startswith(f"{package}.")
