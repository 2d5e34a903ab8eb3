"""The memory job of bench/model.py: what each way of saving memory saves, and what it costs."""

import importlib
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

import bnkernels
from steps import TrainingStep, model_and_images

ARMS = ("stock", "fused", "recomputed", "checkpoint")
# The second is stock with `activation_memory_budget`, which has the compiler recompute by itself.
COMPILED_ARMS = (
    "stock, compiled",
    "stock, compiled to a budget",
    "fused, compiled",
    "recomputed, compiled",
)
BUDGET = 0.5  # of the memory that the compiler would otherwise keep
NORMS_IN_A_BLOCK = 4


def _norms_in(*modules: nn.Module) -> int:
    return sum(isinstance(part, _BatchNorm) for module in modules for part in module.modules())


def _group_into_blocks(sequence: nn.Sequential) -> None:
    """For a flat network, as VGG. A block starts at a convolution, which never works in place."""
    blocks: list[list[nn.Module]] = [[]]
    for layer in sequence:
        if isinstance(layer, nn.Conv2d) and _norms_in(*blocks[-1]) >= 2:
            blocks.append([])
        blocks[-1].append(layer)
    del sequence[:]
    sequence.extend(nn.Sequential(*block) for block in blocks)


def _checkpoint_blocks(module: nn.Module) -> None:
    """Each outermost part with a few batch norms, which in the usual networks is one block."""
    norms = _norms_in(module)
    if norms > NORMS_IN_A_BLOCK:
        bare = sum(isinstance(child, _BatchNorm) for child in module.children())
        convolutions = sum(isinstance(child, nn.Conv2d) for child in module.children())
        if isinstance(module, nn.Sequential) and bare == norms == convolutions:
            _group_into_blocks(module)
        for child in module.children():
            _checkpoint_blocks(child)
    elif norms and not isinstance(module, _BatchNorm):
        forward = module.forward

        def checkpointed(*inputs: Any, **keywords: Any) -> Any:
            # DenseNet goes on appending to the list that it gives each block.
            own = (list(each) if isinstance(each, list) else each for each in inputs)
            return checkpoint(forward, *own, use_reentrant=False, **keywords)

        module.forward = checkpointed


def step_of(arm: str, model: nn.Module, images: Tensor, options: Any) -> TrainingStep:
    """Changes the model."""
    if arm == "checkpoint":
        _checkpoint_blocks(model)
    elif not arm.startswith("stock"):
        bnkernels.convert(model, fuse=arm != "ours", recompute=arm.startswith("recomputed"))
    if "compiled" in arm:
        model = _compiled(model, BUDGET if arm.endswith("budget") else 1.0)
    return TrainingStep(model, images, options)


def _compiled(model: nn.Module, budget: float) -> Any:
    """Each gets a backend of its own, so that no arm is given the code that another has cached."""

    compile_fx = importlib.import_module("torch._inductor.compile_fx").compile_fx
    same_dropout = {"fallback_random": True}  # so that the first losses can be compared

    def backend(graph: Any, inputs: Any) -> Any:
        with importlib.import_module("torch._functorch.config").patch(
            activation_memory_budget=budget
        ):
            return compile_fx(graph, inputs, config_patches=same_dropout)

    return torch.compile(model, backend=backend, fullgraph=True)


def check_bits(steps: dict[str, TrainingStep]) -> None:
    """After one step from the same start. A GPU's convolutions may add in any order."""
    states = [steps[arm].model.state_dict().values() for arm in ("fused", "recomputed")]
    if steps["fused"].images.is_cpu and not all(map(torch.equal, *states)):
        sys.exit("recompute() changed the result of a step")


def mock_counts(step: TrainingStep) -> dict[str, float]:
    """What the mock card counts in a second step. `rebuilt` is a share of our layers' outputs."""
    launches = importlib.import_module("mock_card").launches
    counting = importlib.import_module("mock_card.traffic").counting
    step()
    before = launches.value
    step()
    launched = launches.value - before
    with counting() as forward:
        loss = step.loss()
    with counting() as backward:
        loss.backward()
    step.optimizer.zero_grad()
    return {
        "launches": launched,
        "traffic_mb": round((forward.moved + backward.moved) / 2**20, 1),
        "rebuilt": round(backward.normalised / (forward.normalised or 1), 3),
    }


def _peak_of_this_process(arm: str, network: str, layout: str, options: Any, threads: int) -> int:
    torch.set_num_threads(threads)
    step = step_of(arm, *model_and_images(network, layout, options), options)
    step(), step()
    if options.device.type == "cuda":
        return torch.cuda.max_memory_reserved(options.device) >> 20
    # getrusage would count the parent's peak too.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


def process_megabytes(network: str, layout: str, options: Any) -> dict[str, int]:
    """The peak of a fresh process that takes two steps: resident, or reserved on a GPU."""
    peaks, same = {}, (network, layout, options, torch.get_num_threads())
    for arm in ARMS:  # a compiler would count too, so the compiled ones are left out
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            peaks[arm] = process.submit(_peak_of_this_process, arm, *same).result()
    return peaks
