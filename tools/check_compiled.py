"""Holds the compiled GPU kernels to what made the prototype fast, with no GPU.

    python tools/check_compiled.py sm_80 sm_90 gfx90a gfx942

It needs nvcc and nvdisasm, or HIPCXX and HIPFLAGS. It covers every 16-byte kernel of float32,
float16 and bfloat16, plain and fused, and exits with 1 if one falls short.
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

from assembly import CUDA, HIP, Kernel, cuda_kernels, hip_kernels, steady_loops
from bnkernels._dispatch import CARDS, VARIANTS, problem_of
from bnkernels._dispatch.gpu import plan_gpu

SOURCE = Path(__file__).resolve().parents[1] / "csrc"
TYPES = ("float32", "float16", "bfloat16")
REGISTER_FILES = {"sm_80": 65536, "sm_90": 65536, "gfx90a": 131072, "gfx942": 131072}
KERNELS_PER_TYPE = 3 * 2 * 2  # walks, directions, plain and fused


class Kind(NamedTuple):
    walk: str
    backward: bool
    fused: bool


def kind_of(name: str) -> Kind | None:
    """From the mangled name. None for the kernels that move single elements."""
    if "4Wide" not in name:
        return None
    *ragged, backward, fused = (flag == "1" for flag in re.findall(r"Lb([01])E", name))
    return Kind("columns" if not ragged else "ragged" if ragged[0] else "planes", backward, fused)


@functools.cache
def planned_threads(card: str, walk: str) -> int:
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
        p.threads * p.blocks_per_multiprocessor for p in plans if p.walk == walk and not p.narrow
    )


def faults_of(kernel: Kernel, kind: Kind, card: str) -> Iterator[str]:
    dialect = CUDA if card.startswith("sm_") else HIP
    if kernel.spilled:
        yield f"spills or uses scratch ({kernel.spilled})"
    allowed = REGISTER_FILES[card] // planned_threads(card, kind.walk)
    if kernel.registers > allowed:
        yield f"has {kernel.registers} registers, and its planned blocks allow {allowed}"
    loops = steady_loops(kernel.lines, dialect)
    if len(loops) < 2:
        yield f"has {len(loops)} loops that read 16 bytes of the ring, not one for each pass"
    wide_stores = 0
    for loop in loops:
        if dialect is CUDA and not any("LDGSTS" in line for line in loop):
            yield "has a loop with no asynchronous copy"
        for line in loop:
            if re.search(dialect.division, line):
                yield f"divides in a loop: {line}"
            if not re.search(dialect.global_access, line):
                continue
            stores, one_byte = re.search(dialect.store, line), re.search(dialect.one_byte, line)
            is_mask = kind.fused and one_byte and bool(stores) != kind.backward
            is_edge = kind.walk == "ragged" and (stores or one_byte)
            if re.search(dialect.sixteen_bytes, line):
                wide_stores += bool(stores)
            elif not (is_mask or is_edge):
                yield f"has a narrow access in a loop: {line}"
    if not wide_stores:
        yield "has no 16-byte store in a loop"


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result


def compile_kernels(card: str, element: str) -> list[Kernel]:
    common = ("-std=c++17", "-O3", f"-I{SOURCE}", SOURCE / f"gpu/kernels_{element}.cu")
    if card.startswith("gfx"):
        compiler = os.environ.get("HIPCXX", "hipcc"), *shlex.split(os.environ.get("HIPFLAGS", ""))
        device_only = f"--offload-arch={card}", "--cuda-device-only", "-S", "-o", "-"
        return list(hip_kernels(_run(*compiler, "-x", "hip", *device_only, *common).stdout))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        report = _run("nvcc", f"-arch={card}", "-cubin", "-Xptxas", "-v", "-o", cubin.name, *common)
        return list(cuda_kernels(_run("nvdisasm", "-c", cubin.name).stdout, report.stderr))


def check(card: str, element: str) -> bool:
    kernels = [(k, kind) for k in compile_kernels(card, element) if (kind := kind_of(k.name))]
    faults = [
        f"{kind} {fault}" for kernel, kind in kernels for fault in faults_of(kernel, kind, card)
    ]
    if len(kernels) != KERNELS_PER_TYPE:
        faults.append(f"expected {KERNELS_PER_TYPE} kernels")
    most = max(kernel.registers for kernel, _ in kernels)
    heading = f"{card} {element}: {len(kernels)} kernels, at most {most} registers"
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
