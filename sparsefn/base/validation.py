"""Checking arguments, and writing the messages that say what is wrong with them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from sparsefn.torch_compat.tracing import is_traced


def require_count(name: str, value: object, least: int = 0) -> None:
    """Raises unless `value` is an integer of at least `least`."""
    if not hasattr(value, "__index__") or value < least:  # type: ignore[operator]
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")


def require_range(start: int, end: int | None) -> None:
    """Raises unless `0 <= start <= end`. An `end` of None means no end."""
    require_count("start", start)
    require_count("end", start if end is None else end, least=start)


def require_within(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Raises unless `low <= value <= high`, for a number, a tensor or each value of a mapping.

    Schedules are not checked, and nor are tensors that `_readable_numbers` cannot read.
    """
    for number in _readable_numbers(name, value):
        if not low <= number <= high:
            bound = f"from {low} to {high}" if high < math.inf else f"{low} or more"
            raise ValueError(f"{name} must be {bound}, not {number!r}")


def require_finite(**values: object) -> None:
    """Raises if a value is NaN or infinite. It reads what `require_within` reads."""
    for name, value in values.items():
        for number in _readable_numbers(name, value):
            if not -math.inf < number < math.inf:
                raise ValueError(f"{name} must be a finite number, not {number!r}")


def _readable_numbers(name: str, value: Any) -> list[Any]:
    """The numbers in a setting. A traced tensor has none, and reading a GPU's would stall it."""
    if isinstance(value, Mapping):
        return [number for entry in value.values() for number in _readable_numbers(name, entry)]
    if isinstance(value, Tensor):
        readable = not is_traced() and type(value) in (Tensor, nn.Parameter) and value.is_cpu
        return value.flatten().tolist() if readable else []
    if value is None or isinstance(value, (list, tuple, str)):
        raise ValueError(f"{name} must be a number, not {value!r}")
    return [] if callable(value) else [value]


def takes_arguments(fn: Callable[..., Any], count: int) -> bool:
    """Whether `fn` can be called with `count` arguments. Only a plain function is looked into."""
    try:
        if inspect.isfunction(fn):
            inspect.signature(fn).bind(*range(count))
    except TypeError:
        return False
    return True


def format_names(names: Iterable[str], most: int = 4) -> str:
    """The first `most` names, quoted for an error message: "'a', 'b' and 3 more"."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more or "nothing"


def describe_mismatch(found: Mapping[str, Any], expected: Mapping[str, Any]) -> str | None:
    """Describes the first difference in names or shapes, or returns None if there is none.

    The description has no subject, as in "lacks 'bias'", so that the caller can supply one.
    """
    if missing := [name for name in expected if name not in found]:
        return f"lacks {format_names(missing)}"
    if extra := [name for name in found if name not in expected]:
        return f"has the unexpected {format_names(extra)}"
    for name, leaf in found.items():
        shape, wanted = getattr(leaf, "shape", None), getattr(expected[name], "shape", None)
        if shape is not None and wanted is not None and shape != wanted:
            return f"has {name!r} with shape {tuple(shape)} where {tuple(wanted)} is expected"
    return None
