"""From `compare`'s measurements to the line of code to use.

Noise should not change the advice. So it starts from the fused model, and leaves that only for a
difference beyond the spread. Memory, which has no noise, decides what times cannot.
"""

from typing import NamedTuple

from .contenders import INFERENCE, TRAINING
from .racing import Ratio, speed_up

STOCK, CONVERTED, FUSED, RECOMPUTED = "stock", "converted", "fused", "recomputed"
COMPILED_STOCK, COMPILED_FUSED = "stock, compiled", "fused, compiled"
WORTH_SAVING = 0.9  # of the memory kept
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


def advise(times: Times, kept: dict[str, int], sync: bool) -> Advice:
    main = times[TRAINING] or times[INFERENCE]
    if not main:
        return Advice("", "Nothing ran. Try a smaller batch.")
    best = CONVERTED if _beats(main, CONVERTED, FUSED) else FUSED
    if best not in main and RECOMPUTED in main:  # it alone fits in memory
        best = RECOMPUTED
    saves = RECOMPUTED in kept and kept[RECOMPUTED] < WORTH_SAVING * kept.get(STOCK, float("inf"))
    gains = any(_beats(of_job, best, STOCK) for of_job in times.values())
    if _beats(main, STOCK, best) or not (gains or saves):
        best = STOCK
    for other in (COMPILED_STOCK, COMPILED_FUSED):
        best = other if _beats(main, other, best) else best

    options = (", fuse=True" if best != CONVERTED else "") + (", sync=True" if sync else "")
    converting = f"bnkernels.convert(model{options})"
    if best == STOCK:
        return Advice(best, "Stay with stock: bnkernels gains this model nothing clear here.")
    if best == COMPILED_STOCK:
        return Advice(best, "Stay with stock, and compile it.", "model = torch.compile(model)")
    if best == COMPILED_FUSED:
        return Advice(
            best, "Fuse the model, and compile it.", f"model = torch.compile({converting})"
        )
    code, block = f"model = {converting}", "\nwith bnkernels.recompute():\n    loss = ..."
    if best == RECOMPUTED:
        return Advice(best, "Only the fused model with recompute() could train.", code + block)
    if (
        best == FUSED
        and RECOMPUTED in kept
        and kept[RECOMPUTED] < WORTH_SAVING * kept.get(FUSED, 0)
    ):
        return Advice(
            best, "Fuse the model. If memory is short, add recompute() too.", code + block
        )
    return Advice(best, "Fuse the model." if best == FUSED else "Convert the model.", code)
