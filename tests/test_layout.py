"""The package's imports run one way."""

import ast
from pathlib import Path

import bnkernels

PACKAGE = Path(bnkernels.__file__).parent
# From the top down. Each may import only those in later rows.
ORDER = [
    ["__main__"],
    ["__init__"],
    ["_derived", "_measuring"],
    ["_conversion"],
    ["_layers"],
    ["_integrations", "_ops"],
    ["_fallback", "_runtime"],
    ["_arguments"],
    ["_activations", "_dispatch", "_bounds", "_version", "reference"],
]
LEVELS = {name: level for level, names in enumerate(ORDER) for name in names}


def _imported(source, folder):
    """The package's parts that the source imports, at any depth of its code."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            start = ["bnkernels", *folder][: len(folder) + 2 - node.level] if node.level else []
            paths = [
                [*start, *filter(None, (node.module or "").split(".")), a.name] for a in node.names
            ]
        elif isinstance(node, ast.Import):
            paths = [[*alias.name.split("."), ""] for alias in node.names]
        else:
            continue
        yield from (p[1] if p[1] in LEVELS else "__init__" for p in paths if p[0] == "bnkernels")


def _upward(source, path):
    own = Path(path.parts[0]).stem
    imported = set(_imported(source, path.parts[:-1])) - {own}
    return sorted(name for name in imported if LEVELS[name] <= LEVELS[own])


def test_no_part_imports_one_above_it_or_beside_it():
    files = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert len(files) > 30
    assert {path: up for path, source in files.items() if (up := _upward(source, path))} == {}


def test_each_spelling_of_an_upward_import_is_seen():
    source = """
from . import native
from .. import _dispatch, _ops
import bnkernels
def f():
    from .._fallback.handoff import announce
    from bnkernels._layers import modules
"""
    assert _upward(source, Path("_runtime/a.py")) == ["__init__", "_fallback", "_layers", "_ops"]
