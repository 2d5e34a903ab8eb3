"""Shows that the tests can fail: puts each fault into a copy of the tree, and expects a failure.

python tools/mutate.py [WORD]    # the faults whose names contain WORD; needs `pip install -e .`

Faults in the bindings also need the build's packages, the one in the machine code needs what
tools/machine_code.sh does, and those on the mock card need a CUDA build of torch.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str  # pytest's -k, or MACHINE_CODE
    on_the_mock: bool = False


MACHINE_CODE = "the short sweep of the gfx942 machine code"
PIPELINES, LAZY = "sm_90 and pipelines_that_wrap", "sm_90 and overwritten_unread"
WAITING = "sm_90 and test_waiting"
FAULTS = {
    "an overflow reaches the running variance": Fault(
        "csrc/core/channel.h",
        "at_most_in_size(moved, largest)",
        "moved",
        "sm_90 and too_large",
    ),
    "an output rebuilt without its rounding": Fault(
        "csrc/core/channel.h",
        "job.pitch, c, shift);",
        "job.pitch, c, bias);",
        "sm_90 and test_rebuilding",
    ),
    "a last segment that is counted without its remainder": Fault(
        "csrc/core/problem.h",
        "segments ? last_count : count",
        "segments ? count : count",
        "sm_90 and test_segments",
    ),
    "a segment that gathers another's partial sums": Fault(
        "csrc/gpu/spatial_reduction.cuh",
        "(size_t(segment) * p.tiles + tile)",
        "size_t(tile)",
        "sm_90 and test_segments",
    ),
    "a group whose sums lack the weights": Fault(
        "csrc/core/channel.h",
        "own.of[2] *= weight;",
        "",
        "sm_90 and test_groups",
    ),
    "a group's sums that are read too early": Fault(
        "csrc/gpu/groups.cuh", "  block_barrier();\n", "", "sm_90 and test_groups"
    ),
    "a pivot that ignores the mask": Fault(
        "csrc/gpu/mask.cuh", "p.job.element_at(position)", "0", "sm_90 and test_masks"
    ),
    "a ragged plane with another's mask": Fault(
        "csrc/gpu/patterns.cuh", "V::kSize + plane % V::kSize", "V::kSize", "sm_90 and test_masks"
    ),
    "a mask that the backward shares with its user": Fault(
        "bnkernels/_masks.py",
        ".clone(memory_format=torch.contiguous_format)",
        ".contiguous()",
        "changing_the_mask",
    ),
    "a fused add that a mask hides": Fault(
        "bnkernels/_layers/layer.py",
        "masks_residual=activation is None",
        "masks_residual=True",
        "test_mask_workflows",
    ),
    "a changed output that is rebuilt": Fault(
        "bnkernels/_ops/recompute/watch.py",
        "version_of(plain) == output.version",
        "True",
        "changed_before",
    ),
    "a repeat that never moves the statistics": Fault(
        "bnkernels/_ops/checkpoints.py",
        "torch.where(is_unmoved, moved, buffer, out=buffer)",
        "pass",
        "stops_the_first",
    ),
    "a backward's own call taken for a part of a repeat": Fault(
        "bnkernels/_torch.py",
        " and frame.f_globals is not vars(torch.autograd)",
        "",
        "real_call_during",
    ),
    "an unseen write that stays unseen": Fault(
        "bnkernels/_ops/recompute/watch.py",
        "if writes.is_untouched(y := self.alias):",
        "if (y := self.alias) is not None:",
        "before_or_after",
    ),
    "deleted barrier before summing": Fault(
        "csrc/gpu/kernel.cuh", "block_barrier();  // the centres", "//", PIPELINES
    ),
    "deleted barrier before writing": Fault(
        "csrc/gpu/kernel.cuh", "block_barrier();  // the scales", "//", PIPELINES
    ),
    "deleted barriers when adding up": Fault(
        "csrc/gpu/patterns.cuh", "block_barrier();", "", PIPELINES
    ),
    "deleted barrier in the machine code": Fault(
        "csrc/gpu/kernel.cuh", "block_barrier();  // the scales", "//", MACHINE_CODE
    ),
    "deleted grid barrier": Fault(
        "csrc/gpu/spatial_reduction.cuh", "return grid_barrier();", "return;", WAITING
    ),
    "waiting: a block that ends while its cluster reads it": Fault(
        "csrc/gpu/kernel.cuh", "if (p->clustered) cluster_wait();", "", "sm_90 and the_cards_plan"
    ),
    "waiting: a missed arrival at a cluster's barrier": Fault(
        "csrc/gpu/spatial_reduction.cuh", "cluster_arrive_unordered();", "", WAITING
    ),
    "waiting: a missed arrival at a tile's counter": Fault(
        "csrc/gpu/spatial_reduction.cuh",
        "if (threadIdx.x == 0)\n",
        "if (threadIdx.x == 0 && block.split)\n",
        WAITING,
    ),
    "waiting: an arrival before the block's sums are published": Fault(
        "csrc/gpu/spatial_reduction.cuh", "block_barrier();\n    if (", "if (", WAITING
    ),
    "waiting: a read before the wait for the earlier launch": Fault(
        "csrc/gpu/kernel.cuh",
        "  if (params.sums || !params.job.sums) wait",
        "  static_cast<void>(+*static_cast<const volatile char*>(params.job.x));\n"
        "  if (params.sums || !params.job.sums) wait",
        WAITING,
    ),
    "waiting: a second launch that gathers before its wait": Fault(
        "csrc/gpu/spatial_reduction.cuh",
        "return wait_for_earlier_launch();",
        "return static_cast<void>(+*static_cast<volatile char*>(p.job.workspace)),"
        "wait_for_earlier_launch();",
        WAITING,
    ),
    "waiting: segments that are added up with no wait": Fault(
        "csrc/gpu/reduce_segments.cuh", "wait_for_earlier_launch();", "", WAITING
    ),
    "too little room for the sums of a tile's groups": Fault(
        "csrc/gpu/params.cu",
        "greater(to_add_up, groups)",
        "to_add_up",
        "sm_90 and very_many_groups",
    ),
    "dropped wait when summing": Fault(
        "csrc/gpu/passes.cuh", "        pipeline_.wait();", "", PIPELINES
    ),
    "dropped wait when writing": Fault(
        "csrc/gpu/passes.cuh", "if (i >= p_.kept) pipeline_.wait();", "", PIPELINES
    ),
    "unmasked plane tail": Fault(
        "csrc/gpu/patterns.cuh",
        "lesser<unsigned>(last, V::kSize)",
        "V::kSize",
        "sm_90 and vector_tails",
    ),
    "forgotten last vector": Fault(
        "csrc/gpu/patterns.cuh",
        "cut.valid = p.leftover",
        "cut.valid = 0",
        "sm_90 and ends_anywhere",
    ),
    "warp size fixed at 32": Fault(
        "csrc/gpu/vendor.cuh", "kLanes = 64", "kLanes = 32", "gfx942 and large_batches"
    ),
    "aliased gradients": Fault(
        "csrc/bindings/launcher.cpp",
        "  return py::make_tuple(grads[0],",
        '  if (needs(2) && needs(3)) grads[3] = grads[2].attr("detach")();\n'
        "  return py::make_tuple(grads[0],",
        "share_memory_with_nothing",
    ),
    "zeros for a frozen parameter": Fault(
        "csrc/bindings/launcher.cpp",
        "  if (into.is_none()) {",
        '  if (!needs(2)) weight.attr("grad") = weight.attr("data").attr("mul")(0);\n'
        "  if (into.is_none()) {",
        "no_optimizer_step",
    ),
    "work for a frozen parameter": Fault(
        "csrc/bindings/launcher.cpp", "if (needs(2)) grads[2]", "grads[2]", "unwanted_gradient"
    ),
    "a fast path past a user's saved-tensor hooks": Fault(
        "csrc/bindings/fast_path.cpp",
        "    if (!py::getattr(item(hooks, 0), names_.outer).is_none()) return py::none();\n",
        "",
        "test_recompute and hooks",
    ),
    "a missing name that goes unnoticed": Fault(
        "bnkernels/_torch.py", "        if needed_by:", "        if False:", "without_any_one_name"
    ),
    "overwriting reads the buffer": Fault(
        "csrc/core/channel.h",
        "job.accumulate ? read<T>(to, c) + value : value",
        "job.accumulate * read<T>(to, c) + value",
        LAZY,
    ),
    "a launch on the wrong stream, on the mock card": Fault(
        "bnkernels/_runtime/native.py",
        "functools.partial(_torch.raw_stream, index)",
        "lambda: torch.cuda.default_stream(index).cuda_stream",
        "the_current_stream",
        on_the_mock=True,
    ),
    "a wait during capture, on the mock card": Fault(
        "bnkernels/_runtime/native.py",
        "functools.partial(_torch.raw_stream, index)",
        "lambda: torch.cuda.current_stream(index).synchronize() or _torch.raw_stream(index)",
        "test_graph_capture",
        on_the_mock=True,
    ),
    "a lost record_stream, on the mock card": Fault(
        "bnkernels/_ops/recompute/writes.py",
        "    addresses = _torch.gpu_allocator()",
        "    return True",
        "another_stream_reads",
        on_the_mock=True,
    ),
    "convert makes new parameters": Fault(
        "bnkernels/_conversion/convert.py",
        '    vars(layer).setdefault("variant", "auto")',
        '    layer.variant, layer.weight = "auto", nn.Parameter(layer.weight.data)',
        "parameter_groups_select",
    ),
}


def is_caught(fault: Fault) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("bnkernels", "csrc", "tests", "bench", "tools"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("__pycache__"))
        for part in ("pyproject.toml", "setup.py", "CMakeLists.txt", "README.md"):
            shutil.copy(ROOT / part, copy)
        text = (copy / fault.file).read_text()
        if fault.right not in text:
            sys.exit(f"{fault.file} no longer has {fault.right!r}")
        (copy / fault.file).write_text(text.replace(fault.right, fault.wrong))
        if fault.file.startswith("csrc/bindings"):  # the emulator builds the kernels by itself
            build = [sys.executable, "setup.py", "build_ext", "--inplace"]
            settings = {"BNKERNELS_GPU": "none", "CCACHE_BASEDIR": folder}
            subprocess.run(
                build, cwd=copy, env=os.environ | settings, check=True, stdout=subprocess.DEVNULL
            )
        if fault.tests == MACHINE_CODE:
            sweep = [str(copy / "tools/machine_code.sh"), "gfx942", "--short"]
            result = subprocess.run(sweep, stdout=subprocess.PIPE, text=True)
            return result.returncode == 1 and "WRONG" in result.stdout
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=line", "-rN", "-m", ""]
        command += ["-k", fault.tests]
        if fault.on_the_mock:
            command.insert(0, str(copy / "tools/on_mock_card"))
        environment = os.environ | {"PYTHONPATH": folder}
        result = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    # A fault that does not compile is an error in a fixture, and proves nothing.
    compiles = not re.search(r":\d+: error:", result.stdout)
    return result.returncode == 1 and "1 failed" in result.stdout and compiles


def main() -> int:
    missed = 0
    for name, fault in FAULTS.items():
        if "".join(sys.argv[1:]) in name:
            caught = is_caught(fault)
            missed += not caught
            print(f"{'caught' if caught else 'MISSED'}: {name}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
