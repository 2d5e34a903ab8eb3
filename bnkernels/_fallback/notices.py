"""How the user learns that PyTorch computes something. A compiler runs these while it traces."""

import logging
import warnings
from collections.abc import Callable, Mapping

from .._torch import constant

logger = logging.getLogger("bnkernels")
_given: set[str] = set()
# Each hears of every call that PyTorch computes: the reason, or the activation that it applies.
listeners: list[Callable[[str, str], None]] = []
_NAMES_SHOWN = 4


def _tell(reason: str, activation: str = "") -> None:
    for listener in listeners:
        listener(reason, activation)


def _is_new(subject: str) -> bool:
    return subject not in _given and not _given.add(subject)  # type: ignore[func-returns-value]


@constant
def warn(reason: str, what: str) -> None:
    if _is_new(reason):
        warnings.warn(f"bnkernels: {what}: {reason}", stacklevel=2)


@constant
def hand_over(reason: str, kind: str) -> None:
    _tell(reason)
    warn(reason, f"PyTorch computes this {kind}")


@constant
def note_choice(reason: str) -> None:
    """Only logs, for a call that is better left to PyTorch, such as one that a tracer records."""
    _tell(reason)
    logger.info("%s", reason)


@constant
def note_activation(name: str) -> None:
    _tell("", name)
    if _is_new(name):
        logger.warning("PyTorch applies the %s of some layers: see docs/differences.md", name)


@constant
def note_patch(name: str) -> None:
    _tell(f"{name}.forward or a function that it calls was replaced")
    if _is_new(name):
        logger.warning(
            "%s.forward or a function that it calls was replaced, and runs in our place", name
        )


def by_reason(reasons: Mapping[str, str]) -> dict[str, str]:
    """From each layer's name and its reason, to each reason and the first few of its layers."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return {
        reason: ", ".join(names[:_NAMES_SHOWN])
        + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        for reason, names in groups.items()
    }
