"""The examples in the README and the guide run as they are printed, each page from top to bottom."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/auto-layout.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert snippets
    monkeypatch.chdir(tmp_path)
    Path("page.py").write_text("\n".join(snippets))
    runpy.run_path("page.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#|\.\.\.\))([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
