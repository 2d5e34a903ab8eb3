"""The package's imports run one way, and torch's private names stand in one file."""

import ast
import graphlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

import bnkernels

PACKAGE = Path(bnkernels.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
# From the top down. Each may import only those in later rows.
ORDER = [
    ["__main__"],
    ["__init__"],
    ["_derived", "_measuring", "_torchscript"],
    ["_conversion"],
    ["_layers"],
    ["_ops"],
    ["_integrations"],
    ["_fallback", "_runtime"],
    ["_arguments", "_patches", "_kinds"],
    ["_masks", "_formulas"],
    ["_call"],
    ["_activations", "_torch", "_probes", "_dispatch", "_bounds", "_version", "reference"],
    ["_foreign", "_source"],
]
LEVELS = {name: level for level, names in enumerate(ORDER) for name in names}


def _paths(source, folder=()):
    """The dotted path of everything that the source imports, at any depth of its code."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            start = ["bnkernels", *folder][: len(folder) + 2 - node.level] if node.level else []
            start += filter(None, (node.module or "").split("."))
            yield from ([*start, alias.name] for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def _imported(file, sources):
    """The package's files that this one imports."""
    for package, *path in _paths(sources[file], file.parts[:-1]):
        stems = [Path(*path[:length]) for length in range(len(path), -1, -1)]
        files = (Path(f"{stem}{end}") for stem in stems for end in (".py", "/__init__.py"))
        if package == "bnkernels":
            yield next(each for each in files if each in sources)


def _upward(file, sources):
    own = Path(file.parts[0]).stem
    parts = {Path(each.parts[0]).stem for each in _imported(file, sources)} - {own}
    return sorted(name for name in parts if LEVELS[name] <= LEVELS[own])


def _sorted(sources):
    graph = {file: set(_imported(file, sources)) for file in sources}
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_no_part_imports_one_above_it_or_beside_it():
    assert len(SOURCES) > 30
    assert {file: up for file in SOURCES if (up := _upward(file, SOURCES))} == {}


def test_each_spelling_of_an_upward_import_is_seen():
    file = Path("_runtime/a.py")
    source = """
from . import native
from .. import _dispatch, _ops
import bnkernels
def f():
    from .._fallback.handoff import announce
    from bnkernels._layers import modules
"""
    assert _upward(file, SOURCES | {file: source}) == ["__init__", "_fallback", "_layers", "_ops"]


def test_no_file_imports_in_a_circle():
    assert len(_sorted(SOURCES)) == len(SOURCES)


@pytest.mark.parametrize("line", ["from .. import node", "def f(): from ..normalise import run"])
def test_a_circle_inside_a_folder_is_seen(line):
    with pytest.raises(graphlib.CycleError):
        _sorted(SOURCES | {Path("_ops/recompute/saved.py"): line})


def _defined(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def _is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name)


# The classes that we derive from, the module of one of them, and what they give their subclasses.
BASES = {"_BatchNorm", "_InstanceNorm", "_NormBase", "_python_dispatch"}
BASES |= {*dir(_BatchNorm(1)), *dir(_InstanceNorm)} - {"_version"}
OF_PYTHON = {
    "_asdict",
    "_attributes",
    "_fields",
    "_getframe",
    "_is_gil_enabled",
    "_make",
    "_replace",
}
OURS = {name for source in SOURCES.values() for name in _defined(source)} - {*dir(torch.Tensor)}
OURS |= {"_collect"}  # which is timm's
OURS |= {"_build", "_gpu", "_took_residual", "_bnkernels_", "_bnkernels_blueprint"}
OURS |= {
    "_bnkernels_notes",
    "_bnkernels_place",
    "_bnkernels_modes",
    "_bnkernels_recomputes",
    "_derived",
    "_torch",
    "_torchscript",
    "_call",
    "_norm_alone",
    "_stock_forward",
    "_normalise_by_stock",
    "_generated_forward",
}


def _private_names(source):
    names = {name for path in _paths(source) if path[0] == "torch" for name in path}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=name) if ast.unparse(node).startswith("torch."):
                names.add(name)
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                names |= {*re.split("[.:]", name)} - OURS
    return {*filter(_is_private, names)} - BASES - OF_PYTHON


def test_one_file_has_all_the_private_names_of_torch():
    found = {str(file): names for file, text in SOURCES.items() if (names := _private_names(text))}
    assert len(found.pop("_torch.py")) > 30
    assert found == {}


def test_the_bindings_get_theirs_from_that_file():
    files = [*(Path(__file__).parents[1] / "csrc/bindings").iterdir()]
    strings = [s for file in files for s in re.findall(r'"(?!bnkernels)[\w.]+"', file.read_text())]
    assert len(strings) > 50
    assert _private_names("\n".join(strings)) == set()


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._C import Tag",
        "from torch.utils.checkpoint import _Holder",
        "torch._ops.OpOverload",
        "x._version",
        "getattr(x, '_base')",
        "forward_ad._current_level = 0",
    ],
)
def test_each_spelling_of_a_private_name_is_seen(source):
    assert len(_private_names(source)) == 1


def test_no_file_imports_the_support_for_torchscript():
    assert not any(Path("_torchscript.py") in _imported(file, SOURCES) for file in SOURCES)
    knowing = {str(file) for file, text in SOURCES.items() if "torch.jit" in text}
    assert knowing == {"_torchscript.py", "_torch.py"}  # which sees a tracer, or a scripted module


WITHOUT_TORCHSCRIPT = """
import pickle, sys, torch, bnkernels
from models import assert_trains_alike, twins
assert bnkernels.__file__.startswith(sys.argv[1]) and "bnkernels._torchscript" not in sys.modules
ours, stock = twins(fuse=True, recompute=True)
assert_trains_alike(pickle.loads(pickle.dumps(ours)), stock)
layer, x = bnkernels.BatchNorm1d(3, activation="silu"), torch.randn(4, 3)
want = layer(x, x, mask=torch.arange(4) > 0)
assert type(want.grad_fn).__name__ != "NativeBatchNormBackward0"
torch.testing.assert_close(bnkernels.revert(layer)(x, x, mask=torch.arange(4) > 0), want)
assert not bnkernels.freeze(ours).train()[1].training
"""


@pytest.mark.slow
def test_the_package_works_with_that_file_deleted(tmp_path):
    unwanted = shutil.ignore_patterns("_torchscript.*", "__pycache__")
    shutil.copytree(PACKAGE, tmp_path / "bnkernels", ignore=unwanted)
    # An editable install's finder would supply the file. It is asked last, so it is taken away.
    start = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in str(f)]"
    paths = os.pathsep.join(map(str, (tmp_path, Path(__file__).parent)))
    command = [sys.executable, "-c", start + WITHOUT_TORCHSCRIPT, str(tmp_path)]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths})


def test_the_bindings_know_no_layer_and_no_activation():
    text = "".join(f.read_text() for f in (Path(__file__).parents[1] / "csrc/bindings").iterdir())
    strings = re.findall(r'"[\w.]+"', text)
    assert {s for s in strings if s.startswith('"bnkernels.')} == {
        f'"bnkernels.{name}"' for name in ("_torch", "_call", "_dispatch")
    }
    code = re.sub(r"//.*", "", text)
    assert not re.findall(
        r"(?i)relu|silu|gelu|mish|swish|(?:batch|instance|group)_?norm|ghost", code
    )


def _tests_of_kind(source):
    """Each place that tests a class against one kind's, or compares a kind with one of the rows."""
    one_kind = r"Norm\dd|(Batch|Instance|Group|Frozen)(Norm|Layer)\b(?!\.)|_NormBase"
    one_kind += r"|\b(BATCH|SYNC|INSTANCE|GROUP|FROZEN)\b"
    for node in ast.walk(ast.parse(source)):
        match node:
            case (
                ast.Call(ast.Name("isinstance" | "issubclass"), [_, other])
                | ast.Compare(comparators=[other])
            ):
                if re.search(one_kind, text := ast.unparse(other)) and not isinstance(
                    other, ast.Constant
                ):
                    yield text


def test_only_the_table_asks_which_kind_a_layer_is():
    assert [*_tests_of_kind("isinstance(m, (Layer, nn.BatchNorm2d)) or kind is SYNC")] != []
    assert {
        str(file): found for file, text in SOURCES.items() if (found := [*_tests_of_kind(text)])
    } == {}
