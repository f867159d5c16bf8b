"""Progress bars, on a terminal only."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """`items`, with a bar and the time left on standard error."""
    from rich.progress import track  # rich takes a while to import

    console = _console()
    return track(items, title, total, console=console, transient=True, disable=console is None)


def spinner(title: str) -> contextlib.AbstractContextManager[Any]:
    """A spinner, for work of no known length."""
    console = _console()
    return contextlib.nullcontext() if console is None else console.status(title)


def print_line(line: str) -> None:
    """Prints a permanent line on standard error, if that is a terminal or a notebook."""
    if (console := _console()) is not None:
        console.print(line, markup=False, highlight=False)


def _console() -> Any:
    from rich.console import Console

    console = Console(stderr=True)
    return console if console.is_terminal or console.is_jupyter else None
