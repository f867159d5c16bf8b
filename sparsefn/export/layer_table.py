"""The table of what each layer becomes in a target, and the error for a layer that it cannot hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from sparsefn.base.table import Table
from sparsefn.base.validation import format_names
from sparsefn.formats.compressed import Compressed


def layer_of(model: nn.Module, name: str) -> nn.Module:
    """The module that holds the parameter `name`."""
    return model.get_submodule(name.rpartition(".")[0])


def layer_row(layer: nn.Module, leaf: Compressed, **columns: str) -> dict[str, Any]:
    format = leaf.format.name if leaf.format else "float"
    return {"layer": type(layer).__name__, "format": format, **columns}


def layer_table(
    model: nn.Module,
    leaves: dict[str, Any],
    choose: Callable[[str, Compressed], tuple[str, str | None]],
) -> Table:
    """A row for each compressed leaf. `choose` returns its kernel, and any reason to refuse it."""
    rows = {}
    for name, leaf in leaves.items():
        if isinstance(leaf, Compressed):
            kernel, reason = choose(name, leaf)
            result = {"kernel": kernel} if reason is None else {"refused": reason}
            rows[name] = layer_row(layer_of(model, name), leaf, **result)
    return Table(rows, "Kernels")


def require_support(target: str, table: Table) -> None:
    if refused := table.column("refused"):
        name, cause = next(iter(refused.items()))
        raise ValueError(
            f"{target} cannot express {format_names(refused)}. For {name!r}, {cause}. "
            "sf.export.support lists every layer."
        )
