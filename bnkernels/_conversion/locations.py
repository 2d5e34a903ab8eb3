"""Where in the user's source a reason points."""

import inspect
from types import CodeType
from typing import Any


def code_of(function: Any) -> CodeType | None:
    """Past any decorators, and for a property too."""
    code = getattr(inspect.unwrap(getattr(function, "fget", function)), "__code__", None)
    return code if isinstance(code, CodeType) else None


def location_of(function: Any, line: int | None = None) -> str:
    """Text to put after a reason: that line of the function's file, or else its first."""
    code = code_of(function)
    return f" ({code.co_filename}:{line or code.co_firstlineno})" if code else ""
