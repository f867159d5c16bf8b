"""Progress on standard error: a bar on a terminal or in a notebook, and plain lines in a log."""

from __future__ import annotations

import contextlib
import contextvars
import datetime
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 20
_logs_every_stage = contextvars.ContextVar("logs_every_stage", default=False)


def progress(items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """`items`, with their count and the time left on standard error. A log gets only long work."""
    if (console := _console()) is None:
        return _logged(items, title, len(items) if isinstance(items, Sized) else total)
    from rich.progress import track  # rich takes a while to import

    return track(items, title, total, console=console, transient=True)


def spinner(title: str) -> contextlib.AbstractContextManager[Any]:
    """A spinner, for work of no known length."""
    if (console := _console()) is not None:
        return console.status(title)  # type: ignore[no-any-return]
    print_line(title)
    return contextlib.nullcontext()


def print_line(line: str) -> None:
    """Prints a permanent line on standard error. A log gets it under `logging_every_stage`."""
    if (console := _console()) is not None:
        console.print(line, markup=False, highlight=False)
    elif _logs_every_stage.get():
        _log(line)


@contextlib.contextmanager
def logging_every_stage() -> Iterator[None]:
    """A context in which a log shows the start and the end of each stage, however short."""
    token = _logs_every_stage.set(True)
    try:
        yield
    finally:
        _logs_every_stage.reset(token)


def _logged(items: Iterable[T], title: str, total: int | None) -> Iterator[T]:
    began = last_line = time.monotonic()
    is_shown = _logs_every_stage.get()
    if is_shown:
        _log(_status(title, 0, total, 0))
    done = 0
    for item in items:
        yield item
        del item  # it may be large, and the next one takes a while
        done += 1
        if (now := time.monotonic()) - last_line >= _SECONDS_BETWEEN_LINES and done != total:
            _log(_status(title, done, total, now - began))
            last_line, is_shown = now, True
    if is_shown and done:
        _log(_status(title, done, total, time.monotonic() - began))


def _status(title: str, done: int, total: int | None, seconds: float) -> str:
    line = f"{title}: {done}" if total is None else f"{title}: {done}/{total}"
    if done:
        line += f" in {_duration(seconds)}"
    if total is not None and 0 < done < total:
        line += f", about {_duration(seconds * (total - done) / done)} left"
    return line


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _log(line: str) -> None:
    if sys.stderr is not None:  # a program with no console has none
        print(line, file=sys.stderr, flush=True)


def _console() -> Any:
    from rich.console import Console

    console = Console(stderr=True)
    return console if console.is_terminal or console.is_jupyter else None
