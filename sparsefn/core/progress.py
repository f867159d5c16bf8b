"""Progress bars, on a terminal only."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """`items`, with a bar and the time left on standard error."""
    from rich.console import Console  # rich takes a while to import
    from rich.progress import track

    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    return track(items, title, total, console=console, transient=True, disable=hidden)
