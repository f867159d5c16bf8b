"""`load`: finding a recipe's text, and which library wrote it."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sparsefn.base.outputs import SIGNATURE
from sparsefn.recipes.documents import (
    MAX_BYTES,
    Map,
    dump,
    line_of,
    parse,
    require_unique_keys,
    with_items,
)
from sparsefn.recipes.errors import RecipeError, at_line, unknown_name
from sparsefn.recipes.expressions import OURS, used_variables
from sparsefn.recipes.importers import neural_compressor
from sparsefn.recipes.importers.sparseml import stages as sparseml
from sparsefn.recipes.recipe import STAGE_KEYS, TOP_KEYS, Recipe, stages_of
from sparsefn.recipes.signatures import settings_of
from sparsefn.recipes.vocabulary import PRUNERS, Functions, vocabulary_with
from sparsefn.storage.files import recipe_in
from sparsefn.storage.shards import RECIPE

_RULE = re.compile(r"^---[ \t]*$", re.M)
_KEYS = "|".join([*TOP_KEYS, *STAGE_KEYS, "pruning", "target_sparsity", r"\w+_stage"])
_RECIPE_LINE = re.compile(rf"""^(\{{?["']?({_KEYS})|[ ]*\w*modifiers)["']?:""", re.M)


def load(
    source: str | os.PathLike[str] | Mapping[str, Any],
    /,
    *,
    functions: Mapping[str, Any] | None = None,
    **overrides: Any,
) -> Recipe:
    """Reads and checks a recipe of ours, of SparseML, of llm-compressor or of Neural Compressor.

    Args:
        source: YAML or Markdown text, its file, a dict, or a file or folder of weights that a recipe made.
        functions: your own pruners, quantizers, formats, scores, patterns, solvers and so on, by the
            names that the recipe calls them. Each is a function whose keywords are its settings,
            or a ready value that has none.
        overrides: values for the recipe's variables, or for one setting of all its pruners.

    Returns:
        The recipe, in our format.

    Raises:
        ValueError: with the line and the setting, for an unknown name or a value of the wrong type.

    >>> sf.recipes.load("chain: [prune: {sparsity: 0.5}]", sparsity=0.9).data["chain"]
    [{'prune': {'sparsity': 0.9}}]
    """
    path = None
    try:
        if isinstance(source, Mapping):
            text = dump(dict(source))
        elif isinstance(source, str) and re.search(r"\n|: |^\{", source):
            text = source
        else:
            path = _recipe_file(Path(source))
            text = _text_of(path)
        return _read(text, path, dict(functions or {}), overrides)
    except RecipeError as error:
        error.args = (f"{source if path else 'the recipe'}{', ' if error.line else ': '}{error}",)
        raise


def _recipe_file(path: Path) -> Path:
    if path.is_dir():
        path /= next((name for name in (RECIPE, "recipe.yaml") if (path / name).exists()), RECIPE)
    return path.absolute()


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if content[8:10] == b'{"' and content[7] == 0:  # a safetensors header, after its length
        return recipe_in(path)
    if len(content) > MAX_BYTES:
        raise RecipeError(f"it is larger than {MAX_BYTES:,} bytes, the limit for a recipe")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RecipeError(
            "it is not UTF-8 text. Save it as that.", content.count(b"\n", 0, error.start) + 1
        ) from None


def _read(text: str, path: Path | None, functions: Functions, overrides: dict[str, Any]) -> Recipe:
    text = SIGNATURE.sub("", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
    text = _front_matter(text, is_markdown=path is not None and path.suffix.lower() == ".md")
    overrides = parse(dump(overrides))
    document = parse(text, overrides)
    if not isinstance(document, Map) or not document:
        raise RecipeError(
            "it holds no recipe, which is a YAML mapping. See the manual's page on recipes."
        )
    has_stages = isinstance(document.get("stages"), list)
    is_ours = has_stages or any(key in document for key in ("sparsefn", "chain", "slim"))
    # Other libraries take the last of a repeated setting, and real files rely on that.
    require_unique_keys(document, except_scalars=not is_ours)
    sources = [path] if path else []
    with at_line(document.line, "the recipe"):
        if not is_ours:
            importer = neural_compressor if neural_compressor.recognises(document) else sparseml
            data = importer.translate(document, Map(overrides))
            return Recipe(data, functions=functions, sources=sources)
        if overrides:
            _apply_overrides(document, overrides, functions)
        return Recipe(document, None if overrides else text, functions=functions, sources=sources)


def _front_matter(text: str, is_markdown: bool) -> str:
    """What lies between Markdown's first two rules, on the same lines as before."""
    rules = list(itertools.islice(_RULE.finditer(text), 2))
    before = text[: rules[0].start()].strip() if rules else ""
    if len(rules) < 2 or not (is_markdown or not before or before.startswith("<!--")):
        return text
    prose = text[rules[1].end() :].partition("```")[0]
    if not (is_markdown or before) and _RECIPE_LINE.search(prose):
        return text  # a second YAML document, which `parse` refuses
    return "\n" * text.count("\n", 0, rules[0].end()) + text[rules[0].end() : rules[1].start()]


def _apply_overrides(document: Map, overrides: dict[str, Any], functions: Functions) -> None:
    """Sets each variable, or else that setting of every pruner that takes it."""
    links = vocabulary_with(functions)["link"]
    settings = {
        name: settings_of("link", links[name]) for name in [*PRUNERS, *functions] if name in links
    }
    settings = {name: keys for name, keys in settings.items() if "sparsity" in keys}
    nodes: list[Any] = []
    for chain in (stage.get("chain") or [] for stage in stages_of(document)):
        chain[:] = [{node: {}} if node in list(settings) else node for node in chain]
        nodes += chain
    pruners = [(node, name) for node, name in _calls(nodes) if name in settings]
    variables = document.get("variables") or {}
    used = used_variables(document, OURS)
    for key, value in overrides.items():
        if key in variables:
            if key not in used and variables[key] not in (None, value):
                raise RecipeError(
                    f"nothing uses the variable {key!r}, so overriding it would change nothing. "
                    f"Write ={key} where its value belongs.",
                    line_of(variables, key),
                )
            variables[key] = value
            continue
        takers = [(node, name) for node, name in pruners if key in settings[name]]
        if not takers:
            known = [*variables, *(setting for _, name in pruners for setting in settings[name])]
            raise unknown_name("variable, and no setting of a pruner", key, known, None)
        for node, name in takers:
            node[name] = with_items(node[name], {**(node[name] or {}), key: value})


def _calls(nodes: list[Any]) -> Iterator[tuple[Any, str]]:
    """Yields each link that has settings with its name, and the links that `during` holds."""
    for node in nodes:
        for name, settings in node.items() if isinstance(node, dict) else ():
            yield node, name
            if isinstance(settings, dict):
                yield from _calls([settings.get("tx"), settings.get("otherwise")])
