"""A later torch may lack a private name, or change the frames that we look for on the stack."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from bnkernels import _torch
from bnkernels._ops import checkpoints


def _sought():
    """Each name that the import looks for, and what needs it."""
    tree, sought = ast.parse(Path(_torch.__file__).read_text()), {}
    tree.body = [node for node in tree.body if getattr(node, "name", None) != "_find"]
    scope = {"_find": lambda path, _, needed_by=_torch.KERNELS: sought.update({path: needed_by})}
    scope["__name__"] = _torch.__name__
    exec(compile(tree, _torch.__file__, "exec"), scope)
    return sought | {"torch._C._dynamo:eval_frame": None}


# A torch without a GPU has no streams to ask about.
SOUGHT = {path: need for path, need in _sought().items() if "_cuda_" not in path}


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, str(Path(__file__).with_name("without_a_name.py")), *SOUGHT]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(map(json.loads, printed.splitlines()))


def test_this_torch_lacks_nothing():
    assert len(SOUGHT) > 30 and _torch.lacks == {}


@pytest.mark.slow
def test_without_any_one_name_the_results_are_right_and_one_warning_names_it(outcomes):
    for path, needed_by in SOUGHT.items():
        outcome = outcomes[path]
        assert "error" not in outcome, f"{path}: {outcome['error']}"
        warnings = [text for text in outcome["warnings"] if "this torch lacks" in text]
        assert len(warnings) == bool(needed_by), (path, warnings)
        assert all(path.replace(":", ".") in text for text in warnings)
        assert (outcome["node"] == "BatchNormBackward") == (needed_by != _torch.KERNELS), path


def _noting(seen):
    def function(x):
        seen.append(dict(checkpoints.runs()))
        return x.sin().sin()

    return function


@pytest.mark.parametrize("reentrant", [False, True])
def test_one_checkpoint_is_found_in_both_its_runs(reentrant):
    seen, x = [], torch.ones(2, requires_grad=True)
    for _ in range(2):
        checkpoint(_noting(seen), x, use_reentrant=reentrant).sum().backward()
    (one,), (other,) = seen[0], seen[2]
    assert one is not other and checkpoints.runs() == []
    assert seen == [{one: False}, {one: True}, {other: False}, {other: True}]


@pytest.mark.parametrize("reentrant", [False, True])
def test_nested_checkpoints_are_both_found(reentrant):
    seen, x = [], torch.ones(2, requires_grad=True)

    def outer(x):
        seen.append(dict(checkpoints.runs()))
        with torch.enable_grad(), save_on_cpu():
            return checkpoint(_noting(seen), x, use_reentrant=False)

    checkpoint(outer, x, use_reentrant=reentrant)
    (outside,), (inside, around) = seen
    assert around is outside is not inside


def test_a_backward_is_no_part_of_the_checkpoint_that_started_it():
    seen, x = [], torch.ones(2, requires_grad=True)

    def function(x):
        with torch.enable_grad():
            y = x.detach().requires_grad_().clone()
            y.register_hook(lambda _: seen.append(checkpoints.runs()))
            y.sum().backward()
        seen.append(checkpoints.runs())
        return x.sin()

    checkpoint(function, x, use_reentrant=True)
    assert [len(runs) for runs in seen] == [0, 1]
