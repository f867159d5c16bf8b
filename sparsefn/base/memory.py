"""How much memory this process may take, and giving back what it has freed."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from sparsefn.base.optional_imports import import_optional

# For each version of cgroups: its controller's name, its limit, its use, and what can be reclaimed.
_CGROUPS = (
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_bytes(device: torch.device) -> int:
    """How much more this process can allocate there, under its cgroup's limit and its own."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0])
    psutil = import_optional("psutil", "transformers")
    process, room = psutil.Process(), [psutil.virtual_memory().available, *cgroup_room(Path("/"))]
    if hasattr(process, "rlimit"):
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - taken)
    return max(0, int(min(room)))


def cgroup_room(root: Path) -> Iterator[int]:
    """What is left under each limit on the process's cgroup and on those above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    paths = {
        name: path
        for _, names, path in (x.split(":", 2) for x in lines)
        for name in names.split(",")
    }
    for controller, limit, use, cached in _CGROUPS:
        own = Path(paths.get(controller, "/").lstrip("/"))
        for group in (own, *own.parents):  # in a container, only the top one is there
            folder = root / "sys/fs/cgroup" / controller / group
            with contextlib.suppress(OSError, ValueError):  # no such group, or a limit of "max"
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + sum(int(counts.get(key, 0)) for key in cached)


def release_free_memory() -> None:
    """Returns the pages in the holes of glibc's heap. Other allocators do so by themselves.

    glibc keeps what is freed between blocks that live on, and seldom fits a tensor into the hole that
    one of the same size has left, because tensors are aligned. That can double a process's memory.
    """
    if (trim := _malloc_trim()) is not None:
        trim(ctypes.c_size_t(0))


@functools.cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
