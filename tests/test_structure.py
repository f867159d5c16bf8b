"""Rules about the source that no linter checks."""

import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "sparsefn"


def lines_matching(pattern, but):
    return [
        f"{file.relative_to(PACKAGE)}: {line.strip()}"
        for file in PACKAGE.rglob("*.py")
        if not file.relative_to(PACKAGE).as_posix().startswith(but)
        for line in file.read_text("utf-8").splitlines()
        if re.search(pattern, line)
    ]


@pytest.mark.parametrize(
    ("pattern", "owners"),
    [
        (r"\btorch(\.\w+)*\._[a-zA-Z]|torch\.ops\.(onednn|mkldnn)", ("torch_compat/",)),
        (
            r"(?<!self)\._(parameters|buffers|modules|forward_\w*hooks|cdata|base)\b",
            ("torch_compat/",),
        ),
        (
            r"\.stage\b",
            ("core/order.py", "core/link.py", "recipes/recipe.py", "recipes/builder.py"),
        ),
    ],
    ids=["private functions of torch", "private attributes of torch", "stages"],
)
def test_only_its_owner_reads(pattern, owners):
    assert lines_matching(pattern, but=())
    assert not lines_matching(pattern, but=owners)
