"""Python runs this when it starts under tools/on_mock_card, in child processes too. It sets up each
part of the mock right after the program itself has imported the module that the part changes."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
FOLLOWERS = {
    "torch": "mock_card.operators",
    "torch._inductor.async_compile": "mock_card.inductor",
    "bnkernels": "mock_card.kernels",
}


def _run(spec: Any) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in FOLLOWERS:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        if spec := next(filter(None, others), None):
            load: Any = spec.loader.exec_module  # type: ignore[union-attr]
            follow = lambda module: (load(module), importlib.import_module(FOLLOWERS[name]))  # noqa: E731
            spec.loader.exec_module = follow  # type: ignore[union-attr, method-assign, assignment]
        return spec


_run(importlib.util.spec_from_file_location("mock_card", HERE.parent / "__init__.py"))
sys.meta_path.insert(0, _Finder())
# The environment may have a file of this name too.
_rest = [folder for folder in sys.path if Path(folder).resolve() != HERE]
if _hidden := importlib.machinery.PathFinder.find_spec(__name__, _rest):
    _run(_hidden)
