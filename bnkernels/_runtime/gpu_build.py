"""What setup.py built for GPUs, and whether that suits this torch and a given card."""

import json
import re
from pathlib import Path
from typing import Any

import torch

# LLVM's targets whose code runs on a whole family of cards.
_FAMILIES = {
    "gfx9-generic": r"gfx90[02469c]",
    "gfx9-4-generic": r"gfx94[012]|gfx950",
    "gfx10-1-generic": r"gfx101.",
    "gfx10-3-generic": r"gfx103.",
    "gfx11-generic": r"gfx11[05].",
    "gfx12-generic": r"gfx120.",
}


def report() -> dict[str, Any]:
    return json.loads((Path(__file__).parents[1] / "_build.json").read_text())


def toolkit_advice() -> str:
    if torch.version.hip:
        return (
            "reinstall with BNKERNELS_GPU=hip, and ROCM_PATH set to a toolkit that suits the driver"
        )
    return (
        "reinstall with BNKERNELS_GPU=cuda, which fetches CUDA 13 if there is no toolkit; "
        "for an older driver, set CUDA_HOME to a toolkit that suits it"
    )


def _runs_on_cuda(target: str, major: int, minor: int) -> bool:
    """Machine code serves later cards of its own major version, and PTX all later cards."""
    number, kind = target.split("-")
    built = divmod(int(number), 10)
    return built <= (major, minor) and (kind == "virtual" or built[0] == major)


def _runs_on_hip(target: str, card: str) -> bool:
    """Compares names like gfx90a:sramecc+:xnack-. A feature that the target omits may be either."""
    (name, *features), (card_name, *card_features) = target.split(":"), card.split(":")
    is_named = re.fullmatch(_FAMILIES.get(name, name), card_name) is not None
    return is_named and {*features} <= {*card_features}


def obstacle(build: dict[str, Any], index: int) -> str:
    """Why the GPU module cannot serve this card, and the fix; or nothing. It loads no code."""
    if build["gpu"] == "none":
        return f"the GPU module was not built, because {build['why']}; {toolkit_advice()}"
    if build["gpu"] != ("hip" if torch.version.hip else "cuda"):
        return f"the GPU module is for {build['gpu']} but torch is not; {toolkit_advice()}"
    properties, targets = torch.cuda.get_device_properties(index), build["targets"]
    if torch.version.hip:
        wanted = int(torch.version.hip.split(".")[0])
        if build["hip_version"] != wanted:  # its streams would belong to another runtime
            return (
                f"the GPU module was built with ROCm {build['hip_version']}, but torch runs on "
                f"ROCm {wanted}; reinstall with ROCM_PATH set to a ROCm {wanted} toolkit"
            )
        served = any(_runs_on_hip(target, properties.gcnArchName) for target in targets)
        variable, card = "PYTORCH_ROCM_ARCH", properties.gcnArchName.split(":")[0]
    else:
        served = any(_runs_on_cuda(t, properties.major, properties.minor) for t in targets)
        variable, card = "TORCH_CUDA_ARCH_LIST", f"{properties.major}.{properties.minor}"
    if served:
        return ""
    return (
        f"the GPU module ({', '.join(targets)}) has no code for this card; "
        f"reinstall with {variable}={card}"
    )
