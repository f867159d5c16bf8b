"""Importing an optional dependency when it is first used."""

from __future__ import annotations

import importlib
from typing import Any


def import_optional(name: str, extra: str) -> Any:
    """Imports the module `name`, or raises an error that says which `extra` of sparsefn installs it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this needs {error.name}. From a clone of sparsefn: pip install ".[{extra}]"'
        ) from error
