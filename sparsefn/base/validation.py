"""Checking arguments, and wording what is wrong with them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor


def require_count(name: str, value: object, least: int = 0) -> None:
    if not hasattr(value, "__index__") or value < least:  # type: ignore[operator]
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")


def require_range(start: int, end: int | None) -> None:
    require_count("start", start)
    require_count("end", start if end is None else end, least=start)


def require_within(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Check a plain number. Tensors may be swept under `vmap`, and schedules have no one value."""
    if isinstance(value, Mapping):
        for entry in value.values():
            require_within(name, entry, low, high)
    elif not (isinstance(value, Tensor) or callable(value) or low <= value <= high):  # type: ignore[operator]
        bound = f"from {low} to {high}" if high < math.inf else f"{low} or more"
        raise ValueError(f"{name} must be {bound}, not {value!r}")


def format_names(names: Iterable[str], most: int = 4) -> str:
    """The first few names, for a message."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "nothing"


def describe_mismatch(found: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    """The first way in which names or shapes differ, in words that follow "it", or None."""
    if missing := [name for name in expected if name not in found]:
        return f"lacks {format_names(missing)}"
    if extra := [name for name in found if name not in expected]:
        return f"has the unexpected {format_names(extra)}"
    for name, leaf in found.items():
        shape, wanted = getattr(leaf, "shape", None), getattr(expected[name], "shape", None)
        if shape is not None and wanted is not None and shape != wanted:
            return f"has {name!r} with shape {tuple(shape)} where {tuple(wanted)} is expected"
    return None
