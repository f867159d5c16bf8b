"""Texts of other kinds than a user's, to test on. Python's standard library is on every machine."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from sparsefn.cli.language_model import Source
from sparsefn.cli.quality import Tally
from sparsefn.cli.windows import spread, windows_of
from sparsefn.models.huggingface import text_config
from sparsefn.models.tokenizer import known_tokens

KINDS = {"code": "Python source", "manual": "Python's manual"}
"""There are two, so that one differs from the user's text whatever that is."""

_MODULES = ("calendar", "configparser", "fractions", "shutil")
_FIGURES = ("dense_perplexity", "perplexity", "kl")
_MOST_TOKENS = 2**11  # of each kind


def figures_on(
    compare: Callable[[Sequence[Tensor], str], Tally], source: Source, length: int, samples: int
) -> dict[str, float]:
    """Perplexity and KL divergence on each kind, under keys such as `code_kl`."""
    figures: dict[str, float] = {}
    count = min(samples, max(1, _MOST_TOKENS // length))
    tokenizer, vocabulary = source.tokenizer, text_config(source.empty).vocab_size
    for kind, texts in _texts().items():
        known = [tokens for text in texts if (tokens := known_tokens(tokenizer, text, vocabulary))]
        if known and (tests := spread(windows_of(tokenizer, known, length, count), count)):
            row = compare(tests, f"Testing on {KINDS[kind]}").row()
            figures |= {f"{kind}_{key}": row[key] for key in _FIGURES}
    return figures


def described(figures: Mapping[str, Any]) -> list[str]:
    """A line for each kind that `figures_on` measured."""
    return [
        f"On {name}, which it was not calibrated on: KL {figures[f'{kind}_kl']:.3g}, and perplexity "
        f"from {figures[f'{kind}_dense_perplexity']:.2f} to {figures[f'{kind}_perplexity']:.2f}."
        for kind, name in KINDS.items()
        if f"{kind}_kl" in figures
    ]


def _texts() -> dict[str, list[str]]:
    """A stripped Python may lack either."""
    texts = {}
    with contextlib.suppress(OSError):
        texts["code"] = [inspect.getsource(importlib.import_module(name)) for name in _MODULES]
    with contextlib.suppress(ImportError):
        texts["manual"] = spread(
            [*importlib.import_module("pydoc_data.topics").topics.values()], 24
        )
    return texts
