"""Pickles of converted and frozen models name these at this path, so it must stay."""

from ._conversion.derived import restore
from ._conversion.recomputed import RecomputedForward
from ._layers.freezing import StaysInEval, reset_nothing, stay_in_eval

__all__ = ["RecomputedForward", "StaysInEval", "reset_nothing", "restore", "stay_in_eval"]
