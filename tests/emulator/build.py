"""Compiles the shipped GPU source for the CPU, and caches the result by its inputs' hash."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[1] / "csrc"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bnkernels-emulator"
EMPTY_HEADERS = (
    "cooperative_groups.h",
    "cuda_bf16.h",
    "cuda_fp16.h",
    "cuda_pipeline_primitives.h",
)
# Shows machine.cpp each load and store of a launch that starts early. It excludes AddressSanitizer.
WATCHING = "-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0"


def flags_for(name, card):
    flags = ["-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"]
    flags += ["-fno-strict-aliasing", "-fcf-protection=none"]
    if platform.machine() == "x86_64":
        flags += ["-mf16c"]
    if name.startswith("gfx"):
        flags += ["-D__HIP__", *(["-D__GFX9__"] if card.lanes == 64 else [])]
    else:
        architecture = 900 if card.largest_cluster > 1 else 800 if card.async_copies else 750
        flags += [f"-D__CUDA_ARCH__={architecture}"]
    # Fibers' stacks are unknown to the sanitizer; tensors and shared memory are what it watches.
    if os.environ.get("BNKERNELS_EMULATOR_ASAN"):
        flags += [
            "-fsanitize=address",
            "-fno-sanitize-address-use-after-scope",
            "--param=asan-stack=0",
        ]
    return flags


def library_for(name, card):
    compiler, flags = shlex.split(os.environ.get("CXX", "g++")), flags_for(name, card)
    inputs = [
        *SOURCE.glob("core/*"),
        *SOURCE.glob("gpu/*"),
        *HERE.rglob("*.h"),
        *HERE.glob("*.cpp"),
    ]
    digest = hashlib.sha256(" ".join(compiler + flags).encode())
    for path in sorted(inputs):
        digest.update(path.read_bytes())
    library = CACHE / f"{digest.hexdigest()[:24]}.so"
    if library.exists():
        return library

    is_watched = card.largest_cluster > 1 and "-fsanitize=address" not in flags
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        work = Path(folder)
        for header in EMPTY_HEADERS:
            (work / header).touch()

        def compile_one(path):
            output = work / f"{path.stem}.o"
            includes = [f"-I{where}" for where in (SOURCE, HERE / "include", work)]
            own = WATCHING if is_watched and path.name.startswith("kernels_") else ()
            command = [*compiler, *flags, *own, *includes, "-x", "c++", "-c", path, "-o", output]
            subprocess.run(command, check=True)
            return output

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(
                pool.map(compile_one, [p for p in inputs if p.suffix in (".cu", ".cpp")])
            )
        subprocess.run([*compiler, *flags, "-shared", *objects, "-o", work / "out.so"], check=True)
        (work / "out.so").replace(library)
    return library
