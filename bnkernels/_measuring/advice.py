"""From `compare`'s measurements to the line of code to use.

Noise should not change the advice. So it starts from the fused model, and leaves that only for a
difference beyond the spread. Memory, which has no noise, decides what times cannot.
"""

import math
from typing import NamedTuple

from .contenders import INFERENCE, TRAINING
from .racing import Ratio, speed_up

UNCOMPILED = STOCK, CONVERTED, FUSED, RECOMPUTED = "stock", "converted", "fused", "recomputed"
COMPILED = tuple(f"{name}, compiled" for name in (STOCK, FUSED, RECOMPUTED))
COMPILED_STOCK, COMPILED_FUSED, COMPILED_RECOMPUTED = COMPILED
RECOMPUTING = RECOMPUTED, COMPILED_RECOMPUTED
WORTH_SAVING = 0.9  # of a step's peak memory
CLEAR = 0.05  # a smaller difference in time may not show in the next run

Times = dict[str, dict[str, list[float]]]  # by job, and then by contender


class Advice(NamedTuple):
    use: str  # a contender's name, or nothing
    text: str
    code: str = ""


def _beats(times: dict[str, list[float]], name: str, other: str) -> bool:
    """Whether the first contender is better. One that runs is better than one that fails."""
    if name not in times or other not in times:
        return name in times
    ratio: Ratio = speed_up(times[other], times[name])
    return ratio.is_gain and ratio.median > 1 + CLEAR


def advise(
    times: Times, peaks: dict[str, int], sync: bool, fuses: bool, has_stock: bool = True
) -> Advice:
    """Without `has_stock`, the model uses an option of ours, such as a mask, that stock lacks."""
    main = times[TRAINING] or times[INFERENCE]
    if not main:
        return Advice("", "Nothing ran. Try a smaller batch.")
    best = CONVERTED if not fuses or _beats(main, CONVERTED, FUSED) else FUSED
    if best not in main and RECOMPUTED in main:  # it alone fits in memory
        best = RECOMPUTED
    saves = RECOMPUTED in peaks and peaks[RECOMPUTED] < WORTH_SAVING * peaks.get(STOCK, math.inf)
    gains = any(_beats(of_job, best, STOCK) for of_job in times.values())
    if has_stock and (_beats(main, STOCK, best) or not (gains or saves)):
        best = STOCK
    for other in (COMPILED_STOCK, COMPILED_FUSED):
        best = other if _beats(main, other, best) else best

    def converting(recomputes: bool = False) -> str:
        wanted = {"fuse": fuses and best != CONVERTED, "recompute": recomputes, "sync": sync}
        return f"bnkernels.convert(model{''.join(f', {k}=True' for k in wanted if wanted[k])})"

    verb = "Fuse" if fuses and best != CONVERTED else "Convert"
    if best == STOCK:
        return Advice(best, "Stay with stock: bnkernels gains this model nothing clear here.")
    if best == COMPILED_STOCK and not has_stock:
        code = "model = torch.compile(bnkernels.revert(model))"
        return Advice(best, "Revert the model, and compile it.", code)
    if best == COMPILED_STOCK:
        return Advice(best, "Stay with stock, and compile it.", "model = torch.compile(model)")
    if best == RECOMPUTED:
        return Advice(best, "It could train only with recompute.", f"model = {converting(True)}")
    is_compiled = best == COMPILED_FUSED
    smaller = peaks.get(RECOMPUTING[is_compiled], math.inf)
    # Where nothing fuses, the recomputed contender is also the converted one under recompute().
    recomputes = (best != CONVERTED or not fuses) and smaller < WORTH_SAVING * peaks.get(best, 0)
    text = f"{verb} the model{', and compile it' * is_compiled}."
    if recomputes:
        text += f" With recompute=True the peak memory is {smaller / peaks[best]:.0%} of that."
        # If nothing is faster than stock, memory is the only reason to convert at all.
        if gains and _beats(main, best, RECOMPUTING[is_compiled]):
            text, recomputes = text + " It costs time, so add it only if memory is short.", False
    code = f"torch.compile({converting(recomputes)})" if is_compiled else converting(recomputes)
    return Advice(best, text, f"model = {code}")
