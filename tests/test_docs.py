import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bnkernels
from oracle import BOUNDS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
]


def test_the_python_in_the_docs_runs(tmp_path):
    """A page's blocks follow on from each other."""
    pages = ["".join(re.findall(r"```python\n(.*?)```", p.read_text(), re.DOTALL)) for p in PAGES]
    assert sum(map(bool, pages)) >= 5
    (tmp_path / "docs.py").write_text("\n".join(f"exec({code!r}, {{}})" for code in pages))
    subprocess.run([sys.executable, "-W", "error:bnkernels", "docs.py"], cwd=tmp_path, check=True)


def test_every_public_name_is_in_the_manual_and_documents_every_argument():
    manual, reference = (ROOT / "docs/api.md").read_text(), bnkernels.reference
    assert [name for name in bnkernels.__all__ if name not in manual] == []
    public = [getattr(bnkernels, name) for name in bnkernels.__all__]
    for function in (*filter(inspect.isfunction, public), reference.forward, reference.backward):
        names = inspect.signature(function).parameters
        assert [name for name in names if f"    {name}: " not in function.__doc__] == [], function


def test_the_bounds_are_those_that_the_manual_promises():
    table = re.search(
        r"\| Type (.*)\n.*\n\| Bound for ordinary data (.*)", (ROOT / "docs/design.md").read_text()
    )
    types, bounds = (row.replace("|", " ").split() for row in table.groups())
    assert {f"torch.{t}": float(b) for t, b in zip(types, bounds)} == {
        str(t): b for t, b in BOUNDS.items()
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_headings_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
