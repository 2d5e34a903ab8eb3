"""Holds the compiled GPU kernels to what made the prototype fast, with no GPU.

    python tools/check_compiled.py sm_80 sm_90 gfx90a gfx942

It needs nvcc and nvdisasm, or HIPCXX and HIPFLAGS. It covers every 16-byte kernel of float32,
float16 and bfloat16, with every epilogue, and exits with 1 if one falls short.
"""

import argparse
import functools
import itertools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from assembly import CUDA, HIP, Kernel, cuda_kernels, hip_kernels
from bnkernels._dispatch import CARDS, VARIANTS, problem_of
from bnkernels._dispatch.gpu import plan_gpu
from control_flow import longest_step, round_trips, steady_loops

SOURCE = Path(__file__).resolve().parents[1] / "csrc"
TYPES = {"float32": "float", "float16": "Half", "bfloat16": "BFloat16"}  # with their names in C++
REGISTER_FILES = {"sm_80": 65536, "sm_90": 65536, "gfx90a": 131072, "gfx942": 131072}
EPILOGUES = ("plain", "relu", "any", "masked")
KERNELS_PER_TYPE = 3 * 2 * len(EPILOGUES)  # patterns, directions and epilogues
GRID_BARRIER = r"^(ds_gws|s_sleep)"  # AMD's hardware barrier, and the wait of its software one

# Instructions in the summing loop and the writing loop of the prototype that was timed on an H200,
# compiled by nvcc 13.0 for sm_90 and counted by `steady_loops`. For each pattern: the forward,
# plain and with a residual and a ReLU, and then the backward likewise.
PROTOTYPE = {
    "float32": {
        "planes": [(159, 167), (152, 217), (161, 173), (185, 247)],
        "ragged": [(200, 215), (222, 287), (208, 231), (265, 352)],
        "columns": [(179, 151), (139, 162), (199, 207), (174, 205)],
    },
    "float16": {
        "planes": [(199, 213), (192, 307), (217, 243), (254, 314)],
        "ragged": [(236, 285), (276, 420), (272, 343), (399, 498)],
        "columns": [(242, 239), (171, 248), (291, 319), (226, 274)],
    },
    "bfloat16": {
        "planes": [(199, 213), (192, 307), (217, 243), (251, 321)],
        "ragged": [(236, 285), (276, 420), (272, 343), (355, 503)],
        "columns": [(242, 239), (171, 248), (291, 324), (224, 274)],
    },
}
MOST_GROWTH = 1.15
# The kernels for any activation have no prototype. By calculation an H100 can spend this much on
# each 2-byte element of a backward, and twice that on a 4-byte one, before memory waits for it.
BUDGETS = {"instructions": (".", 57), "special functions": (r"\bMUFU\b", 7)}
# These miss the first budget, on the work of finding where planes end or of applying a mask. That
# is reported on every run, and is a failure once it grows past the figure here.
KNOWN_MISSES = {("any", "ragged"): 67, ("masked", "ragged"): 77}
KNOWN_MISSES |= {("masked", "planes"): 63, ("masked", "columns"): 63}
BYTES_PER_STEP = 2 * 16  # of each tensor, in one thread


class Kind(NamedTuple):
    pattern: str
    backward: bool
    epilogue: str

    @property
    def has_every_activation(self) -> bool:
        return self.epilogue in EPILOGUES[2:]


def kind_of(name: str) -> Kind:
    """From the mangled name."""
    *ragged, backward = (flag == "1" for flag in re.findall(r"Lb([01])E", name))
    epilogue = EPILOGUES[int(re.findall(r"8EpilogueE(\d)E", name)[0])]
    return Kind(
        "columns" if not ragged else "ragged" if ragged[0] else "planes", backward, epilogue
    )


@functools.cache
def planned_threads(card: str, pattern: str) -> int:
    """The most threads that any plan keeps on one multiprocessor."""
    shapes = itertools.product((2, 32, 256), (3, 64, 1024), (7, 13, 56))
    plans = (
        plan_gpu(
            problem_of((n, c, s, s), size, last)._replace(backward=backward), CARDS[card], variant
        )
        for (n, c, s), size, last, backward, variant in itertools.product(
            shapes, (2, 4), (False, True), (False, True), VARIANTS
        )
    )
    return max(
        p.threads * p.blocks_per_multiprocessor
        for p in plans
        if p.pattern == pattern and not p.narrow
    )


def growth_of(kernel: Kernel, kind: Kind, element: str) -> float:
    """The longer of the two loops on sm_90, each over the prototype's."""
    counts = PROTOTYPE[element][kind.pattern][2 * kind.backward + (kind.epilogue == "relu")]
    loops = zip(steady_loops(kernel.code, CUDA), counts)
    return max(sum(not kernel.code[i].is_label for i in loop) / count for loop, count in loops)


def spending_of(kernel: Kernel) -> dict[str, float]:
    """For each 2 bytes, on the longest way through each pass: the costliest activation's."""
    loops = steady_loops(kernel.code, CUDA)
    passes = loops[: len(loops) // 2], loops[len(loops) // 2 :]

    def most(pattern: str) -> int:
        return sum(
            max(longest_step(kernel.code, CUDA, x, pattern) for x in each) for each in passes
        )

    return {what: most(pattern) * 2 / BYTES_PER_STEP for what, (pattern, _) in BUDGETS.items()}


def faults_of(kernel: Kernel, kind: Kind, card: str, element: str) -> Iterator[str]:
    dialect = CUDA if card.startswith("sm_") else HIP
    if kernel.spilled:
        yield f"spills or uses scratch ({kernel.spilled})"
    allowed = REGISTER_FILES[card] // planned_threads(card, kind.pattern)
    if kernel.registers > allowed:
        yield f"has {kernel.registers} registers, and its planned blocks allow {allowed}"
    if any(re.search(GRID_BARRIER, line.text) for line in kernel.code):
        yield "has a grid barrier"
    loops = steady_loops(kernel.code, dialect)
    has_two_kinds = kind.backward and kind.has_every_activation  # piecewise linear, and smooth
    if len(loops) != (4 if has_two_kinds else 2):
        yield f"has {len(loops)} loops that read 16 bytes of the pipeline, not one for each pass"
        return
    trips = max(round_trips(kernel.code, dialect, x) for x in loops[: len(loops) // 2])
    if trips > 1:
        yield f"waits for global memory {trips} times in a row before its first loop"
    if card == "sm_90" and kind.has_every_activation:
        for what, spent in spending_of(kernel).items():
            is_known = what == "instructions" and spent <= KNOWN_MISSES.get(
                (kind.epilogue, kind.pattern), 0
            )
            if spent > (budget := BUDGETS[what][1]) and not is_known:
                yield f"spends {spent:.1f} {what} on 2 bytes, and its budget is {budget:.0f}"
    elif card == "sm_90" and (growth := growth_of(kernel, kind, element)) > MOST_GROWTH:
        yield f"has a loop with {growth:.2f} times the prototype's instructions"
    wide_stores = 0
    for loop in ([kernel.code[i].text for i in lines] for lines in loops):
        if dialect is CUDA and not any("LDGSTS" in line for line in loop):
            yield "has a loop with no asynchronous copy"
        for line in loop:
            is_activations = kind.has_every_activation and re.search(dialect.reciprocal, line)
            if re.search(dialect.division, line) and not is_activations:
                yield f"divides in a loop: {line}"
            if not re.search(dialect.global_access, line):
                continue
            stores, one_byte = (
                re.search(dialect.global_store, line),
                re.search(dialect.one_byte, line),
            )
            is_bits = kind.epilogue != "plain" and one_byte and bool(stores) != kind.backward
            is_bits = is_bits or (kind.epilogue == "masked" and one_byte and not stores)
            is_edge = kind.pattern == "ragged" and stores
            if re.search(dialect.sixteen_bytes, line):
                wide_stores += bool(stores)
            elif not (is_bits or is_edge):
                yield f"has a narrow access in a loop: {line}"
    if not wide_stores:
        yield "has no 16-byte store in a loop"


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result


def compile_kernels(card: str, element: str) -> list[Kernel]:
    """Only the 16-byte ones, since the others take long and are not checked."""
    with tempfile.NamedTemporaryFile("w", suffix=".cu") as source:
        print('#include "gpu/kernel.cuh"\nnamespace bn::gpu {', file=source)
        for pattern in ("Planes<Wide<{}>, false>", "Planes<Wide<{}>, true>", "Columns<Wide<{}>>"):
            name = pattern.format(TYPES[element])
            print(f"template Kernel kernel_for_pattern<{name}>(bool, Epilogue);", file=source)
        print("}", file=source, flush=True)
        return _kernels_in(source.name, card)


def _kernels_in(source: str, card: str) -> list[Kernel]:
    common = "-std=c++17", "-O3", f"-I{SOURCE}", source
    if card.startswith("gfx"):
        compiler = os.environ.get("HIPCXX", "hipcc"), *shlex.split(os.environ.get("HIPFLAGS", ""))
        device_only = f"--offload-arch={card}", "--cuda-device-only", "-S", "-o", "-"
        return list(hip_kernels(_run(*compiler, "-x", "hip", *device_only, *common).stdout))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        report = _run("nvcc", f"-arch={card}", "-cubin", "-Xptxas", "-v", "-o", cubin.name, *common)
        return list(cuda_kernels(_run("nvdisasm", "-c", "-hex", cubin.name).stdout, report.stderr))


def _notes_on(kernel: Kernel, kind: Kind) -> Iterator[str]:
    if kind.backward and kind.has_every_activation:
        for what, spent in spending_of(kernel).items():
            verdict = "MISSED" if spent > BUDGETS[what][1] else "met"
            budget = f"budget {BUDGETS[what][1]} {verdict}"
            yield f"{kind.pattern}, {kind.epilogue}: {spent:.1f} {what} on 2 bytes, {budget}"


def check(card: str, element: str) -> bool:
    kernels = [(kernel, kind_of(kernel.name)) for kernel in compile_kernels(card, element)]
    faults = [
        f"{kind} {fault}"
        for kernel, kind in kernels
        for fault in faults_of(kernel, kind, card, element)
    ]
    if len(kernels) != KERNELS_PER_TYPE:
        faults.append(f"expected {KERNELS_PER_TYPE} kernels")
    notes: list[str] = []
    most = max(kernel.registers for kernel, _ in kernels)
    heading = f"{card} {element}: {len(kernels)} kernels, at most {most} registers"
    if card == "sm_90" and not faults:
        growths = [
            growth_of(kernel, kind, element)
            for kernel, kind in kernels
            if not kind.has_every_activation
        ]
        heading += f", loops at most {max(growths):.2f} times the prototype's"
        notes = [note for kernel, kind in kernels for note in _notes_on(kernel, kind)]
    print(f"{heading}: {'FAILED' if faults else 'ok'}", *faults, *notes, sep="\n  ", flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="+", choices=REGISTER_FILES)
    jobs = itertools.product(parser.parse_args().cards, TYPES)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(lambda job: check(*job), jobs))) else 1


if __name__ == "__main__":
    sys.exit(main())
