"""The Python blocks of each page run in order, as one program."""

import re
import runpy
from pathlib import Path

import pytest

import sparsefn as sf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text(program(page), "utf-8")
    assert runpy.run_path(str(script))["sf"] is sf


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert not [name for name in sf.__all__ if not re.search(rf"\bsf\.{name}\b", manual)]
