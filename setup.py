"""Finds a GPU toolkit and drives CMakeLists.txt. docs/building.md lists the variables it reads."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
# The names that torch takes for families of cards.
CUDA_NAMES = {"kepler+tesla": "3.7", "kepler": "3.5", "maxwell+tegra": "5.3", "maxwell": "5.0 5.2"}
CUDA_NAMES |= {"pascal": "6.0 6.1", "volta+tegra": "7.2", "volta": "7.0", "turing": "7.5"}
CUDA_NAMES |= {"ampere+tegra": "8.7", "ampere": "8.0 8.6", "ada": "8.9", "hopper": "9.0"}
CUDA_NAMES |= {"blackwell+tegra": "11.0", "blackwell": "10.0 12.0", "rubin": "10.7"}
CUDA_NAMES |= dict.fromkeys(("all", "common"), "7.5 8.0 8.6 8.9 9.0 10.0 12.0")
# NVIDIA's own packages. The oldest that can be used, since a driver compiles no PTX that is newer
# than itself. From glibc 2.42, math.h declares an rsqrt that clashes with that of nvcc 13.0.
GLIBC = tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1])))
NVCC_PACKAGES = [f"cuda-toolkit[nvcc,cudart,cccl]=={'13.2' if GLIBC >= (2, 42) else '13.0'}.*"]
JOBS = int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)
ASKED = os.environ.get("BNKERNELS_GPU")
Report = dict[str, object]  # what the package will know of its build


class BuildError(Exception):
    """Has the tool's own message."""


def find_tool(name: str, home_variable: str, usual_home: str, *first: Path) -> str | None:
    home = os.environ.get(home_variable)
    search = [*([f"{home}/bin"] if home else []), *map(str, first), *os.get_exec_path(), usual_home]
    return shutil.which(name, path=os.pathsep.join(search))


def find_hipcc() -> str | None:
    """ROCm from pip puts a Python script on the path, which cannot import its package in an
    isolated build. The compiler itself is inside that package."""
    package = "_rocm_sdk_core/bin"
    own = Path(sysconfig.get_path("platlib"), package)
    found = os.environ.get("HIPCXX") or find_tool("hipcc", "ROCM_PATH", "/opt/rocm/bin", own)
    if found is None or Path(found).name != "hipcc":
        return found
    environment = Path(shutil.which(found) or found).parent.parent
    return str(next(environment.glob(f"lib*/python3*/*-packages/{package}/hipcc"), found))


def nvcc_from_pypi() -> Path | None:
    places = (Path(folder, "nvidia/cu13/bin/nvcc") for folder in sys.path)
    return next((place for place in places if place.is_file()), None)


def run(*command: object) -> str:
    """What a tool prints."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(f"{words[0]} cannot run: {error}") from None
    if result.returncode:
        raise BuildError(f"{result.stdout}\n{words[0]} failed")
    return result.stdout


def visible_cards(pattern: str, *command: object) -> list[str]:
    """None, if the tool that lists them is absent or finds no device."""
    try:
        return re.findall(f"(?m)^{pattern}$", run(*command))
    except BuildError:
        return []


def cuda_architectures(nvcc: object) -> list[str]:
    """Each gets machine code and the newest gets PTX too, so that later cards run."""
    wanted = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip().lower().replace("+ptx", "")
    query = "nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"
    visible = " ".join(visible_cards(r"\d+\.\d", *query))
    # NVIDIA's containers list every card that their torch was built for, which is not a request.
    if not wanted or ("NVIDIA_PYTORCH_VERSION" in os.environ and len(wanted.split()) > 4):
        wanted = visible or wanted
    names = CUDA_NAMES | dict.fromkeys(("native", "auto"), visible or "8.0")
    words = (names.get(word, word) for word in (wanted.replace(";", " ").split() or ["8.0"]))
    numbers = set()
    for word in " ".join(words).split():
        match = re.fullmatch(r"(\d+)\.(\d)[af]?", word)
        if not match:
            sys.exit(f"TORCH_CUDA_ARCH_LIST has {word!r}; write it like '8.0;9.0'")
        numbers.add(int(match[1] + match[2]))
    # A card that this nvcc does not know gets the nearest older one's code, if there is any.
    known = {*map(int, visible_cards(r"compute_(\d+)", nvcc, "--list-gpu-arch"))} or numbers
    if too_old := sorted(n for n in numbers if n < min(known)):
        print(f"{nvcc} cannot compile for these older cards: {too_old}", file=sys.stderr)
    numbers = {max(k for k in known if k <= n) for n in numbers - {*too_old}} or numbers
    return [f"{n}-real" for n in sorted(numbers)] + [f"{max(numbers)}-virtual"]


def for_cuda(found: str | None) -> tuple[Report, dict[str, object]]:
    """By now pip has put nvcc into the build's environment, if `setup_requires` asked for it."""
    nvcc = found or nvcc_from_pypi()
    if not nvcc:
        raise BuildError(
            f"no nvcc was found: set CUDA_HOME, or run pip install {shlex.join(NVCC_PACKAGES)}"
        )
    # nvcc looks for its runtime in lib64, and NVIDIA's packages on PyPI have it in lib.
    beside = Path(nvcc).parent.parent / "lib"
    if (beside / "libcudart_static.a").is_file():
        folders = [str(beside), os.environ.get("LIBRARY_PATH", "")]
        os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    targets = cuda_architectures(nvcc)
    return {"targets": targets}, {
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_ARCHITECTURES": ";".join(targets),
        # Four files take nearly all the time. Further cores compile their cards side by side.
        "BNKERNELS_CUDA_THREADS": max(1, JOBS // 4),
    }


def hip_architectures(toolkit: Path) -> list[str]:
    wanted = os.environ.get("PYTORCH_ROCM_ARCH", "").replace(";", " ").replace(",", " ").split()
    lister = find_tool("rocm_agent_enumerator", "ROCM_PATH", "/opt/rocm/bin", toolkit / "bin")
    wanted = wanted or sorted(set(visible_cards("gfx.*", lister) if lister else ()) - {"gfx000"})
    return wanted or ["gfx90a", "gfx942", "gfx1100"]


def for_hip(compiler: str | None) -> tuple[Report, dict[str, object]]:
    if not compiler:
        raise BuildError("no compiler was found: set ROCM_PATH or HIPCXX")
    toolkit = Path(shutil.which(compiler) or compiler).parent.parent
    targets = hip_architectures(toolkit)
    flags = shlex.split(os.environ.get("HIPFLAGS", "")) + [f"--offload-arch={t}" for t in targets]
    if any("amdgcnspirv" in flag for flag in flags):
        raise BuildError(
            "amdgcnspirv is no target for these kernels, which must know a card's lanes when they "
            "are compiled: name the cards in PYTORCH_ROCM_ARCH, like 'gfx90a;gfx942'"
        )
    preprocess = ["-x", "hip", "--cuda-host-only", "-include", "hip/hip_version.h", "-E", "-dM"]
    version = re.search(r"HIP_VERSION_MAJOR (\d+)", run(compiler, *flags, *preprocess, os.devnull))
    if not version:
        raise BuildError(f"{compiler} finds no version in hip/hip_version.h")
    return {"targets": targets, "hip_version": int(version[1])}, {
        "BNKERNELS_HIP_COMPILER": compiler,
        "BNKERNELS_HIP_FLAGS": shlex.join(flags),
        "BNKERNELS_HIP_TOOLKIT": toolkit,
        "BNKERNELS_HIP_VERSION": version[1],
    }


COMPILERS = {
    "cuda": os.environ.get("CUDACXX") or find_tool("nvcc", "CUDA_HOME", "/usr/local/cuda/bin"),
    "hip": find_hipcc(),
}
VENDOR = ASKED or next((name for name, found in COMPILERS.items() if found), "none")
if VENDOR not in (*COMPILERS, "none"):
    sys.exit(f"BNKERNELS_GPU is {VENDOR!r}; it must be cuda, hip or none")


class BuildWithCMake(build_ext):
    def run(self) -> None:
        why = "BNKERNELS_GPU was none" if ASKED else "neither nvcc nor hipcc was found"
        if VENDOR != "none":
            try:
                report, options = (for_cuda if VENDOR == "cuda" else for_hip)(COMPILERS[VENDOR])
                return self.build({"gpu": VENDOR, **report}, options)
            except BuildError as error:
                if ASKED:
                    sys.exit(f"{error}\nBNKERNELS_GPU is {VENDOR}, but that module cannot be built")
                print(f"{error}\nBuilding the CPU module alone.", file=sys.stderr)
                # pip hides that, so the package repeats the likeliest cause when it meets a card.
                lines = str(error).strip().splitlines()
                cause = next((x for x in lines if re.search("(?i)error:|fatal", x)), lines[0])
                why = f"{COMPILERS[VENDOR]} was found, but does not work ({cause.strip()})"
        try:
            self.build({"gpu": "none", "why": why}, {})
        except BuildError as error:
            sys.exit(str(error))

    def build(self, report: Report, of_gpu: dict[str, object]) -> None:
        work = Path(self.build_temp).resolve()
        package = Path(self.get_ext_fullpath("bnkernels._cpu")).resolve().parent
        package.mkdir(parents=True, exist_ok=True)
        for stale in package.glob("_gpu*.so"):
            stale.unlink()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": package,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "BNKERNELS_GPU": report["gpu"],
            **of_gpu,
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: the cache would point into the last isolated build's environment, which is gone.
        print(run("cmake", "--fresh", "-GNinja", "-S", ROOT, "-B", work, *defines), end="")
        print(run("cmake", "--build", work, "--parallel", JOBS), end="")
        (package / "_build.json").write_text(json.dumps(report) + "\n")

    def finalize_options(self) -> None:
        super().finalize_options()
        if self.editable_mode:
            self.inplace = True


LACKS_NVCC = VENDOR == "cuda" and not COMPILERS["cuda"] and not nvcc_from_pypi()
setup(
    ext_modules=[Extension("bnkernels._cpu", [])],  # CMake puts _gpu beside it
    setup_requires=NVCC_PACKAGES if LACKS_NVCC else [],
    cmdclass={"build_ext": BuildWithCMake},
)
