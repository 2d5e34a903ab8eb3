"""Holds the compiled GPU kernels to those that were measured on a card, with no GPU.

    python tools/check_compiled.py sm_80 sm_90 gfx90a gfx942

It needs nvcc 13.0 and nvdisasm, or HIPCXX and HIPFLAGS. It covers every 16-byte kernel of float32,
float16 and bfloat16, with every epilogue, and exits with 1 if one falls short.
"""

import argparse
import csv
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
from control_flow import round_trips, steady_loops

SOURCE = Path(__file__).resolve().parents[1] / "csrc"
TYPES = {"float32": "float", "float16": "Half", "bfloat16": "BFloat16"}  # with their names in C++
REGISTER_FILES = {"sm_80": 65536, "sm_90": 65536, "gfx90a": 131072, "gfx942": 131072}
EPILOGUES = ("plain", "relu", "any", "masked")
KERNELS_PER_TYPE = 3 * 2 * len(EPILOGUES)  # patterns, directions and epilogues
GRID_BARRIER = r"^(ds_gws|s_sleep)"  # AMD's hardware barrier, and the wait of its software one

# The kernels that were timed on an H100 and an H200. Each has the instructions of its loops for
# sm_90, as `steady_loops` finds them, and the cards whose compiler has it wait twice before those.
MEASURED = Path(__file__).with_name("measured_kernels.csv")
TOLERANCE = 0.02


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


@functools.cache
def measured(kind: Kind, element: str) -> tuple[list[int], list[str]]:
    key = [element, kind.pattern, "backward" if kind.backward else "forward", kind.epilogue]
    rows = csv.reader(MEASURED.read_text().splitlines())
    loops, cards = next(row[4:] for row in rows if row[:4] == key)
    return [int(count) for count in loops.split()], cards.split()


def ratios_of(kernel: Kernel, kind: Kind, element: str) -> list[float]:
    """Each loop's instructions on sm_90, over the measured kernel's."""
    loops = zip(steady_loops(kernel.code, CUDA), measured(kind, element)[0])
    return [sum(not kernel.code[i].is_label for i in loop) / count for loop, count in loops]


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
    if trips > (2 if card in measured(kind, element)[1] else 1):
        yield f"waits for global memory {trips} times in a row before its first loop"
    for ratio in ratios_of(kernel, kind, element) if card == "sm_90" else ():
        if abs(ratio - 1) > TOLERANCE:
            yield f"has a loop with {ratio:.2f} times the measured kernel's instructions"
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
            stores = re.search(dialect.global_store, line)
            # A forward stores the activation's bits by bytes. They and the mask are read by words.
            if stores:
                is_bits = kind.epilogue != "plain" and not kind.backward
            else:
                is_bits = kind.epilogue == "masked" or (kind.epilogue != "plain" and kind.backward)
            is_bits = is_bits and bool(
                re.search(dialect.one_byte if stores else dialect.one_word, line)
            )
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


def check(card: str, element: str) -> bool:
    kernels = [(kernel, kind_of(kernel.name)) for kernel in compile_kernels(card, element)]
    faults = [
        f"{kind} {fault}"
        for kernel, kind in kernels
        for fault in faults_of(kernel, kind, card, element)
    ]
    if len(kernels) != KERNELS_PER_TYPE:
        faults.append(f"expected {KERNELS_PER_TYPE} kernels")
    most = max(kernel.registers for kernel, _ in kernels)
    heading = f"{card} {element}: {len(kernels)} kernels, at most {most} registers"
    if card == "sm_90" and not faults:
        drift = max(abs(r - 1) for each in kernels for r in ratios_of(*each, element))
        heading += f", loops within {drift:.1%} of the measured ones"
    print(f"{heading}: {'FAILED' if faults else 'ok'}", *faults, sep="\n  ", flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="+", choices=REGISTER_FILES)
    jobs = itertools.product(parser.parse_args().cards, TYPES)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return 0 if all(list(pool.map(lambda job: check(*job), jobs))) else 1


if __name__ == "__main__":
    sys.exit(main())
