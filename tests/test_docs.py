"""Every Python example in the README, the docs, the docstrings and examples/ runs as shown."""

import doctest
import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import crda_numba
import msvm_numba
from msvm_crda_extras import _crda, _grids, _msvm, _search

pytestmark = pytest.mark.compiled

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A Python block, and the text block right after it that shows its output
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n?```text\n(.*?)```)?", re.DOTALL)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("default:::distributed")
def test_page(page, capsys):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for code, output in EXAMPLE.findall(text):
        exec(code, names)
        assert capsys.readouterr().out == output
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("module", [msvm_numba, crda_numba, _crda, _grids, _msvm, _search])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > failed == 0


@pytest.mark.parametrize("module", [msvm_numba, crda_numba])
def test_every_public_name_is_documented(module):
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert all(f"`{name}" in reference and getattr(module, name).__doc__ for name in module.__all__)


@pytest.mark.parametrize(
    ("script", "expected"),
    [("demo", "CRDA    0 test errors of 20"), ("tumours", "0 of 20"), ("tuned_svm", "Best of 90")],
)
def test_script(script, expected, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
    assert expected in capsys.readouterr().out
