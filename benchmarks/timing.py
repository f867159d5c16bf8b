"""Timing contenders side by side, and printing what was measured."""

import statistics
import time

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table


def seconds(fn, clock=time.perf_counter):
    getattr(fn, "reset", lambda: None)()  # untimed, for a peer that works in place
    began = clock()
    fn()
    return clock() - began


def interleaved(title, contenders, rounds=9, clock=time.perf_counter):
    """Median milliseconds. Contenders take turns, so that a slow minute slows them all."""
    times = {name: [] for name in contenders}
    for _ in track(range(rounds), title, console=Console(stderr=True), transient=True):
        for name, fn in contenders.items():
            first = seconds(fn, clock)  # it warms the caches, which a long call does not need
            repeats = max(1, min(40, int(0.15 / first)))
            times[name] += [first] if first > 0.5 else [seconds(fn, clock) for _ in range(repeats)]
    return {name: statistics.median(measured) * 1000 for name, measured in times.items()}


def show(title, columns, rows):
    table = Table(*columns, title=title, box=box.MARKDOWN, title_justify="left")
    for row in rows:
        table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row))
    Console(width=140).print(table)
