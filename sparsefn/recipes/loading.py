"""`load`: finding a recipe's text, and which library wrote it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparsefn.recipes import neural_compressor, sparseml
from sparsefn.recipes.documents import MOST_BYTES, Map, RecipeError, dump, located, parse, unknown
from sparsefn.recipes.recipe import Recipe
from sparsefn.recipes.vocabulary import PRUNERS, settings_of
from sparsefn.storage.files import recipe_in
from sparsefn.storage.shards import RECIPE

_RULE = re.compile(r"^---[ \t]*$", re.M)


def load(source: str | os.PathLike[str] | Mapping[str, Any], /, **overrides: Any) -> Recipe:
    """Read a recipe of ours, of SparseML, of llm-compressor or of Neural Compressor.

    Args:
        source: YAML or Markdown text, its file, a dict, or a file or folder of weights that a recipe made.
        overrides: values for the recipe's variables, or for one setting of all its pruners.

    >>> sf.recipes.load("chain: [prune: {sparsity: 0.5}]", sparsity=0.9).data["chain"]
    [{'prune': {'sparsity': 0.9}}]
    """
    is_text = isinstance(source, str) and bool(re.search(r"\n|: |^\{", source))
    try:
        if isinstance(source, Mapping):
            return _read(dump(dict(source)), False, overrides)
        if is_text:
            return _read(str(source), False, overrides)
        return _read(_text_of(Path(source)), Path(source).suffix.lower() == ".md", overrides)
    except RecipeError as error:
        name = "the recipe" if is_text or isinstance(source, Mapping) else source
        error.args = (f"{name}{', ' if error.line else ': '}{error}",)
        raise


def _text_of(path: Path) -> str:
    if path.is_dir():
        path = path / next((n for n in (RECIPE, "recipe.yaml") if (path / n).exists()), RECIPE)
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if content[8:10] == b'{"' and content[7] == 0:  # a safetensors header, after its length
        return recipe_in(path)
    if len(content) > MOST_BYTES:
        raise RecipeError(f"it is larger than {MOST_BYTES:,} bytes, the limit for a recipe")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RecipeError(
            "it is not UTF-8 text. Save it as that.", content.count(b"\n", 0, error.start) + 1
        ) from None


def _read(text: str, is_markdown: bool, overrides: dict[str, Any]) -> Recipe:
    text = _front_matter(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), is_markdown)
    overrides = parse(dump(overrides))
    document = parse(text, overrides)
    if not isinstance(document, Map) or not document:
        raise RecipeError(
            "it holds no recipe, which is a YAML mapping. See the manual's page on recipes."
        )
    with located(document.line, "the recipe"):
        if (
            "sparsefn" in document
            or "chain" in document
            or isinstance(document.get("stages"), list)
        ):
            return Recipe(_overridden(document, overrides)) if overrides else Recipe(document, text)
        importer = neural_compressor if neural_compressor.wrote(document) else sparseml
        return Recipe(importer.translated(document, Map(overrides)))


def _front_matter(text: str, is_markdown: bool) -> str:
    """What lies between Markdown's first two rules, on the same lines as before."""
    rules = [found for found, _ in zip(_RULE.finditer(text), range(2), strict=False)]
    before = text[: rules[0].start()].strip() if rules else ""
    if len(rules) < 2 or not (is_markdown or not before or before.startswith("<!--")):
        return text
    return "\n" * text.count("\n", 0, rules[0].end()) + text[rules[0].end() : rules[1].start()]


def _overridden(document: Map, overrides: dict[str, Any]) -> Map:
    variables = document.get("variables") or {}
    links = [
        link for stage in document.get("stages", [document]) for link in stage.get("chain") or ()
    ]
    pruners = [
        (link, name) for link in links if isinstance(link, dict) for name in link if name in PRUNERS
    ]
    settings = settings_of(PRUNERS["prune"]) if pruners else {}
    for key, value in overrides.items():
        if key in variables:
            variables[key] = value
        elif key in settings:
            for link, name in pruners:
                link[name] = {**(link[name] or {}), key: value}
        else:
            raise unknown(
                "variable, and no setting of a pruner", key, [*variables, *settings], None
            )
    return document
