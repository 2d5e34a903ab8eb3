"""Imports bnkernels without each of the given names of torch's in turn, and uses it.

It prints one line of JSON for each. A name comes back after the import: had torch renamed it, its
own code would still work.
"""

import contextlib
import copy
import ctypes
import json
import os
import pkgutil
import sys
import traceback
import warnings
from unittest import mock

import torch
import torch._dynamo  # a checkpoint would import it, in each process
from torch import nn
from torch.utils.checkpoint import checkpoint


class Absent:
    def __get__(self, *_):
        raise AttributeError


@contextlib.contextmanager
def removed(path):
    """`module:attribute.attribute`, or the name of a C function."""
    if ":" not in path:
        look_up = ctypes.CDLL.__getitem__
        with mock.patch.object(
            ctypes.CDLL, "__getitem__", lambda self, name: look_up(self, name.replace(path, "gone"))
        ):
            yield
        return
    module, names = path.removesuffix(".__get__").split(":")
    owner, name = pkgutil.resolve_name(module + ":"), names.split(".")[0]
    if name in ("Tensor", "Variable"):
        with mock.patch.object(getattr(owner, name), names.split(".")[1], Absent()):
            yield
        return
    value = vars(owner).pop(name)
    yield
    setattr(owner, name, value)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.first, self.second = nn.Conv2d(3, 3, 1), *map(nn.BatchNorm2d, (3, 3))

    def forward(self, x):
        return torch.relu(self.second(self.conv(torch.relu(self.first(x)))) + x)


def results(model, x, block, wrap):
    """Of a step in `block`, a second derivative, a checkpoint, and eval under two transforms."""
    with block():
        y = model(x)
    found = [y, *torch.autograd.grad(y.sin().sum(), [x, model.first.weight, model.conv.weight])]
    (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    found += torch.autograd.grad(slope.square().sum(), x)
    found += torch.autograd.grad(wrap(model, x, use_reentrant=False).sin().sum(), x)
    found += [*model.buffers(), model.eval()(x)]
    return [*found, torch.func.grad(lambda x: model(x).sin().sum())(x.detach())]


def use(path):
    with removed(path):
        import bnkernels
    torch.manual_seed(0)
    stock, x = Block().double(), torch.randn(4, 3, 5, 5, dtype=torch.float64, requires_grad=True)
    ours = bnkernels.convert(copy.deepcopy(stock), fuse=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = results(ours, x, bnkernels.recompute, checkpoint)
        found.append(bnkernels.freeze(ours)(x))
    expected = results(stock, x, contextlib.nullcontext, lambda f, x, **_: f(x))
    torch.testing.assert_close(found, [*expected, stock(x)])
    node = bnkernels.BatchNorm2d(3).double()(x).grad_fn.name()
    return {"warnings": [str(each.message) for each in caught], "node": node}


if __name__ == "__main__":
    for path in sys.argv[1:]:
        if os.fork() == 0:
            try:
                outcome = use(path)
            except Exception:
                outcome = {"error": traceback.format_exc()}
            print(json.dumps([path, outcome]), flush=True)
            os._exit(0)
        os.wait()
