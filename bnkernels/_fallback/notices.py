"""How the user learns that PyTorch computes something. A compiler runs these while it traces."""

import logging
import warnings

from .._torch import constant

logger = logging.getLogger("bnkernels")
_given: set[str] = set()


def _is_new(subject: str) -> bool:
    return subject not in _given and not _given.add(subject)  # type: ignore[func-returns-value]


@constant
def warn(reason: str, what: str = "PyTorch computes this batch norm") -> None:
    if _is_new(reason):
        warnings.warn(f"bnkernels: {what}: {reason}", stacklevel=2)


@constant
def note_recording(what: str) -> None:
    """Only logs, since a tracer's user wants the stock operator in the graph."""
    logger.info("%s records PyTorch's own batch norm", what)


@constant
def note_activation(name: str) -> None:
    if _is_new(name):
        logger.warning("PyTorch applies the %s of some layers: see docs/differences.md", name)


@constant
def note_patch(name: str) -> None:
    if _is_new(name):
        logger.warning(
            "%s.forward or a function that it calls was replaced, and runs in our place", name
        )
